"""Maps and reductions."""

from __future__ import annotations

from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.values import fitted
from fusewright.ir.expr import find
from fusewright.ir.index import ONE, ceil_div
from fusewright.ir.spec import Loop, exprs_in

TILE, FOLDED_TILE = 1024, 64
"""The results of one program, without and with a fold for each."""


def emit_loop(k: KernelBuilder, part: Loop) -> None:
    rows, columns, folds = part.row.extent, part.column.extent, find("fold", *exprs_in(part))
    tile = FOLDED_TILE if any(part.column in fold.free for fold in folds) else TILE
    width = fitted(tile, columns)
    height = fitted(tile // max([width, *(fitted(tile, x.var.extent) for x in folds)]), rows)
    blocks = ceil_div(columns, width)
    # A row's folds run once, in the program that then goes along the whole row.
    shared, own = (ONE, blocks) if part.has_row_folds else (blocks, ONE)
    with k.tasks(ceil_div(rows, height), shared) as (row_block, first):
        row = k.block_of(rows, row_block, height, 0, 2)
        with k.loop(own) as step:
            column = k.block_of(columns, first + step, width, 1, 2)
            k.finish(part.stores, {part.row: row, part.column: column})
