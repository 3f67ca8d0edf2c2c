"""Which attentions the decode kernel takes, and the sizes of its tiles."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.backends.cuda.kernels.builder import MMA_ROWS, VECTOR, WARP, has_mma
from fusewright.backends.triton.gpus import Gpu
from fusewright.ir import build
from fusewright.ir.access import lies_along
from fusewright.ir.index import Index, clamp
from fusewright.ir.spec import Attention, Regime

KEYS, WARPS = 16, 4
"""The keys of a tile, and the warps of a block."""
HEADER = 4
"""The floats before a row's sums, as in `Partial` of softmax.h."""
KEY_PADDING, VALUE_PADDING = 64, 16
"""The bytes between rows in shared memory, which put what is read at once in different banks."""
MAX_DEPTH, MAX_COLUMNS, MAX_STAGES = 256, 128, 4
SPARSE_BLOCKS = 8
"""For each SM. Fewer would end sooner with no work, but share uneven work less well."""
LONG_CACHE = 1 << 14
"""From so many keys on, a second block on each SM gains more than a slot for the next launch."""


class AttentionConfig(NamedTuple):
    rows: int
    columns: int
    width: int
    """The columns in one of a thread's loads."""
    stages: int
    """The tiles that each warp can have on their way to shared memory."""
    blocks: Index
    """Split-KV aims at this many blocks."""
    most_blocks: int
    """If some batches may store nothing, about this many blocks share all the work."""


def attention_config(part: Attention, gpu: Gpu) -> AttentionConfig | None:
    """None for many rows, a mask that must be scanned, all but a plain softmax, and odd heads."""
    depth, columns = part.depth.extent.constant, part.column.extent.constant
    if part.regime is Regime.MANY or part.tile_may_be_visible is not build.TRUE:
        return None
    if part.has_statistics or not part.normalizes:
        return None
    if not depth or not columns or depth % WARP or columns % WARP or depth > MAX_DEPTH:
        return None
    reads = (part.keys, part.depth), (part.values, part.column)
    if not has_mma(gpu, part.operands) or not all(lies_along(*x, part.key) for x in reads):
        return None
    tile = next(x for x in range(MAX_COLUMNS, 0, -WARP) if columns % x == 0)
    rows, width = min(part.row.extent.high, MMA_ROWS) or 1, VECTOR // (1 + bool(tile % (2 * WARP)))
    room = gpu.smem_bytes // (1 + gpu.has_pdl) - 1024
    stage = WARPS * KEYS * (2 * (depth + tile) + KEY_PADDING + VALUE_PADDING)
    stages = min(room // stage, MAX_STAGES)
    blocks = gpu.sm_count * (1 + clamp(part.key.extent // LONG_CACHE, 1))
    return AttentionConfig(rows, tile, width, stages, blocks, SPARSE_BLOCKS * gpu.sm_count)
