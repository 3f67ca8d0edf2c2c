"""From a `KernelSpec` to a C function."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import assert_never

from fusewright.backends.codegen.sort import emit_sort, rank_in_runs
from fusewright.backends.cpu import partial_dots
from fusewright.backends.cpu.attention import emit_attention
from fusewright.backends.cpu.builder import KernelBuilder
from fusewright.backends.cpu.codebooks import emit_codebook_matmul
from fusewright.backends.cpu.dialect import suffix
from fusewright.backends.cpu.gemm import emit_gemm
from fusewright.backends.cpu.gemv import emit_gemv
from fusewright.backends.cpu.int8 import emit_int8
from fusewright.backends.cpu.loops import emit_loop, emit_segments
from fusewright.backends.cpu.scan import emit_scan
from fusewright.backends.cpu.sort import emit_radix_sort
from fusewright.backends.cpu.toolchain import Isa
from fusewright.backends.interface import Kernel
from fusewright.ir.codebooks import has_codebooks
from fusewright.ir.spec import (
    Attention,
    Contraction,
    KernelSpec,
    Loop,
    RadixSort,
    Regime,
    Scan,
    SegmentedFold,
    Sort,
    without_regimes,
)
from fusewright.ir.spec_text import format_spec

HEADER = "void kernel(char *const *buffers, const i64 *sizes, fw_work *work)"


def generate(spec: KernelSpec, isa: Isa) -> Kernel:
    """An int8 kernel serves any number of rows, so its variants are generated once."""
    first = spec.parts[0] if spec.parts else None
    if isinstance(first, Contraction) and first.is_int8 and not partial_dots.takes(first, isa):
        kernel = _generated_lately(replace(spec, parts=without_regimes(spec.parts)), isa)
        return replace(kernel, spec=format_spec(spec))
    return _generated(spec, isa)


def _generated(spec: KernelSpec, isa: Isa) -> Kernel:
    k = KernelBuilder(spec, isa)
    for part in spec.parts:
        match part:
            case Loop():
                emit_loop(k, part)
            case Sort():
                emit_sort(k, part, rank_in_runs)
            case Scan():
                emit_scan(k, part)
            case RadixSort():
                emit_radix_sort(k, part)
            case SegmentedFold():
                emit_segments(k, part)
            case Attention():
                k.products = suffix(part.accumulator)
                emit_attention(k, part)
            case Contraction() if partial_dots.takes(part, isa):
                partial_dots.emit_partial_dots(k, part)
            case Contraction() if not part.is_int8 and has_codebooks(part):
                emit_codebook_matmul(k, part)
            case Contraction():
                k.products = suffix(part.accumulator)
                with_floats = emit_gemm if part.regime is Regime.MANY else emit_gemv
                (emit_int8 if part.is_int8 else with_floats)(k, part)
            case _:
                assert_never(part)
    source = "\n".join([f"{HEADER} {{", *(f"    {line}" for line in k.lines), "}", ""])
    memory = {"scratch": k.scratch_bytes, "pool_scratch": k.pool_scratch, "counters": k.counters}
    return Kernel.of(spec, source, k.task_count, products=k.products, **memory)


_generated_lately = lru_cache(1)(_generated)
