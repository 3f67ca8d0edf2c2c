"""Which matmuls Hopper's GEMM takes, and which of its tiles suits each number of rows."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.backends.cuda.kernels.builder import VECTOR
from fusewright.backends.cuda.kernels.gemm.staging import DEPTH, QUADS, StagedWeights
from fusewright.backends.simt.vectors import is_contiguous, lane
from fusewright.backends.triton.gpus import Gpu
from fusewright.backends.triton.layouts import RUN
from fusewright.backends.triton.prefetch import starts_early
from fusewright.ir import build, dtypes
from fusewright.ir.dtypes import Array
from fusewright.ir.expr import Expr
from fusewright.ir.index import ZERO, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Buffer, Contraction, Regime

LINE, UNIT = 128, 16
"""The bytes of one row's activations that lie together in shared memory, and of one copy."""
MIN_STAGES, MAX_STAGES = 3, 8
BARRIER_BYTES = 16 * MAX_STAGES
MERGE_STEPS, UNEVEN_STEPS = 5, 3
"""What it costs to split a tile, in steps, and how much more if blocks' runs cross tiles."""
MAX_SPLITS = 14
"""A tile then has at most 15 parts, which a warp counts in four bits."""
ROW_STEP, MODELLED_ROWS, MANY_ROWS = 32, 2048, 1 << 14
"""A tile is chosen for each step up to the second, and one for the third serves beyond that."""
SHAPES = [(2, x) for x in range(32, 257, 32)] + [(4, x) for x in range(64, 129, 32)]
"""Strands and rows. Each shape is a kernel of its own, or ptxas would serialize the MMAs."""
MAX_FORMS, LEAST_GAIN = 6, 0.04
"""Each form takes a second or two to compile, so only the few that gain most are kept."""


class Gemm(NamedTuple):
    strands: int
    """A thread's columns of all weights together. Each two are the left operand of one MMA."""
    height: int
    weights: list[StagedWeights]
    """One for each section."""
    lines: int
    """The lines of one row in a stage."""
    steps: int
    """The stages that make up the depth."""
    sm_count: int
    smem_bytes: int

    @property
    def width(self) -> int:
        return QUADS * self.strands

    @property
    def cells(self) -> int:
        """The sums of one quad."""
        return self.strands * self.height

    @property
    def col_tiles(self) -> int:
        return sum(x.tiles for x in self.weights)

    @property
    def weight_bytes(self) -> int:
        return max(x.size for x in self.weights)

    @property
    def stages(self) -> int:
        stage = self.lines * LINE * self.height + self.weight_bytes
        return min((self.smem_bytes - BARRIER_BYTES) // stage, MAX_STAGES)

    @property
    def mmas_at_once(self) -> int:
        """Along the depth. An MMA reads its registers until it ends, so a step has two groups."""
        return 1 if self.lines == 1 and self.cells > 256 else min(8 // self.strands, 2 * self.lines)

    @property
    def band_rows(self) -> int:
        """The epilogue starts the loads of so many rows together."""
        return 64 if self.strands == 2 and self.height in (64, 128) else 32

    @property
    def max_splits(self) -> int:
        """The last block reads all parts alone, and each takes it about as long as a step."""
        return min(math.isqrt(self.steps), MAX_SPLITS) if self.steps > 2 * MERGE_STEPS else 1

    def nanoseconds(self, rows: int, batches: int) -> float:
        """An estimate that was fitted to timings on an H200. It splits as gemm.h does."""
        tiles, cells = batches * -(-rows // self.height) * self.col_tiles, self.cells
        waves, rest = divmod(tiles, blocks := min(tiles * self.max_splits, self.sm_count))
        # Four bits and a scale take 4608 bytes for each strand. Larger codes take more work too.
        larger = max(self.weight_bytes - 4608 * self.strands, 0) / 30
        step = 200 + 80 / self.lines * self.strands + larger + 1.1 * self.lines * cells
        step += (self.lines - 1) * max(self.height - 128, 0)
        # A row's sectors go out one by one, however many of its columns a thread has.
        epilogue = 2 * cells + 15 * self.height * max(*(x.accesses - 2 for x in self.weights), 0)
        if not rest:
            return 2300 + waves * (self.steps * step + epilogue)

        def steps(sharers: int) -> int:
            more = MERGE_STEPS * (sharers > rest) + UNEVEN_STEPS * (sharers % rest > 0)
            return self.steps * rest // sharers + more

        most = min(rest * self.max_splits, blocks)
        parts = min(rest, most // rest * rest, most, key=steps) / rest
        merge = 1600 + cells * (7 + 3.5 * parts + 7 * (parts % 1 > 0)) if parts > 1 else 0
        return 2300 + (waves + 1 / parts) * self.steps * step + (waves + 1) * epilogue + merge


def activation_load(part: Contraction) -> Expr:
    return part.fp8_rows.codes if part.fp8_rows else build.without_float_casts(part.activation)


def gemm_configs(part: Contraction, bound: Collection[Buffer], gpu: Gpu) -> list[tuple[int, Gemm]]:
    """The tiles that the rows may need, each with the fewest rows that it is for.

    There are none unless the weights are bound bit fields, and the activations lie in memory.
    """
    if not _suits(part, gpu):
        return []
    part = replace(part, operands=dtypes.F16) if part.fp8_rows else part
    lines = DEPTH * activation_load(part).dtype.itemsize // LINE
    steps, staged = -(-part.depth.extent.offset // DEPTH), dict[int, list[StagedWeights]]()
    for strands in {x for x, _ in SHAPES if not any(x % len(y.weights) for y in part.sections)}:
        weights = [StagedWeights(part, x, strands, bound) for x in part.sections]
        staged |= {strands: weights} if all(x.operands for x in weights) else {}
    card = gpu.sm_count, gpu.smem_bytes
    every = (Gemm(x, y, staged[x], lines, steps, *card) for x, y in SHAPES if x in staged)
    if not (found := [x for x in every if x.stages >= MIN_STAGES]):
        return []
    rows, batches = part.row.extent, max(part.batch.extent.typical, 1)
    first = max(rows.low - 1, 0) // ROW_STEP * ROW_STEP + 1
    lows = range(first, max(min(rows.high, MODELLED_ROWS + 1), first) + 1, ROW_STEP)
    tops = [x - 1 + ROW_STEP if x <= MODELLED_ROWS else min(rows.high, MANY_ROWS) for x in lows]
    times = np.array([[x.nanoseconds(top, batches) for top in tops] for x in found])
    return [(lows[i], found[form]) for i, form in _chosen(times, tops)]


def _chosen(times: Array, rows: list[int]) -> list[tuple[int, int]]:
    """From the times of each form at each number of rows: where each form takes over.

    Forms are added greedily. Each doubling of the rows counts alike, and powers of two count more.
    """
    losses = times / times.min(0) - 1
    weights = np.array([1 / min(x, MODELLED_ROWS) + (x.bit_count() == 1) / 16 for x in rows])
    kept, left = list[int](), np.full(len(rows), np.inf)
    while len(kept) < MAX_FORMS and left.max() > LEAST_GAIN:
        kept.append(int((np.minimum(losses, left) @ weights).argmin()))
        left = losses[kept].min(0)
    changes = list[tuple[int, int]]()
    for i, own in enumerate(losses.T):
        if not changes or own[changes[-1][1]] > left[i] + LEAST_GAIN / 4:
            changes.append((i, min(kept, key=own.__getitem__)))
    return changes


def _suits(part: Contraction, gpu: Gpu) -> bool:
    load, depth = activation_load(part), part.depth.extent
    columns = (x.column.extent.constant or 1 for x in part.sections)
    return (
        gpu.has_wgmma
        and part.regime is Regime.MANY
        and starts_early(part)
        and part.least_columns == 1
        and not part.exact_codes
        and dtypes.is_half(part.operands)
        and (depth.constant or 1) % RUN == 0
        and all(x % 4 == 0 for x in columns)
        and all(weight.affine for x in part.sections for weight in x.weights)
        and (bool(part.fp8_rows) or _lies_in_units(load, part))
    )


def _lies_in_units(load: Expr, part: Contraction) -> bool:
    if load.op is not Op.LOAD or load.dtype != part.operands or load.children:
        return False
    vector = var("vector", part.depth.extent // VECTOR) * VECTOR
    (at,) = substitute(load, {part.depth: vector + lane(VECTOR)}).indices
    return part.depth in load.free and is_contiguous(at) and (at - lane(VECTOR)) % VECTOR is ZERO
