"""Find vector codebooks in a weight's formula: one key picks a run of neighbouring weights.

The formula is taken apart from the top. In this one, a byte picks 8 magnitudes from a grid, and
another holds their signs:

    f32(grid[codes[n, k // 8], k % 8]) * (1 - 2 * (signs[n, k // 8] >> k % 8 & 1)) * s[n, k // 32]

The first factor depends only on one byte and on `k % 8`. So it is a table of 256 runs of 8 floats,
whatever arithmetic it holds. The second could be one too, but each of its steps sees just one bit,
so the byte is a mask of the weights to negate. The third is a term: it stays the same along a
run.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import NamedTuple

from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.dtypes import F32, I32, U32
from fusewright.ir.expr import Expr, find, loaded_atoms, postorder, walk
from fusewright.ir.index import LARGEST_SIZE, ONE, Index, Var, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Contraction

MIN_RUN, MAX_RUN = 4, 16
ENTRIES = 256
"""The most entries in each book of an `Additive`."""
MAX_TABULATED = 1 << 14
"""The most values in a table that a kernel computes for itself."""


class Tabulated(NamedTuple):
    """A table's formula, for each entry and each step of a run."""

    entry: Var
    step: Var
    value: Expr


class LookUp(NamedTuple):
    """A value whose `run` steps of depth lie in a row, `key * stride` elements into a table."""

    run: int
    key: Expr
    stride: int
    table: Tabulated | Expr
    """A table to compute, or the load that reads one in place if the key is 0."""


class Sign(NamedTuple):
    """A float constant, which is negated where bit `depth % span` of a word is set."""

    word: Expr
    span: int
    value: Expr

    def bits(self, depth: Var, count: int) -> Expr:
        """A uint32 whose low bits are the signs of the `count` aligned steps around `depth`."""
        word = build.cast(self.word, U32)
        if count <= self.span:
            return build.op(Op.SHR, word, build.index(depth % self.span // count * count, U32))
        own, first = build.op(Op.AND, word, (1 << self.span) - 1), depth // count * count
        moved = (
            build.op(Op.SHL, substitute(own, {depth: first + step}), step)
            for step in range(0, count, self.span)
        )
        return reduce(partial(build.op, Op.OR), moved)


class Codebook(NamedTuple):
    look_ups: dict[Expr, LookUp]
    signs: dict[Expr, Sign]
    terms: list[Expr]
    """The other values that change along the depth, but never inside a run."""

    @property
    def parts(self) -> set[Expr]:
        return {*self.look_ups, *self.signs, *self.terms}

    def factors(self, e: Expr) -> list[Expr]:
        """The factors of a float product. No part is taken apart."""
        if e in self.parts or not (e.op is Op.MUL or build.is_skippable_cast(e)):
            return [e]
        return [factor for x in e.args for factor in self.factors(x)]


class Additive(NamedTuple):
    """A weight as the sum of an entry from each of several books, times a scale for each column."""

    column: Var
    run: int
    books: list[tuple[Expr, Tabulated]]
    """Each book's key, which counts its entries from 0, and the book."""
    scale: Expr


def has_codebooks(part: Contraction) -> bool:
    """Whether a float matmul's weights come from vector codebooks, but for a few columns."""
    length = part.depth.extent.constant
    if part.accumulator != F32 or not length or length % MAX_RUN:
        return False
    pairs = ((w.value, x.column) for x in part.sections for w in x.weights)
    others = [x.extent.typical for w, x in pairs if not codebook_of(w, x, part.depth).look_ups]
    return 16 * sum(others) < part.typical_columns


def needs_unpacking(codebook: Codebook) -> bool:
    """Whether some key or byte of signs must be computed, and is not just read."""
    values = [x.key for x in codebook.look_ups.values()] + [x.word for x in codebook.signs.values()]
    return not all(map(plain_load, values))


def plain_load(e: Expr) -> Expr | None:
    """The load that `e` is, but for conversions that change no integer."""
    while e.op is Op.CAST and e.bounds == e.args[0].bounds and dtypes.is_integer(e.dtype):
        e = e.args[0]
    return e if e.op is Op.LOAD and not e.children else None


def additive_weights(part: Contraction) -> list[Additive]:
    """All the weights in that form, if they have it and are wide enough, or else none."""
    widths = [x.column.extent.constant or 0 for x in part.sections]
    if any(x < 2 * ENTRIES or x % 32 for x in widths) or not has_codebooks(part):
        return []
    found = [_additive(w.value, x.column, part.depth) for x in part.sections for w in x.weights]
    return [*filter(None, found)] if all(found) else []


def _additive(weight: Expr, column: Var, depth: Var) -> Additive | None:
    scale, total = build.const(1, F32), build.without_float_casts(weight)
    while total.op is Op.MUL and not all(depth in x.free for x in total.args):
        factor, total = sorted(
            map(build.without_float_casts, total.args), key=lambda x: depth in x.free
        )
        scale = build.op(Op.MUL, scale, build.cast(factor, F32))
    books, runs, pending = [], set(), [total]
    while pending:
        term = build.without_float_casts(pending.pop())
        if term.op is Op.ADD and dtypes.is_float(term.dtype):
            pending += reversed(term.args)
        elif (found := _key_and_table(term, depth)) and found[0].bounds[0] == 0:
            key, table = found
            while key.op is Op.CAST and key.args[0].bounds == key.bounds:
                key = key.args[0]
            books.append((key, table))
            runs.add(table.step.extent.offset if table.entry.extent.offset <= ENTRIES else 0)
        else:
            return None
    return (
        Additive(column, max(runs), books, scale)
        if books[1:] and runs in ({4}, {8}, {16})
        else None
    )


def codebook_of(weight: Expr, column: Var, depth: Var) -> Codebook:
    """It has no parts if the weight has no codebook."""
    found = Codebook({}, {}, [])
    if not any(look_up_in_place(load, column, depth) for load in find(Op.LOAD, weight)):
        return found

    def parts(e: Expr) -> tuple[Expr, ...]:
        if _is_slow(e, depth):
            found.terms.extend([e] if depth in e.free else [])
            return ()
        if sign := _sign(e, depth):
            found.signs[e] = sign
            return ()
        in_place = look_up_in_place(e, column, depth)
        if look_up := (e.dtype == F32 and in_place) or _tabulated(e, depth) or in_place:
            found.look_ups[e] = look_up
            return ()
        return e.args

    list(postorder([weight], parts))
    return found


def _is_slow(e: Expr, depth: Var) -> bool:
    return period(e, depth) % MIN_RUN == 0


def look_up_in_place(e: Expr, column: Var, depth: Var) -> LookUp | None:
    """`e` as a look-up, if it loads neighbours from where a weight's own key points."""
    keys = loaded_atoms(e.indices) if e.op is Op.LOAD else []
    keys = [x for x in keys if {column, depth} <= x.free]
    if len(keys) != 1 or not _is_slow((key := keys[0]).value, depth):
        return None
    run = math.gcd(period(key.value, depth), MAX_RUN)
    step, first = var("step", run), Rewriter({key: 0})(e)
    stride = (e.indices[0] - first.indices[0]).stride(key)
    along: Index = Rewriter({depth: var("run", depth.extent) * run + step})(first).indices[0]
    if not stride or (stride.constant or 0) < 1 or along.stride(step) is not ONE:
        return None
    if (stride * key.limit).high > LARGEST_SIZE:
        return None
    position = key.value if key.fits else build.index(key)  # An index is checked as it is read.
    return LookUp(run, build.cast(position, I32), stride.offset, first)


def _sign(e: Expr, depth: Var) -> Sign | None:
    for bit in find(Op.AND, e) if dtypes.widened(e.dtype) == F32 else ():
        if (moved := bit.args[0]).op is not Op.SHR or bit.args[1].value != 1:
            continue
        word, shift = moved.args
        spans = (x for x in (8, 16, 32) if build.as_known_index(shift) is depth % x)
        if (span := next(spans, 0)) and period(word, depth) % span == 0:
            plain, flipped = (Rewriter(exact={bit: build.const(x, bit.dtype)})(e) for x in (0, 1))
            if plain.value and flipped.value == -plain.value:
                return Sign(word, span, plain)
    return None


def _tabulated(e: Expr, depth: Var) -> LookUp | None:
    if not (found := _key_and_table(e, depth)):
        return None
    (key, table), run = found, found[1].step.extent.offset
    position = build.op(Op.SUB, build.cast(key, I32), key.bounds[0])
    return LookUp(run, position, run, table)


def _key_and_table(e: Expr, depth: Var) -> tuple[Expr, Tabulated] | None:
    """`e` as a table, if it depends only on one small integer and on the step of its run."""
    inside = postorder([e], lambda x: () if _is_slow(x, depth) else x.children)
    keys = [x for x in inside if x.free and _is_slow(x, depth)]
    if len(keys) != 1 or not dtypes.is_integer((key := keys[0]).dtype):
        return None
    run, (low, high) = period(key, depth), map(int, key.bounds)
    if run not in (4, 8, 16) or (high - low + 1) * run > MAX_TABULATED or abs(low) > 1 << 30:
        return None
    entry, step = var("entry", high - low + 1), var("step", run)
    at = {depth: var("run", depth.extent) * run + step}
    value = Rewriter(at, exact={key: build.index(entry + low, key.dtype)})(e)
    # A table holds entries that no key may pick, so making it must not check an index.
    is_checked = any(x.checked for each in walk(value) for x in loaded_atoms(each.indices))
    if is_checked or not value.free <= {entry, step}:
        return None
    return key, Tabulated(entry, step, value)
