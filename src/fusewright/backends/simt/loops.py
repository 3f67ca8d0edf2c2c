"""Elementwise work and reductions, alone or as a matmul's tail loop."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright.backends.codegen.segments import Spelling, fold_segment, segment
from fusewright.backends.codegen.span import Span
from fusewright.backends.simt.builder import KernelBuilder
from fusewright.backends.simt.configs import fitted
from fusewright.backends.simt.folds import is_long, reduce_together
from fusewright.backends.simt.vectors import contiguous_width, lane
from fusewright.ir.expr import Expr, find, walk
from fusewright.ir.index import Index, ceil_div, clamp, delinearize, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import ONCE, Loop, SegmentedFold, Store, exprs_in, rewritten

FEW_RESULTS = 1024
"""With fewer results than this, a thread for each would leave the device idle."""
MAX_LIGHT = 100
"""Work of more operations than this is not unrolled."""


def emit_loop(k: KernelBuilder, part: Loop, per_thread: int = 1) -> None:
    """In light elementwise work, a thread takes at least `per_thread` results."""
    results = part.row.extent * part.column.extent
    is_heavy = any(map(is_long, find(Op.FOLD, *exprs_in(part))))
    if is_heavy and not _row_folds(part) and results.typical < FEW_RESULTS:
        each = var("m", results)  # Each result becomes a row, so that a team shares its fold.
        row, column = delinearize(each, [part.row.extent, part.column.extent])
        stores = rewritten(part.stores, Rewriter({part.row: row, part.column: column}))
        part = Loop(each, var("n", 1), stores)
    if _row_folds(part):
        height = k.threads // (team := _team(k, part, per_thread))
        with k.tasks(row_tile=ceil_div(part.row.extent, height)) as (tile,):
            _emit_rows(k, part, Span.block(part.row, tile, height), team, per_thread)
        return
    width = _width(part)
    is_light = not find(Op.FOLD, *exprs_in(part)) and _is_light(part)
    _emit_elementwise(k, part, width, max(per_thread // width, 1) if is_light else 1)


def _emit_elementwise(k: KernelBuilder, part: Loop, width: int, vectors: int) -> None:
    shape = part.row.extent, part.column.extent // width
    count = shape[0] * shape[1]

    def stores_at(flat: Index) -> tuple[Store, ...]:
        place = delinearize(k.let("flat", flat, count), shape)
        row, vector = map(k.let, ("row", "vector"), place, shape)
        at = {part.row: row, part.column: vector * width + lane(width)}
        return rewritten(part.stores, Rewriter(at))

    with k.tasks(tile=ceil_div(count, vectors * k.threads)) as (tile,):
        k.comment(f"Elementwise work: each thread computes {vectors * width} of the results.")
        own = [(tile * vectors + i) * k.threads + k.thread for i in range(vectors)]
        with k.below((own[0], count)):
            stores = [stores_at(clamp(x, count - 1) if i else x) for i, x in enumerate(own)]
            _compute(k, (x for each in stores for x in each if own[1:]))
            k.finish(stores[0], {})
            for flat, each in zip(own[1:], stores[1:], strict=True):
                with k.below((flat, count)):
                    k.finish(each, {})


def emit_segments(k: KernelBuilder, part: SegmentedFold) -> None:
    """A thread has one column of one row."""

    def declare(role: str, e: Expr) -> str:
        return k.variable(role, e.dtype, k.value(e))

    spell = Spelling("while ({})", k.value, k.index_variable, declare)
    shape = part.row.extent, part.column.extent
    count = shape[0] * shape[1]
    with (
        k.tasks(tile=ceil_div(count, k.threads)) as (tile,),
        k.below((flat := tile * k.threads + k.thread, count)),
    ):
        place = delinearize(k.let("flat", flat, count), shape)
        row, column = map(k.let, ("row", "column"), place, shape)
        with segment(k, part, row, spell) as length:
            fold_segment(k, part, row, length, column, spell)


def emit_tail(k: KernelBuilder, loop: Loop, rows: Span, columns: Span, by_rows: bool) -> None:
    if by_rows:
        _emit_rows(k, loop, rows, _team(k, loop))
        return
    size = columns.count.high
    with k.spread("cell", rows.count * size) as cell, k.below((cell % size, columns.count)):
        at = {loop.row: cell // size, loop.column: k.nearest("column", columns, cell % size)}
        k.finish(loop.stores, at)


def _is_light(part: Loop) -> bool:
    """Whether a result takes few operations, and no fold of its own."""
    exprs = exprs_in(part)
    has_folds = any(part.column in x.free for x in find(Op.FOLD, *exprs))
    return not has_folds and len([*walk(*exprs)]) <= MAX_LIGHT


def _row_folds(part: Loop) -> list[Expr]:
    return [x for x in find(Op.FOLD, *exprs_in(part)) if x.free <= {part.row} and is_long(x)]


def _width(part: Loop) -> int:
    exprs = exprs_in(part)
    has_folds = any(part.column in fold.free for fold in find(Op.FOLD, *exprs))
    return 1 if has_folds else contiguous_width(exprs, part.column, 4)


def _team(k: KernelBuilder, part: Loop, per_thread: int = 1) -> int:
    """How many threads share a row. With many rows, each takes several vectors."""
    terms = 4 * (per_thread if part.row.extent.low >= FEW_RESULTS else 1)
    lengths = part.column.extent, *(fold.var.extent for fold in _row_folds(part))
    return max(fitted(k.threads, ceil_div(length, terms)) for length in lengths)


def _emit_rows(k: KernelBuilder, part: Loop, rows: Span, team: int, per_thread: int = 1) -> None:
    """If a thread has at most `per_thread` results of light work, they are unrolled."""
    width, height = _width(part), k.threads // team
    trips, left = divmod(part.column.extent.constant or 0, team * width)
    is_unrolled = not left and 1 < trips <= per_thread // width and _is_light(part)
    with k.loop("row_group", ceil_div(rows.count, height), sealed=True) as group:
        row = group * height + k.thread // team
        stores = rewritten(part.stores, Rewriter({part.row: k.nearest("row", rows, row)}))
        reduce_together(k, exprs_in(stores), team)
        k.comment(f"Each team of {team} threads computes a row's results.")
        with k.below((row, rows.count)):
            if is_unrolled:
                own = ((i * team + k.thread % team) * width + lane(width) for i in range(trips))
                unrolled = [y for x in own for y in rewritten(stores, Rewriter({part.column: x}))]
                _compute(k, unrolled)
                k.finish(unrolled, {})
                return
            with k.loop("vector", part.column.extent // width, k.thread % team, team) as vector:
                k.finish(stores, {part.column: vector * width + lane(width)})


def _compute(k: KernelBuilder, stores: Iterable[Store]) -> None:
    """No load could move above a store, so unrolled work computes all its values first."""
    for store in stores:
        if store.repeat is ONCE:
            k.value(store.value)
