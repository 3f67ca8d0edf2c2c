"""Which matmuls the few-row kernel takes, and how their work is cut.

The rules come from timing whole decode steps on Hopper. Other cards get what was fastest there
without PDL.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fusewright.backends.cuda.kernels.builder import MMA_ROWS, VECTOR, WARP, has_mma
from fusewright.backends.cuda.kernels.items import Item
from fusewright.backends.triton.configs import is_loaded, word_aligned_chunk
from fusewright.backends.triton.gpus import Gpu
from fusewright.backends.triton.layouts import RUN
from fusewright.backends.triton.prefetch import starts_early
from fusewright.ir import build
from fusewright.ir.expr import find
from fusewright.ir.ops import Op
from fusewright.ir.spec import Buffer, Contraction, Section, Weight, leaves

WARPS, MAX_STAGES, MAX_K_SPLITS, MAX_STRANDS = 8, 16, 32, 8
MAX_FOLDED_ROWS = 4
"""With more rows, a prologue's folds cost too much to repeat in each block."""
STRANDS = {4: 5.3, 2: 3.3, 6: 8.0}
"""For each number of strands, the relative time of one item."""
SPLIT_TIME = 19
"""The time that split-K's merge takes, in the same unit."""
ITEM_BYTES = 32
"""An item has as many chunks as fit in this many bytes, for each two strands."""
ROUND_BYTES = 8 << 10
"""The shared memory for the sums of a round of tiles."""
ROW_PADDING = 64
"""The bytes between staged rows, which put neighbouring rows in different banks."""
RESERVED_SMEM = 2 << 10
"""The part of a block's shared memory that is left to the driver and to a prologue's folds."""


class Budget(NamedTuple):
    """What a block may take of an SM."""

    blocks_per_sm: int
    is_slotted: bool
    """Whether it leaves half the SM to the next launch. See `runtime/slots.py`."""
    held_registers: int
    """Activations stay in registers if they take no more than these."""
    staged_bytes: int
    """Or else they stay in shared memory. If they fit neither, blocks split the depth."""

    @property
    def share(self) -> int:
        return self.blocks_per_sm * (1 + self.is_slotted)


def _budgets(part: Contraction, rows: int, gpu: Gpu) -> list[Budget]:
    """The best comes first."""
    if rows > MMA_ROWS:
        return [Budget(1, False, 0, gpu.smem_bytes * 3 // 5)]
    held, staged = 32, (32 if rows == 4 else 64) << 10
    if rows == MMA_ROWS and not part.sections[1:]:  # Each section has its own unrolled loop.
        held, staged = 64, 0
    halves = Budget(1, True, held, staged) if gpu.has_pdl else Budget(2, False, held, staged)
    return [halves, Budget(1, False, held, staged)]


class MatmulConfig(NamedTuple):
    rows: int
    warps: int
    items: list[Item]
    """One for each section. All cover the same depth."""
    k_splits: int
    spans: int
    """How many items of depth a block covers, with all its warps together."""
    tiles: int
    """How many tiles of columns a block computes, one after another."""
    budget: Budget
    holds: bool = False
    """Whether activations stay in registers, and the loop over the depth is unrolled."""
    stages_rows: bool = True
    """Whether activations pass through shared memory."""
    stages: int = 0

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def scales_dots(self) -> bool:
        """Whether scales are applied after the dot products. See `products`."""
        return self.rows <= 2 and all(x.is_paired and x.group % 4 == 0 for x in self.items)

    @property
    def steps(self) -> int:
        """The items of one tile that fall to a warp."""
        return -(-self.spans // self.warps)

    @property
    def row_tiles(self) -> int:
        """The MMAs that share one left operand."""
        return -(-self.rows // MMA_ROWS)

    @property
    def row_bytes(self) -> int:
        return 2 * self.spans * self.items[0].depth + ROW_PADDING

    @property
    def cells(self) -> int:
        """The most sums in one tile."""
        return max(len(item.pairs) for item in self.items) * MMA_ROWS * self.rows

    @property
    def round_tiles(self) -> int:
        fitting = ROUND_BYTES // (4 * self.warps * self.cells)
        return self.tiles if fitting >= self.tiles else max(fitting // 2, 1)

    @property
    def buffers(self) -> int:
        """Two rounds' sums lie apart, so that one barrier serves each round."""
        return 1 if self.round_tiles == self.tiles else 2

    @property
    def stage_bytes(self) -> int:
        return self.threads * max(item.size for item in self.items)


def matmul_config(
    part: Contraction, rows: int, bound: Collection[Buffer], gpu: Gpu
) -> MatmulConfig | None:
    """None unless its shapes are fixed, and its weights are bound and suit the tensor cores."""
    if not _suits(part, rows, bound, gpu):
        return None
    depth = part.depth.extent.offset
    chunk = max(word_aligned_chunk(x) for section in part.sections for x in section.weights)
    if depth % (chunk := chunk if depth % chunk == 0 else min(chunk, RUN)):
        return None

    def items_with(strands: int, chunks: int) -> list[Item]:
        return [Item(part, x, _columns(x, strands), chunk, chunks, bound) for x in part.sections]

    smallest = items_with(2, 1)
    if not all(x.pieces and (is_loaded(x.section) or x.is_paired) for x in smallest):
        return None
    chunks = max(ITEM_BYTES // max(x.size for x in smallest), 1)
    options = {
        strands: items_with(strands, chunks) for strands in STRANDS if strands <= 4 or rows <= 4
    }
    for budget in _budgets(part, rows, gpu):
        found = {x: next(_fitting(part, rows, y, budget, gpu), None) for x, y in options.items()}
        if times := [
            (x.tiles * x.steps * STRANDS[n] + SPLIT_TIME * (x.k_splits > 1), x)
            for n, x in found.items()
            if x
        ]:
            return min(times, key=lambda pair: pair[0])[1]
    return None


def _suits(part: Contraction, rows: int, bound: Collection[Buffer], gpu: Gpu) -> bool:
    extents = part.depth.extent, *(section.column.extent for section in part.sections)
    weights = [weight.value for section in part.sections for weight in section.weights]
    return (
        starts_early(part)
        and part.least_columns == 1
        and has_mma(gpu, part.operands)
        and all(x.constant for x in extents)
        and all(load.attr in bound for load in find(Op.LOAD, *weights))
        and all(len(section.weights) <= MAX_STRANDS for section in part.sections)
        and (rows <= MAX_FOLDED_ROWS or not find(Op.FOLD, part.activation))
    )


def _columns(section: Section, strands: int) -> int:
    """A thread's columns of each weight. An MMA takes two strands, so their number is even."""
    count = len(section.weights)
    columns = max(strands // count, 1)
    return columns + columns * count % 2


def _fitting(
    part: Contraction, rows: int, items: list[Item], budget: Budget, gpu: Gpu
) -> Iterator[MatmulConfig]:
    """By rising split-K, each way of cutting the work that leaves room for a pipeline."""
    depth, loaded = items[0].depth, build.without_float_casts(part.activation)
    spans, has_folds = -(-part.depth.extent.offset // depth), bool(find(Op.FOLD, part.activation))
    is_plain = loaded.op is Op.LOAD and loaded.dtype == part.operands
    # With two tiles of rows, Triton's split-K is the faster, unless a word holds runs of four.
    may_split = rows <= MMA_ROWS or any((2, 2) in x.shift_digits for x in leaves(part, Weight))
    for k_splits in range(1, min(MAX_K_SPLITS, spans) + 1 if may_split else 2):
        own, others = -(-spans // k_splits), k_splits * max(part.batch.extent.low, 1)
        warps = WARPS if 2 * own > WARPS else WARPS // 2
        tiles = _tiles(items, budget.blocks_per_sm * gpu.sm_count // others)
        config = MatmulConfig(rows, warps, items, -(-spans // own), own, tiles, budget)
        holds = config.steps * config.row_tiles * depth // VECTOR <= budget.held_registers
        stages_rows = not holds or has_folds or (rows < MMA_ROWS and not is_plain)
        staged = stages_rows * rows * config.row_bytes
        sums = config.buffers * config.round_tiles * warps * 4 * config.cells
        room = gpu.smem_bytes // budget.share - RESERVED_SMEM - staged - sums
        wanted = min(tiles * config.steps, MAX_STAGES)
        stages = min(room // config.stage_bytes, wanted)
        if staged <= budget.staged_bytes + rows * ROW_PADDING and stages >= min(wanted, 2):
            yield config._replace(holds=holds, stages_rows=stages_rows, stages=stages)


def _tiles(items: list[Item], blocks: int) -> int:
    """The fewest tiles for each block that let all blocks run at once."""
    counts = [item.tiles for item in items]
    sizes = range(max(sum(counts) // max(blocks, 1), 1), max(counts))
    return next((n for n in sizes if sum(-(-x // n) for x in counts) <= blocks), max(counts))
