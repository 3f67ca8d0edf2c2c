"""Rewrites tensor code for one whole sequence into code for a step's flat list of tokens.

The code is asked for its logits at one position `t`. That asks each input for some of its elements,
and so on down to the token ids. What one node holds for position `t` is its *row*, and the step
has a tensor of rows, [tokens, ...], in its place. A formula may use `t` in these ways:

    x[0, t, c]                  the token's own row of `x`
    table[t, c], or t itself    the token's position in its sequence
    x[0, t - 2, c]              a recent row, which a sliding window of state keeps
    sum(x[0, j, c] for j <= t)  a running sum, which a recurrent state keeps
    sum(softmax(...) * v[j])    attention over the KV cache: see attention.py

Anything else is refused, as is any use of the sequence's length. So what gets through cannot depend
on a later token or on another sequence, and equals the module's result for every prefix.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fusewright.exported.attention import MIXES_TOKENS, Attention, as_attention
from fusewright.exported.paged import paged
from fusewright.exported.sequence import NotStepwise, Sequence, inlined
from fusewright.ir import build, dtypes
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.expr import Expr, find, loaded_atoms, postorder
from fusewright.ir.graph import Compute, Node, Update, axes_of, is_map
from fusewright.ir.index import (
    ONE,
    ZERO,
    Clamp,
    Index,
    Var,
    as_index,
    at_most,
    exact_quotient,
    linearize,
    product,
    within,
)
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.signature import Shape
from fusewright.ir.sorting import Sorting
from fusewright.models.context import ForwardContext
from fusewright.models.state import TOKENS
from fusewright.passes.graph.structure import is_fold
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import TracedOp, written_at
from fusewright.tensor.pointwise import maximum, minimum

MAX_LOOK_BACK, MAX_TAPS = 256, 4
ROW = axes_of([as_index(TOKENS)])[0]
"""The first axis of every tensor of rows."""


class _Place(NamedTuple):
    """Where an axis holds position `t`: at `(outer * length + t) * lanes + lane + offset`.

    A reshape may have joined it with others. [length * top_k, width] has `top_k` lanes.
    """

    axis: int
    outers: int
    lanes: int
    offset: int = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Rows(Node):
    """[tokens, outers, lanes, the other axes...]. It stands in for that until it is built."""

    source: Node
    place: _Place

    @property
    def bounds(self) -> tuple[float, float]:
        return getattr(self.source, "bounds", (-math.inf, math.inf))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Recent(Node):
    """[tokens, position, values of a row]: the last `window` of each token's sequence's `rows`."""

    rows: _Rows
    window: int


class _Plan(NamedTuple):
    needs: list[Node]
    make: Callable[[], Node]
    """It is called once all that it needs is built."""


def stepwise(ctx: ForwardContext, sequence: Sequence, logits: Node) -> Tensor:
    """[tokens, vocabulary], from [1, length, vocabulary]."""
    return _Stepwise(ctx, sequence).run(logits)


class _Stepwise:
    def __init__(self, ctx: ForwardContext, sequence: Sequence):
        self._ctx, self._sequence, self._token = ctx, sequence, sequence.token
        self._length = as_index(sequence.length)
        self._limit = as_index(sequence.length.high)
        self._position = build.to_index(ctx.positions.node[ROW,], self._limit, trusted=True)
        self._all_rows: dict[tuple[Node, _Place], _Rows] = {}
        self._recents: dict[tuple[_Rows, int], _Recent] = {}
        self._plans: dict[Node, _Plan] = {}
        self._built: dict[Node, Node] = {}

    def run(self, logits: Node) -> Tensor:
        if logits.shape[:2] != (ONE, self._length):
            raise NotStepwise(logits, "it does not give logits for each token")
        self._vocabulary = logits.shape[2].offset
        result: Node = self._rows(logits, _Place(1, 1, 1))
        for node in postorder([result], self._needs):
            origin = (node.rows if isinstance(node, _Recent) else node).origin
            with written_at(origin.at, *origin.calls):
                self._built[node] = self._plans[node].make()
        return Tensor(self._built[result]).reshape(TOKENS, -1)

    def _needs(self, node: Node) -> list[Node]:
        if isinstance(node, _Recent):
            self._plans[node] = _Plan([node.rows], partial(self._recent, node))
        else:
            assert isinstance(node, _Rows)
            self._plans[node] = self._plan(node)
        return self._plans[node].needs

    # Which rows a formula reads.

    def _rows(self, node: Node, place: _Place) -> _Rows:
        if (node, place) not in self._all_rows:
            others = (*node.shape[: place.axis], *node.shape[place.axis + 1 :])
            shape = ROW.extent, as_index(place.outers), as_index(place.lanes), *others
            self._all_rows[node, place] = _Rows(
                shape=shape, dtype=node.dtype, origins=node.origins, source=node, place=place
            )
        return self._all_rows[node, place]

    def _in_rows(self, e: Expr, reader: Node) -> Expr:
        """A formula that reads rows, in place of the sequence's tensors."""
        done = Rewriter(loads=partial(self._read, reader))(e)
        if self._sequence.has_length(done):
            raise NotStepwise(reader, "it depends on the length of the sequence")
        return done

    def _read(self, reader: Node, load: Expr) -> Expr:
        node, at, sequence = load.attr, load.indices, self._sequence
        if isinstance(node, _Rows | _Recent) or not sequence.varies(node):
            return load
        # Integers that are made of positions stay formulas, so that their ranges are known.
        is_positional = not dtypes.is_float(node.dtype) and not sequence.reads_tokens(node)
        long = [axis for axis, size in enumerate(node.shape) if sequence.is_long(size)]
        if len(long) == 1 and not (is_positional and is_map(node)):
            (axis,) = long
            others = (*at[:axis], *at[axis + 1 :])
            if found := self._locate(axis, at[axis], node.shape[axis]):
                return self._rows(node, found[0])[(ROW, *found[1:], *others)]
            if sequence.reads_tokens(node) and (window := self._window(at[axis], node.shape[axis])):
                rows = self._rows(node, _Place(axis, 1, 1))
                column = linearize(others, rows.shape[3:])
                return self._recent_of(rows, window)[ROW, at[axis], column]
            if not is_map(node) and (taps := self._taps(load, axis)):
                return taps
        if is_map(node):
            return Rewriter(loads=partial(self._read, node))(node.at(at))
        if (known := inlined(load)).op is Op.CONST:
            return known
        mixes = is_fold(node) and sequence.is_long(node.body.var.extent)
        raise NotStepwise(node if mixes else reader, MIXES_TOKENS)

    def _locate(self, axis: int, at: Index, size: Index) -> tuple[_Place, Index, Index] | None:
        """The place, and the `outer` and the `lane`, if `at` is an element of position `t`."""
        lanes = (stride := at.stride(self._token)) and stride.constant
        if not lanes or lanes < 0:
            return None
        rest = at - self._token * lanes
        outers = exact_quotient(size, self._length * lanes)
        if outers is None or not outers.constant:
            is_shifted = lanes == 1 and rest.constant is not None and within(at, size)
            return (_Place(axis, 1, 1, rest.offset), ZERO, ZERO) if is_shifted else None
        outer = rest // (self._length * lanes) if at_most(0, rest) else ZERO
        lane = rest - outer * self._length * lanes
        if within(lane, lanes) and not any(map(self._sequence.is_long, (outer, lane))):
            return _Place(axis, outers.constant, lanes), outer, lane
        return None

    def _taps(self, load: Expr, axis: int) -> Expr | None:
        """A read at `t + tap` of a tensor that is longer by its taps, as between convolutions."""
        node, at = load.attr, load.indices
        tap = at[axis] - self._token
        if self._token in tap.free or not within(tap, MAX_TAPS):
            return None
        if not at_most(self._length + tap.high, node.shape[axis]):
            return None
        inner = as_index(ROW), ZERO, ZERO, *at[:axis], *at[axis + 1 :]
        found, *others = (
            self._rows(node, _Place(axis, 1, 1, i))[inner] for i in range(tap.high + 1)
        )
        for i, other in enumerate(others, 1):
            found = build.select(build.op(Op.EQ, build.index(tap), i), other, found)
        return found

    def _window(self, at: Index, size: Index) -> int | None:
        """How many rows must be kept, if `at` is a position shortly before `t`."""
        unclamped = at
        while isinstance(unclamped.atom, Clamp) and unclamped.atom.top is None:
            unclamped = unclamped.atom.x
        back = self._token - unclamped
        is_near = self._token not in back.free and within(back, MAX_LOOK_BACK)
        return back.high + 1 if is_near and size is self._length else None

    def _recent_of(self, rows: _Rows, window: int) -> _Recent:
        if (rows, window) not in self._recents:
            shape = ROW.extent, self._limit, product(rows.shape[1:])
            self._recents[rows, window] = _Recent(
                shape=shape, dtype=rows.dtype, rows=rows, window=window
            )
        return self._recents[rows, window]

    def _stepped(self, e: Expr) -> Expr:
        """A formula from `_in_rows`, over the rows that were built and the token's position."""

        def read(load: Expr) -> Expr:
            node, at = self._built.get(load.attr, load.attr), load.indices
            if isinstance(load.attr, _Recent):
                return build.cast(node[at[0], 0, self._in_cache(at[1], node), at[2]], load.dtype)
            return node[at]

        return Rewriter({self._token: self._position}, loads=read)(e)

    def _in_cache(self, position: Index, held: Node) -> Index:
        return build.to_index(build.index(position), held.shape[2], trusted=True)

    # How each kind of node gets its rows.

    def _plan(self, rows: _Rows) -> _Plan:
        node = rows.source
        if node is self._sequence.ids:
            # The bounds spare the embedding a check of its index.
            ids = minimum(maximum(self._ctx.tokens, 0), self._vocabulary - 1).astype(I64)
            return _Plan([], lambda: ids.reshape(rows.shape).node)
        if isinstance(node, Attention):
            return self._attention(rows, node)
        if isinstance(node, Compute):
            return self._compute(rows, node)
        if isinstance(node, Update):
            return self._update(rows, node)
        if isinstance(node, Sorting) and rows.place.axis < len(node.shape) - 1:
            axes = axes_of((*rows.shape[:-1], node.axes[-1].extent))
            at = dict(zip(node.axes, self._element(rows.place, axes), strict=True))
            body = self._in_rows(substitute(node.body, at), node)
            moved = replace(node, shape=rows.shape, axes=axes, checks=())
            return _Plan(_stand_ins(body), lambda: replace(moved, body=self._stepped(body)))
        raise NotStepwise(node, MIXES_TOKENS)

    def _element(self, place: _Place, axes: tuple[Var, ...]) -> Shape:
        """The element of the source that lies at these axes of its rows."""
        _, outer, lane, *others = map(as_index, axes)
        along = (outer * self._length + self._token) * place.lanes + lane + place.offset
        return (*others[: place.axis], along, *others[place.axis :])

    def _compute(self, rows: _Rows, node: Compute) -> _Plan:
        e = node.at(self._element(rows.place, axes_of(rows.shape)))
        if e.op is Op.FOLD and self._sequence.is_long(e.var.extent):
            if (term := self._running_term(e)) is not None:
                return self._running_sum(rows, term)
            e = as_attention(self._sequence, node, e)
        body = self._in_rows(e, node)
        # With the embedding and RoPE's tables stored, every layer has the same kernels.
        is_angle = body.op in (Op.SIN, Op.COS) and not self._sequence.reads_tokens(node)
        is_embedding = node.origin.op == "embedding" and bool(loaded_atoms(body.indices))
        moved = replace(node, shape=rows.shape, checks=(), pinned=is_angle or is_embedding)
        return _Plan(_stand_ins(body), lambda: replace(moved, body=self._stepped(body)))

    def _update(self, rows: _Rows, node: Update) -> _Plan:
        """A scatter in which each token writes to its own row, as a router's does."""
        axis, place = rows.place.axis, rows.place
        own = node.target[axis].atom
        others = [x for x in node.axes if x is not own]
        if own not in node.axes or own.extent is not node.shape[axis]:
            raise NotStepwise(node, MIXES_TOKENS)
        axes = axes_of((*rows.shape[:3], *(x.extent for x in others)))
        along = self._element(place._replace(axis=0), axes[:3])[0]
        moved = Rewriter({own: along} | dict(zip(others, axes[3:], strict=True)))
        base = self._rows(node.base, place)
        # A load carries the target through the rewriting.
        target = base[(*axes[:3], *map(moved.index, node.target[:axis] + node.target[axis + 1 :]))]
        parts = [self._in_rows(x, node) for x in (target, moved(node.body), moved(node.only_if))]
        if any(self._sequence.is_long(x.extent) for x in others):
            raise NotStepwise(node, MIXES_TOKENS)

        def make() -> Node:
            target, body, only_if = map(self._stepped, parts)
            placed = replace(node, shape=rows.shape, axes=axes, checks=(), base=target.attr)
            return replace(placed, target=target.indices, body=body, only_if=only_if)

        return _Plan(_stand_ins(*parts), make)

    def _running_term(self, fold: Expr) -> Expr | None:
        """The term at `t`, if the fold sums the terms up to `t`."""
        body, over = fold.args[0], fold.var
        counts = build.op(Op.LE, build.index(over), build.index(self._token))
        if fold.attr is not Fold.SUM or body.op is not Op.SELECT or body.args[0] is not counts:
            return None
        if self._token in body.args[1].free or body.args[2].value != 0:
            return None
        return substitute(body.args[1], {over: self._token})

    def _running_sum(self, rows: _Rows, term: Expr) -> _Plan:
        body = self._in_rows(term, rows.source)
        if not dtypes.is_float(body.dtype) and max(map(abs, term.bounds)) > 1:
            raise NotStepwise(
                rows.source, "its total could pass what a float32 state holds exactly"
            )

        def step(carry: tuple[Tensor], x: Tensor) -> tuple[tuple[Tensor], Tensor]:
            total = carry[0] + x
            return (total,), total

        def make() -> Node:
            terms = TracedOp("cumsum").compute(rows.shape, lambda _: self._stepped(body))
            flat = Tensor(terms).astype(F32).reshape(TOKENS, -1)
            totals: Tensor = self._ctx.states.scan(step, [flat.shape[1:]], flat)
            return totals.astype(rows.dtype).reshape(rows.shape).node

        return _Plan(_stand_ins(body), make)

    def _recent(self, recent: _Recent) -> Node:
        new = Tensor(self._built[recent.rows]).reshape(TOKENS, 1, -1)
        if new.dtype != F32:
            raise NotStepwise(recent.rows.source, f"it reads {new.dtype} values of earlier tokens")
        return self._ctx.states.append(new, F32, recent.window).node

    def _attention(self, rows: _Rows, node: Attention) -> _Plan:
        holes = {load: build.hole(f"key{i}", F32) for i, load in enumerate(node.per_key)}
        formula = self._in_rows(Rewriter(exact=holes)(node.score), node)
        tables = {
            x: self._rows(x, _Place(0, 1, 1)) for x in (*node.operands, *node.per_key.values())
        }

        def rows_of(x: Node) -> Tensor:
            return Tensor(self._built[tables[x]]).reshape(TOKENS, *x.shape[1:]).astype(F32)

        def make() -> Node:
            per_key = {holes[load]: x for load, x in node.per_key.items()}
            for x in _stand_ins(formula):  # Attention's kernel has room for no other matmul.
                self._built[x] = materialize(Tensor(self._built[x])).node
            y = paged(self._ctx, node, rows_of, self._stepped(formula), per_key)
            return y.reshape(rows.shape).node

        return _Plan([*tables.values(), *_stand_ins(formula)], make)


def _stand_ins(*exprs: Expr) -> list[Node]:
    return [x.attr for x in find(Op.LOAD, *exprs) if isinstance(x.attr, _Rows | _Recent)]
