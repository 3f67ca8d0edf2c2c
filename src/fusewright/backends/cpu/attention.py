"""Attention with an online softmax. Scores exist only for one block of rows and keys."""

from __future__ import annotations

from dataclasses import replace

from fusewright.backends.cpu.builder import KernelBuilder, Span, Tile, round_up
from fusewright.backends.cpu.panels import Panels
from fusewright.backends.cpu.values import register
from fusewright.ir import build
from fusewright.ir.build import const, op
from fusewright.ir.expr import find
from fusewright.ir.index import Index, ceil_div, clamp
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Attention, Weight, rewritten

ROWS = {"few": 8, "many": 96}
KEYS = 128


def emit_attention(k: KernelBuilder, part: Attention) -> None:
    dtype, height = part.accumulator, max(min(ROWS[part.regime], part.row.extent.high), 1)
    depth, columns = Span.whole(part.depth), Span.whole(part.column)
    panels = Panels(k, dtype, KEYS + clamp(depth.count - KEYS))
    queries = k.tile("queries", dtype, height, round_up(depth.count, k.lanes))
    scores = k.tile("scores", dtype, height, KEYS)
    sums = k.tile("sums", dtype, height, round_up(columns.count, panels.width))
    state = k.tile("state", dtype, height, 2)
    blocks = ceil_div(part.row.extent, height)
    with k.tasks(part.batch.extent, blocks) as (batch, block), k.block(""):
        part = replace(rewritten(part, Rewriter({part.batch: batch})), batch=part.batch)
        rows = Span.block(part.row, block, height)
        k.stage(queries, part.query, rows, depth)
        k.clear(sums, rows.count)
        k.clear(state)
        start, stop = _visible(k, part, rows)
        ranges = part.row_ranges(batch, rows.start, height)
        for each in ranges.values():
            k.value(each)
        with k.loop(ceil_div(stop, KEYS), start // KEYS, barrier=True) as step:
            if part.seen is not build.TRUE:
                k.line(
                    f"if (!{k.value(part.sees_any(ranges, batch, step * KEYS, KEYS))}[0]) continue;"
                )
            keys = Span.block(part.key, step, KEYS, stop)
            k.clear(scores, rows.count)
            panels.multiply(scores, queries, rows.count, Weight(part.keys), depth, keys)
            with k.loop(rows.count, barrier=True) as row:
                _score(k, part, scores, row, rows, keys)
                operands = (
                    *(k.address(scores(row)), k.index(keys.count)),
                    *(k.address(state(row, 0)), k.address(state(row, 1))),
                    *(k.address(sums(row)), k.index(sums.stride)),
                )
                k.line(f"soften_{register(dtype)}({', '.join(operands)});")
            panels.multiply(sums, scores, rows.count, Weight(part.values), keys, columns, "weigh")
        with k.block(""), k.loop(rows.count) as row, k.across(columns.count) as (first, lane):
            total = state(row, 1)
            total = build.select(op("eq", total, 0), const(1, dtype), total)
            at = {part.row: rows.start + row, part.column: first + lane}
            k.finish(part.stores, at, [op("div", sums(row, first + lane), total)])


def _visible(k: KernelBuilder, part: Attention, rows: Span) -> tuple[Index, Index]:
    """The range of keys that any of the rows can see."""
    length = k.index(part.key.extent)
    k.line(f"i64 start = {length}, stop = 0;")
    with k.loop(rows.count) as row:
        at = {part.row: rows.start + row}
        start, stop = (k.value(substitute(x, at)) for x in (part.start, part.stop))
        k.line(f"start = clamp({start}[0], start);")
        k.line(f"if ({stop}[0] > stop) stop = clamp({stop}[0], {length});")
    return k.let("start", part.key.extent + 1), k.let("stop", part.key.extent + 1)


def _score(
    k: KernelBuilder, part: Attention, scores: Tile, row: Index, rows: Span, keys: Span
) -> None:
    with k.across(keys.count) as (first, lane):
        place = scores(row, first + lane)
        at = {part.row: rows.start + row, part.key: keys.start + first + lane}
        k.store(
            place, Rewriter(at, exact=dict.fromkeys(find("hole", part.score), place))(part.score)
        )
