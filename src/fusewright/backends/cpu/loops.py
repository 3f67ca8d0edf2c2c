"""Maps and reductions."""

from __future__ import annotations

from fusewright.backends.cpu.builder import KernelBuilder, Span
from fusewright.ir.expr import find
from fusewright.ir.index import ONE, ceil_div
from fusewright.ir.spec import Loop, exprs_in

COLUMNS, FOLDED_COLUMNS = 2048, 64
"""The columns of one task, without and with a fold for each."""


def emit_loop(k: KernelBuilder, part: Loop) -> None:
    size = FOLDED_COLUMNS if find("fold", *exprs_in(part)) else COLUMNS
    blocks = ONE if part.has_row_folds else ceil_div(part.column.extent, size)
    with k.tasks(part.row.extent, blocks) as (row, block):
        span = Span.whole(part.column) if blocks is ONE else Span.block(part.column, block, size)
        with k.across(span.count, span.end) as (start, lane):
            k.finish(part.stores, {part.row: row, part.column: span.start + start + lane})
