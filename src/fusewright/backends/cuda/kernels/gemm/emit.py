"""The GEMM's kernel as a whole: its grid, its instruction, and the two roles of its threads."""

from __future__ import annotations

from fusewright.backends.cuda.kernels.builder import CudaBuilder
from fusewright.backends.cuda.kernels.gemm.configs import MERGE_STEPS, UNEVEN_STEPS, Gemm
from fusewright.backends.cuda.kernels.gemm.consumers import Consumers
from fusewright.backends.cuda.kernels.gemm.producers import Producers
from fusewright.backends.cuda.kernels.gemm.work import CONSUMERS, Work
from fusewright.ir import dtypes
from fusewright.ir.index import ceil_div, clamp
from fusewright.ir.spec import Contraction

REGISTERS = 504
"""Those of one thread of each warpgroup together."""


def emit_gemm(k: CudaBuilder, part: Contraction, config: Gemm) -> None:
    k.headers += "wgmma.h", "gemm.h"
    kind = "e4m3" if part.fp8_rows else dtypes.SHORT_NAMES[part.operands]
    k.definitions.append(_instruction(config.height, kind))
    tiles = part.batch.extent * ceil_div(part.row.extent, config.height) * config.col_tiles
    blocks = clamp(tiles * config.max_splits, config.sm_count)
    if config.max_splits > 1:
        k.counters = clamp(tiles, config.sm_count)
        k.scratch = (k.counters + blocks) * config.width * config.height
    k.comment(f"GEMM on tiles of {config.height} rows by {config.width} columns.")
    with k.early_tasks(block=blocks) as (block,):
        work, own = Work(k, part, config), 40 if config.cells > 256 else 72
        rule = f"{config.steps}, {config.max_splits}, {MERGE_STEPS}, {UNEVEN_STEPS}"
        schedule = f"Schedule<{rule}> work({', '.join(map(k.index, (tiles, block, blocks)))});"
        with k.when(f"shuffle({k.index(k.thread)} / {CONSUMERS}, 0)"):
            k.comment("Producers: copy each step's weights and activations into the ring.")
            k.line(f"keep_registers<{own}>();")
            k.line(schedule)
            Producers(k, part, config, work).emit()
        with k.block("else"):
            k.comment("Consumers: dequantize, multiply, and run the epilogue.")
            k.line(f"take_registers<{(REGISTERS - own) // 2}>();")
            k.line(schedule)
            Consumers(k, part, config, work).emit()


def _instruction(height: int, kind: str) -> str:
    """It defines `wgmma`. PTX names each accumulator."""
    count, is_byte = height // 2, kind == "e4m3"
    name = f"wgmma.mma_async.sync.aligned.m64n{height}k{32 if is_byte else 16}.f32.{kind}.{kind}"
    sums, left = (", ".join(f"%{i}" for i in x) for x in (range(count), range(count, count + 4)))
    text = f"{name} {{{sums}}}, {{{left}}}, lines, 1, 1, 1{'' if is_byte else ', 0'};"
    operands = ", ".join(f"EIGHT({i})" for i in range(0, count, 8))
    return f'WGMMA({height}, {kind}, "{text}", "%{count + 4}", {operands})'
