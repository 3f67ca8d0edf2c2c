"""The part of the back end that needs no GPU and no driver: from specs to cubins."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from fusewright.backends.cuda.kernels.dialect import SYMBOL
from fusewright.backends.cuda.kernels.generate import generate, generate_gemm, is_cuda
from fusewright.backends.cuda.nvrtc import Unit
from fusewright.backends.cuda.runtime.launch import Cubin
from fusewright.backends.interface import Kernel
from fusewright.backends.triton.binaries import Variant
from fusewright.backends.triton.compiler import TritonCompiler
from fusewright.backends.triton.fitting import too_large
from fusewright.backends.triton.gpus import Gpu
from fusewright.backends.triton.layouts import fp8_layout
from fusewright.ir.limits import Limits
from fusewright.ir.plan import When
from fusewright.ir.spec import Contraction, KernelSpec, Regime

SCRATCH_POINTERS = 2
"""Triton adds these arguments to every kernel, for its global scratch and its profiler's."""
FEW_ROWS = 2, 4, 8, 16
"""A matmul with few rows has a form for each of these heights."""
TALL_TILE_TOKENS = 1024

_from_nvrtc = cache(Unit.cubin)
_triton_cubins: dict[Variant, Cubin] = {}
"""Each new size asks for its kernels again, and the disk cache takes longer than a launch."""


class CudaCompiler(TritonCompiler):
    """Each form of a kernel is CUDA C++ if our own kernels suit it, and else Triton."""

    preferences = TritonCompiler.preferences._replace(limits=Limits(scan_bytes=32 << 10))

    def __init__(self, name: str, gpu: Gpu):
        super().__init__(name, gpu)
        if gpu.has_wgmma:
            self.preferences = self.preferences._replace(
                fp8_layout=fp8_layout, tall_tile_tokens=TALL_TILE_TOKENS
            )
        self._forms: dict[KernelSpec, Mapping[int, Kernel | None]] = {}
        """Each spec's forms, by the fewest rows that they are for."""

    @property
    def fingerprint(self) -> object:
        return "cuda", self.gpu

    def anticipate(self, specs: Sequence[KernelSpec]) -> None:
        """NVRTC works on each spec while the next is generated. `prepare` reports its errors."""
        with ThreadPoolExecutor() as workers:
            for spec in (x for x in specs if x not in self._forms):
                forms: Mapping[int, Kernel | None] = generate_gemm(spec, self.gpu)
                heights = _heights(spec).items()
                forms = forms or {low: generate(spec, self.gpu, rows) for low, rows in heights}
                self._forms[spec] = forms
                workers.submit(self.prepare, [*filter(None, forms.values())])
            super().anticipate([x for x in specs if None in self._forms[x].values()])

    def generate(self, spec: KernelSpec) -> Kernel:
        self.anticipate([spec])
        (_, first), *later = (
            (low, x or self._kernels[spec]) for low, x in self._forms[spec].items()
        )
        if not any(self._forms[spec].values()) or not isinstance(
            part := spec.parts[0], Contraction
        ):
            return first
        variants = tuple((When(part.row.extent, low, math.inf), form) for low, form in later)
        return replace(first, variants=variants)

    def prepare(self, kernels: Sequence[Kernel]) -> None:
        forms = [replace(form, variants=()) for kernel in kernels for form in kernel.forms]
        units = dict.fromkeys(self._unit(x) for x in forms if is_cuda(x))
        with ThreadPoolExecutor() as workers:
            made = workers.map(_from_nvrtc, [x for x in units if not x.is_compiled])
            super().prepare([x for x in forms if not is_cuda(x)])
            list(made)

    def cubin(self, kernel: Kernel, unaligned: Sequence[int] = (), wide: bool = False) -> Cubin:
        """The machine code of one form. The other arguments are those of `StreamQueue.load`."""
        if not is_cuda(kernel):
            return self._from_triton(Variant.of(kernel, self.gpu, unaligned, wide))
        if kernel.smem_bytes > self.gpu.smem_bytes:
            hint = "compile the program again on this GPU"
            raise too_large("a kernel", kernel.smem_bytes, self.gpu, hint)
        code, options = _from_nvrtc(self._unit(kernel, unaligned, wide)), kernel.options
        needs = options["threads"], kernel.smem_bytes, self.gpu.has_pdl
        return Cubin(code, SYMBOL, *needs, slot=options["slot"])

    def _unit(self, kernel: Kernel, unaligned: Sequence[int] = (), wide: bool = False) -> Unit:
        architecture = kernel.options.get("architecture", self.gpu.name)
        return Unit(kernel.source, architecture, wide or kernel.is_always_wide, not unaligned)

    def _from_triton(self, variant: Variant) -> Cubin:
        if variant not in _triton_cubins:
            binary = variant.loadable(self._binary(variant))
            about = json.loads(binary.about)
            assert about["num_ctas"] == 1 and not about["launch_cooperative_grid"]
            assert not about["global_scratch_size"] and not about["profile_scratch_size"]
            needs = about["num_warps"] * variant.gpu.warp, binary.smem_bytes, about["launch_pdl"]
            _triton_cubins[variant] = Cubin(binary.code, about["name"], *needs, SCRATCH_POINTERS)
        return _triton_cubins[variant]


def _heights(spec: KernelSpec) -> dict[int, int]:
    """The heights of a matmul's tiles, by the fewest rows that each is for."""
    part = spec.parts[0]
    if not isinstance(part, Contraction) or part.regime is not Regime.FEW:
        return {0: 1}
    rows, lows = part.row.extent, (0, *(top + 1 for top in FEW_ROWS))
    pairs = zip(lows, FEW_ROWS, strict=False)
    return {low: top for low, top in pairs if low <= rows.high and rows.low <= top}
