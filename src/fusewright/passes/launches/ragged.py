"""Ragged attention: let the tokens of one sequence share their tiles of keys.

A server's step is a flat list of tokens, each of which gathers its sequence's pages:

    keys[token, j] = pool[table[seq[token], j // 16], j % 16]

Keys depend on the token, so tokens count as batches, and each would read all its keys for itself.
But they depend on it only through a loaded *id*, here `seq[token]`. Neighbouring tokens with equal
ids can therefore be rows of one tile. Nothing is assumed of the ids' order.

A back end that `finds_runs` of equal ids itself gets all tokens as rows (`in_runs`). The others get
two plain attentions (`in_tiles`). The first has two batches for each fixed tile of tokens, which
take the tokens that have the id of the tile's first, or of its last, if enough of them do. The
second is the attention as it was, for the tokens that are left. With tiles of 8:

    seq     5 2 7 7 7 7 7 7   7 7 7 7 7 7 7 7   7 7 7 3 1 1 1 1
    batch   . . B B B B B B   A A A A A A A A   A A A . B B B B

The same attention may be spelled as a mask over all sequences' keys, `j >= seq[token] * length`.
Tokens are rows then, and `in_runs` counts a sequence's keys from that offset.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.build import all_of, const, op, select
from fusewright.ir.dtypes import I64
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.index import (
    ONE,
    ZERO,
    Div,
    Index,
    Mod,
    Var,
    as_index,
    ceil_div,
    clamp,
    delinearize,
    exact_quotient,
    var,
)
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Attention, Regime, RowRuns, rewritten
from fusewright.passes.fusion import masks

TILE_ROWS = 64
"""The rows of a fixed tile. A token with more than half as many gains nothing by sharing."""
LEAST_SHARE = 4
"""A run is taken by a fixed tile if it fills more than one part in so many."""


class Tokens(NamedTuple):
    """A batch as `(outer * token.extent + token) * inner + rest % inner`, with `rest // inner`."""

    token: Var
    rest: Var
    inner: Index
    ids: tuple[Expr, ...]
    """The loaded integers through which keys and values depend on the token."""

    def batch(self, token: Index, rest: Index) -> Index:
        return (rest // self.inner * self.token.extent + token) * self.inner + rest % self.inner

    def agree(self, a: Index, b: Index, rest: Index) -> Expr:
        """Whether two tokens have the same keys and values."""
        one, other = (Rewriter({self.token: x, self.rest: rest}) for x in (a, b))
        return all_of(op(Op.EQ, one(x), other(x)) for x in self.ids)


def find_tokens(part: Attention) -> Tokens | None:
    """The digit of the batch that counts tokens, if there is one."""
    if not 0 < (part.row.extent.constant or 0) <= TILE_ROWS // 2:
        return None
    loads = find(Op.LOAD, part.keys, part.values)
    ids = [x for x in loads if x.free == {part.batch} and dtypes.is_integer(x.dtype)]
    ids = [x for x in ids if not any(atom.free for atom in loaded_atoms(x.indices))]
    for inner, extent in sorted(_digits(part.batch, ids), key=lambda x: -x[1].typical):
        rests = exact_quotient(part.batch.extent, extent)
        if rests is None or extent.high < 2 or not exact_quotient(rests, inner):
            continue
        found = Tokens(token := var("token", extent), rest := var("rest", rests), inner, ())
        at = {part.batch: found.batch(as_index(token), as_index(rest))}
        own = [x for x in ids if token in substitute(x, at).free]
        blind = Rewriter(at, exact={x: build.hole(f"id{i}", x.dtype) for i, x in enumerate(own)})
        if own and token not in blind(part.keys).free | blind(part.values).free:
            return found._replace(ids=tuple(substitute(x, at) for x in own))
    return None


def _digits(batch: Var, ids: list[Expr]) -> Iterator[tuple[Index, Index]]:
    """Each `batch // stride % extent` by which the ids are read, as (stride, extent)."""
    for atom in dict.fromkeys(atom for x in ids for atom in x.indices[0].atoms):
        quotient = atom.x.atom if isinstance(atom, Mod) else atom
        if quotient is batch or (isinstance(quotient, Div) and quotient.x.atom is batch):
            stride = quotient.by if isinstance(quotient, Div) else ONE
            yield stride, atom.by if isinstance(atom, Mod) else batch.extent // stride


def in_runs(part: Attention) -> Attention:
    """The same attention with `runs`, if its rows or its batches are ragged."""
    if tokens := find_tokens(part):
        step = part.row.extent.offset
        batch, row = var("b", tokens.rest.extent), var("m", tokens.token.extent * step)
        token, rest = row // step, as_index(batch)
        at = {part.batch: tokens.batch(token, rest), part.row: row % step}
        part = _remasked(replace(rewritten(part, Rewriter(at)), batch=batch, row=row))
        starts = op(Op.NOT, tokens.agree(token, clamp(token - 1), rest))
        part = replace(part, runs=RowRuns(starts, step, const(0, I64)))
    if part.row in part.start.free and _is_offset(part.start, part.row):
        step = period(part.start, part.row)
        runs = part.runs or RowRuns(build.FALSE, step, part.start)
        if step % runs.step == 0 and step <= TILE_ROWS and part.row.extent % runs.step is ZERO:
            before = substitute(part.start, {part.row: clamp(part.row - runs.step)})
            starts = op(Op.OR, op(Op.NE, part.start, before), runs.starts)
            part = replace(part, runs=RowRuns(starts, runs.step, part.start))
    return part


def _is_offset(e: Expr, row: Var) -> bool:
    """Whether a row's first key is a multiple of loaded ids, or is looked up by them.

    Many rows then share it, whereas the start of a sliding window moves with each.
    """
    if row not in e.free:
        return True
    if e.op is Op.LOAD:
        return any(row in atom.free for atom in loaded_atoms(e.indices))
    if e.op is Op.MUL:
        return any(row in x.free for x in find(Op.LOAD, e))
    return bool(e.args) and all(_is_offset(x, row) for x in e.args)


def in_tiles(part: Attention, tokens: Tokens, rows: int) -> tuple[Attention, Attention]:
    """The attention of the tokens that share tiles, and that of the others."""
    step, count, rests = part.row.extent.offset, tokens.token.extent, tokens.rest.extent
    size = rows // step

    def sides(token: Index, tile: Index, rest: Index) -> tuple[Expr, Expr]:
        """Whether a token goes with its tile's first, and whether else with its last."""
        first, last = (clamp(tile * size + x, count - 1) for x in (0, size - 1))
        reach = max(size // LEAST_SHARE, 1)
        inward = clamp(first + reach, count - 1), clamp(last - reach)
        a, b = (
            all_of(tokens.agree(end, x, rest) for x in (near, token))
            for end, near in zip((first, last), inward, strict=True)
        )
        is_long = op(Op.LT, build.index(tile * size + reach), build.index(count))
        return all_of([is_long, a]), all_of([is_long, b, op(Op.NOT, a)])

    # The longest come first: later tokens see more keys, and most second batches are empty.
    tiles = ceil_div(count, size)
    batch, row = var("b", 2 * tiles * rests), var("m", size * step)
    side, rank, rest = delinearize(as_index(batch), [as_index(2), tiles, rests])
    tile = clamp(tiles - 1 - rank)
    token = clamp(tile * size + row // step, count - 1)
    leader = clamp(tile * size + side * (size - 1), count - 1)
    shared = Rewriter({part.batch: tokens.batch(leader, rest)})
    tiled = rewritten(part, Rewriter({part.batch: tokens.batch(token, rest), part.row: row % step}))
    tiled = replace(tiled, batch=batch, row=row, keys=shared(part.keys), values=shared(part.values))
    exists = op(Op.LT, build.index(tile * size + row // step), build.index(count))
    taken = select(op(Op.EQ, build.index(side), 0), *sides(token, tile, rest))

    token, outer = part.batch // tokens.inner % count, part.batch // tokens.inner // count
    rest = outer * tokens.inner + part.batch % tokens.inner
    left = op(Op.NOT, reduce(partial(op, Op.OR), sides(token, token // size, rest)))
    return _only(replace(tiled, regime=Regime.MANY), all_of([exists, taken])), _only(part, left)


def _only(part: Attention, wanted: Expr) -> Attention:
    """`part`, in which the rows that are not `wanted` see no key and store nothing."""
    key, none, every = build.index(part.key), const(0, I64), build.index(part.key.extent)
    tests = [op(Op.LT, key, select(wanted, every, none))]
    if part.start.value != 0:
        tests.append(op(Op.LE, select(wanted, none, every), key))
    score = select(all_of(tests), part.score, const(part.hidden, part.score.dtype))
    stores = (replace(x, only_if=all_of([x.only_if, wanted])) for x in part.stores)
    return _remasked(replace(part, score=score, stores=tuple(stores)))


def _remasked(part: Attention) -> Attention:
    return replace(part, **masks.visibility(part.score, part.row, part.key, part.hidden)._asdict())
