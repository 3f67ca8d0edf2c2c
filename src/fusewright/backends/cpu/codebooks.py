"""Matmuls whose weights come from vector codebooks, as in the IQ2 grids and AQLM.

With a lane for each column, every weight would be a gather. So lanes follow the depth, where one
key picks a run of neighbours, and a vector of weights is a plain load for each run. The inner loop
spends one scalar load and one vector load on a key. Keys and scales that do not lie ready for that,
such as bit fields, are first unpacked into tiles, for a chunk of depth at a time. Bound ones were
repacked with a lane for each column, so that unpacking them needs no shuffles.

One kernel serves any number of rows, and sums each in the same order.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from fusewright.backends.codegen.span import Span
from fusewright.backends.cpu.builder import KernelBuilder, Tile, round_up
from fusewright.backends.cpu.dialect import element
from fusewright.backends.cpu.gemv_tasks import COLUMNS, emit_gemv_tasks
from fusewright.backends.cpu.pool import CACHE_LINE
from fusewright.backends.cpu.prefetch import look_ahead
from fusewright.backends.cpu.staging import Staging
from fusewright.ir import build, dtypes
from fusewright.ir.access import lies_along, period
from fusewright.ir.codebooks import LookUp, Sign, Tabulated, codebook_of, plain_load
from fusewright.ir.dtypes import F32
from fusewright.ir.expr import Expr, find, postorder
from fusewright.ir.index import ONE, ZERO, Index, IndexLike, ceil_div, clamp, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Contraction, Regime, Weight

HEIGHTS = {Regime.ONE: 1, Regime.FEW: 8, Regime.MANY: 32}
CHUNK, REPACKED_CHUNK, GROUPS_AHEAD = 512, 128, 2
MAX_TRIP = 32
"""The most steps of depth in one trip of the inner loop, whose signs fill a word."""


def emit_codebook_matmul(k: KernelBuilder, part: Contraction) -> None:
    together = min(HEIGHTS[part.regime], max(part.row.extent.high, 1), 4)
    k.comment(f"Codebook matmul: each task looks up {COLUMNS} columns, with lanes along the depth.")
    staging = Staging(k, part, -(-HEIGHTS[part.regime] // together) * together, pads=True)
    emit_gemv_tasks(k, part, staging, partial(_CodebookGemv, k, part, together, staging))


def _held(e: Expr) -> Expr:
    """`e` in a type that a load need not convert."""
    return build.cast(e, dtypes.widened(e.dtype))


def _product(factors: list[Expr]) -> Expr:
    return reduce(
        partial(build.op, Op.MUL), (build.cast(x, F32) for x in factors), build.const(1, F32)
    )


class _Place(NamedTuple):
    """A column, which is number `number` of its block, from step `start` of a chunk."""

    column: Index
    number: Index
    chunk: Index
    start: Index


class _CodebookGemv:
    """Multiplies `together` rows by `across` columns at a time."""

    def __init__(self, k: KernelBuilder, part: Contraction, together: int, staging: Staging):
        self.k, self.depth, self.together = k, part.depth, together
        self.across = 4 if together == 1 or k.isa.registers == 32 else 2
        self.staged = staging.tile("staged", F32, stride=part.depth.extent)
        books = (
            codebook_of(w.value, x.column, self.depth) for x in part.sections for w in x.weights
        )
        tables = dict.fromkeys(x.table for book in books for x in book.look_ups.values())
        self.tables = {
            x: k.tile("table", _held(x.value).dtype, 1, x.entry.extent * x.step.extent)
            for x in tables
            if isinstance(x, Tabulated)
        }

    def stage(self, activation: Expr, rows: Span, some: Span) -> None:
        k = self.k
        if self.together > 1:
            k.clear(self.staged)
        k.stage(self.staged, activation, rows, Span.whole(self.depth))
        for (entry, step, value), tile in self.tables.items():
            k.comment(f"Tabulate {step.extent} steps of depth for each of {entry.extent} keys.")
            with k.block(), k.vectors("vector", tile.stride) as (start, lane):
                at = {entry: (start + lane) // step.extent, step: (start + lane) % step.extent}
                k.store(tile(0, start + lane), substitute(_held(value), at))

    def multiply(self, result: Tile, weight: Weight, rows: Span, columns: Span) -> None:
        _Product(self, weight.value, columns).multiply(result, rows)


class _Product:
    """One weight's part of a task. It goes by blocks of columns, and in each by chunks of depth."""

    def __init__(self, gemv: _CodebookGemv, weight: Expr, columns: Span):
        self.k, self.gemv, self.depth = gemv.k, gemv, gemv.depth
        self.weight, self.columns = weight, columns
        self.codebook = codebook = codebook_of(weight, columns.var, self.depth)
        keys = [x.key for x in codebook.look_ups.values()]
        self.by_columns = any(lies_along(x, columns.var, self.depth) for x in keys)
        self.width = COLUMNS if self.by_columns else gemv.across
        longest = REPACKED_CHUNK if self.by_columns else CHUNK
        self.chunk = math.gcd(self.depth.extent.offset, longest)
        scales = (period(x, self.depth) for x in codebook.factors(weight) if x in codebook.terms)
        self.trip = max(math.gcd(self.chunk, MAX_TRIP, *scales), self.k.lanes, 8)
        """The steps of depth in one trip. Its vectors share a scale, if any do."""
        self.tiles = {
            x: (self.k.tile("unpacked", x.dtype, *self._turned(self.width, self.chunk // n)), n)
            for x, n in self._to_unpack().items()
        }

    def _turned(self, column: IndexLike, step: IndexLike) -> tuple[IndexLike, IndexLike]:
        return (step, column) if self.by_columns else (column, step)

    def unpacked(self, value: Expr, number: Index, step: Index) -> Expr | None:
        if value not in self.tiles:
            return None
        tile, steps = self.tiles[value]
        return tile(*self._turned(number, step // steps))

    def multiply(self, result: Tile, rows: Span) -> None:
        k, columns, together = self.k, self.columns, self.gemv.together
        totals = k.tile("totals", F32, result.rows, self.width * k.lanes)
        with k.loop("col_block", ceil_div(columns.count, self.width), sealed=True) as number:
            first = number * self.width
            is_whole = columns.end % self.width is ZERO
            count = ZERO + self.width if is_whole else clamp(columns.count - first, self.width)
            block = Span(columns.var, columns.start + first, count, columns.end)
            k.clear(totals, round_up(rows.count, together))
            with k.loop("chunk", self.depth.extent // self.chunk, sealed=True) as chunk:
                self._unpack(block, chunk)
                with k.loop("row_group", ceil_div(rows.count, together), sealed=True) as group:
                    these = [group * together + i for i in range(together)]
                    self._add_chunk(totals, these, block, chunk)
            with k.loop("row", rows.count, sealed=True) as row, k.loop("column", count) as i:
                total = k.value(totals(row, i * k.lanes + k.lane(k.lanes)))
                k.store(result(row, first + i), f"sum_lanes_f32({total})")

    def _add_chunk(self, totals: Tile, rows: list[Index], block: Span, chunk: Index) -> None:
        k, across = self.k, self.gemv.across
        k.comment("Look up a vector of weights, and multiply each row by it.")
        with k.loop("col_group", ceil_div(block.count, across), sealed=True) as group:
            numbers = [group * across + i for i in range(across)]
            places = {
                (i, row): totals(row, i * k.lanes + k.lane(k.lanes))
                for i, row in product(numbers, rows)
            }
            sums = {cell: k.variable("acc", F32, k.value(x)) for cell, x in places.items()}
            with k.loop("trip", self.chunk // self.trip) as trip:
                for i in numbers:
                    real = i if block.end % across is ZERO else clamp(i, block.count - 1)
                    place = _Place(block.start + real, real, chunk, trip * self.trip)
                    self._add_trip({row: sums[i, row] for row in rows}, place)
            for cell, name in sums.items():
                k.store(places[cell], name)

    def _to_unpack(self) -> dict[Expr, int]:
        """The keys, signs and terms that do not lie ready, each with the steps that it serves."""
        codebook, depth = self.codebook, self.depth
        look_ups = (x for x in codebook.look_ups.values() if not plain_load(x.key))
        keys = [(_offset(x), period(x.key, depth)) for x in look_ups]
        apart = (x for x in codebook.signs.values() if not self.lies_in_bits(x))
        words = (x.bits(depth, self.trip) for x in apart)
        signs = [(x, self.trip) for x in words if x.op is not Op.LOAD or x.children]
        terms = [(_held(x), period(x, depth)) for x in codebook.terms if not self._is_ready(x)]
        return {x: math.gcd(steps, self.chunk) for x, steps in (*keys, *terms, *signs)}

    def lies_in_bits(self, sign: Sign) -> bool:
        """Whether the signs of a vector's lanes are neighbouring bytes in memory."""
        if sign.span != 8 or not (load := plain_load(sign.word)):
            return False
        first = var("pair", self.depth.extent) * 16
        a, b = (substitute(load, {self.depth: first + i}).indices[0] for i in (0, 8))
        return load.dtype.itemsize == 1 and b - a is ONE

    def _is_ready(self, term: Expr) -> bool:
        is_shared = period(term, self.depth) % self.k.lanes == 0
        return is_shared and term.dtype == F32 and bool(plain_load(term))

    def _unpack(self, block: Span, chunk: Index) -> None:
        k, start = self.k, chunk * self.chunk
        if self.by_columns:
            depth = Span(self.depth, start, ZERO + self.chunk, self.depth.extent)
            look_ahead(k, self.weight, replace(block, count=ZERO + COLUMNS), depth, chunk, 1)
            for value, (tile, steps) in self.tiles.items():
                self._unpack_by_columns(value, tile, steps, block, start)
            return
        with k.loop("column", block.count, sealed=True) as number:
            self._prefetch(block.start + number, start)
            for value, (tile, steps) in self.tiles.items():
                with k.vectors("vector", tile.stride) as (first, lane):
                    at = {block.var: block.start + number}
                    at[self.depth] = start + (first + lane) * steps
                    k.store(tile(number, first + lane), substitute(value, at))

    def _unpack_by_columns(
        self, value: Expr, tile: Tile, steps: int, block: Span, start: Index
    ) -> None:
        """Several rows of the tile are spelled out, so that their fields' shifts are constants."""
        k = self.k
        count = max(math.gcd(self.chunk, 4 * steps) // steps, 1)
        with (
            k.block(),
            k.vectors("vector", block.count, block.end) as (first, lane),
            k.loop("run", self.chunk // steps // count) as run,
        ):
            for row in (run * count + i for i in range(count)):
                at = {block.var: block.start + first + lane, self.depth: start + row * steps}
                k.store(tile(row, first + lane), substitute(value, at))

    def _prefetch(self, column: Index, start: Index) -> None:
        """Requests the lines of this chunk that a later block of columns will read."""
        later, over = column + GROUPS_AHEAD * self.width, self.columns.var
        places = set()
        for load in find(Op.LOAD, self.weight):
            if {over, self.depth} <= load.free and not load.children:
                steps = period(load, self.depth) * CACHE_LINE // load.dtype.itemsize
                for step in range(0, self.chunk, steps):
                    at = {over: later, self.depth: start + step}
                    places.add(self.k.address(substitute(load, at)))
        for place in sorted(places):
            self.k.line(f"__builtin_prefetch({place});")

    def _add_trip(self, sums: dict[Index, str], place: _Place) -> None:
        """Adds one trip of a column to each row's sum. What its vectors share is applied once."""
        k, codebook, factors = self.k, self.codebook, self.codebook.factors(self.weight)
        signs = [codebook.signs[x] for x in factors if x in codebook.signs]
        shared = [x for x in factors if period(x, self.depth) % self.trip == 0]
        own = _product([x for x in factors if x not in shared and x not in codebook.signs])
        scale, dots = _product([*shared, *(x.value for x in signs)]), dict[Index, str]()
        for more in range(0, self.trip, k.lanes):
            vector = _Vector(self, place._replace(start=place.start + more), more)
            w = reduce(vector.signed, signs, vector.value(own))
            for row in sums:
                x = k.value(self.gemv.staged(row, vector.point[self.depth]))
                text = k.call("mul_add_f32", w, x, dots[row]) if more else f"{w} * {x}"
                dots[row] = k.variable("dot", F32, text)
        for row, total in sums.items():
            k.assign(total, k.call("mul_add_f32", dots[row], vector.value(scale), total))


def _offset(look_up: LookUp) -> Expr:
    return build.op(Op.MUL, look_up.key, look_up.stride)


class _Vector:
    """Evaluates the parts of a weight for one vector of steps, `more` into its trip."""

    def __init__(self, product: _Product, at: _Place, more: int):
        self.k, self.product, self.codebook, self.depth = (
            product.k,
            product,
            product.codebook,
            product.depth,
        )
        self.at, self.more, self.lane = at, more, self.k.lane(self.k.lanes)
        self.first = at.chunk * product.chunk + at.start
        self.point = {product.columns.var: at.column, self.depth: self.first + self.lane}

    def value(self, e: Expr) -> str:
        k, codebook, known = self.k, self.codebook, {}
        for part in postorder([e], lambda x: () if x in codebook.parts else x.args):
            if sign := codebook.signs.get(part):
                known[part] = k.named(self.signed(k.value(sign.value), sign), part.dtype, self.lane)
            elif look_up := codebook.look_ups.get(part):
                known[part] = build.cast(self._looked_up(look_up), part.dtype)
            elif part in codebook.terms:
                known[part] = build.cast(self._here(_held(part)), part.dtype)
        return k.value(Rewriter(self.point, exact=known)(e))

    def signed(self, text: str, sign: Sign) -> str:
        k = self.k
        if self.product.lies_in_bits(sign):
            byte = k.address(self._in_lane(self._here(sign.word), 0))
            text = k.call("negate_by_bits", text, byte, self.first % 8)
        else:
            word = k.address(self._here(sign.bits(self.depth, self.product.trip)))
            text = k.call("negate_by_word", text, word, self.more)
        return k.variable("signed_w", F32, text)

    def _unpacked(self, e: Expr) -> Expr | None:
        return self.product.unpacked(e, self.at.number, self.at.start + self.lane)

    def _here(self, e: Expr) -> Expr:
        return self._unpacked(e) or substitute(e, self.point)

    def _in_lane(self, e: Expr, lane: int) -> Expr:
        """The load that gives one lane's key or byte."""
        load = plain_load(substitute(e, {self.lane.atom: lane}))
        assert load
        return load

    def _looked_up(self, look_up: LookUp) -> Expr:
        k, (run, key, stride, table) = self.k, look_up
        if isinstance(table, Tabulated):
            table = self.product.gemv.tables[table](0, self.depth % run)
        offset = self._unpacked(_offset(look_up))
        key, times = (offset, "") if offset else (substitute(key, self.point), f" * {stride}")
        places = []
        for lane in range(0, k.lanes, run):
            start = k.address(substitute(substitute(table, self.point), {self.lane.atom: lane}))
            places.append(f"{start} + (i64){k.one_element(self._in_lane(key, lane))}{times}")
        text = f"LOAD_RUNS{len(places)}({element(table.dtype)}, {', '.join(places)})"
        return k.named(k.variable("entries", table.dtype, text), table.dtype, self.lane)
