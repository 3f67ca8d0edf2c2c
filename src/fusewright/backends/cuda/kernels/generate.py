"""From a `KernelSpec` to CUDA C++, for the launches that these kernels suit."""

from __future__ import annotations

from fusewright.backends.codegen.sort import emit_sort, rank_in_runs
from fusewright.backends.cuda.kernels import loops
from fusewright.backends.cuda.kernels.attention import emit_attention
from fusewright.backends.cuda.kernels.attention_configs import WARPS, attention_config
from fusewright.backends.cuda.kernels.builder import WARP, CudaBuilder
from fusewright.backends.cuda.kernels.configs import matmul_config
from fusewright.backends.cuda.kernels.gemm.configs import gemm_configs
from fusewright.backends.cuda.kernels.gemm.emit import emit_gemm
from fusewright.backends.cuda.kernels.gemm.work import THREADS
from fusewright.backends.cuda.kernels.matmul import emit_matmul
from fusewright.backends.cuda.runtime.slots import Slot, fits_slot
from fusewright.backends.interface import Kernel
from fusewright.backends.simt.loops import emit_segments
from fusewright.backends.simt.scan import emit_scan
from fusewright.backends.simt.scan_configs import scan_config
from fusewright.backends.triton.generate import products
from fusewright.backends.triton.gpus import Gpu
from fusewright.ir.spec import (
    Attention,
    Contraction,
    KernelSpec,
    Loop,
    Regime,
    Scan,
    SegmentedFold,
    Sort,
)

LANGUAGE = "CUDA C++"
OLDEST_CARD = 75
"""NVRTC 13 compiles for nothing older, so Triton gets all of an older card's launches."""
SCAN_SMEM_BYTES = 48 << 10


def generate(spec: KernelSpec, gpu: Gpu, rows: int) -> Kernel | None:
    """A matmul gets tiles of `rows` rows. None means that the launch is one for Triton."""
    if int(gpu.architecture) < OLDEST_CARD or not (started := _started(spec, gpu, rows)):
        return None
    k, slot = started
    for part in spec.parts:
        if isinstance(part, Sort):
            emit_sort(k, part, rank_in_runs)
        elif isinstance(part, SegmentedFold):
            emit_segments(k, part)
        elif isinstance(part, Loop):
            loops.emit_loop(k, part, is_alone=len(spec.parts) == 1)
    k.line("else hold_slot();")
    if k.smem_bytes > gpu.smem_bytes:
        return None
    slot = slot if gpu.has_pdl and fits_slot(k.smem_bytes, gpu.smem_bytes) else Slot.NONE
    return _finished(k, spec, slot=int(slot))


def generate_gemm(spec: KernelSpec, gpu: Gpu) -> dict[int, Kernel]:
    """The forms of Hopper's GEMM, by the fewest rows that each is for. It may suit none."""
    part, *others = spec.parts
    if not isinstance(part, Contraction) or others or spec.invariant:
        return {}
    configs, forms = gemm_configs(part, spec.bound, gpu), {}
    for shape, config in {x[:2]: x for _, x in configs}.items():
        emit_gemm(k := CudaBuilder(spec, gpu, THREADS, 1), part, config)
        forms[shape] = _finished(k, spec, slot=int(Slot.NONE), architecture=f"{gpu.name}a")
    return {low: forms[x[:2]] for low, x in configs}


def _finished(k: CudaBuilder, spec: KernelSpec, **options: object) -> Kernel:
    return Kernel.of(
        spec,
        k.source,
        k.task_count,
        scratch=4 * k.scratch,
        counters=k.counters,
        smem_bytes=k.smem_bytes,
        reach=tuple(k.reach),
        options={"language": LANGUAGE, "threads": k.threads, **options},
        products=products(spec),
    )


def _started(spec: KernelSpec, gpu: Gpu, rows: int) -> tuple[CudaBuilder, Slot] | None:
    """A kernel with its matmul, attention or scan, which is the first part and sizes the block."""
    first = spec.parts[0]
    if isinstance(first, Contraction):
        is_for_triton = first.regime is Regime.MANY or spec.invariant
        matmul = None if is_for_triton else matmul_config(first, rows, spec.bound, gpu)
        if not matmul:
            return None
        emit_matmul(k := CudaBuilder(spec, gpu, matmul.threads, matmul.budget.share), first, matmul)
        return k, Slot.NEEDS if matmul.budget.is_slotted else Slot.NONE
    if isinstance(first, Attention):
        if spec.invariant or not (attention := attention_config(first, gpu)):
            return None
        emit_attention(k := CudaBuilder(spec, gpu, WARP * WARPS, 2), first, attention)
        return k, Slot.FITS
    if isinstance(first, Scan):
        scan = scan_config(first, loops.THREADS, min(gpu.smem_bytes, SCAN_SMEM_BYTES), WARP)
        emit_scan(k := CudaBuilder(spec, gpu, scan.threads, 2), first, scan)
        return k, Slot.FITS
    own = [x for x in spec.parts if isinstance(x, Loop)]
    threads = max(map(loops.threads_for, own), default=loops.THREADS)
    return (CudaBuilder(spec, gpu, threads, 2), Slot.FITS) if all(map(loops.suits, own)) else None


def is_cuda(kernel: Kernel) -> bool:
    return kernel.options.get("language") == LANGUAGE
