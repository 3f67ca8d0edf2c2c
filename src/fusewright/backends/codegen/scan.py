"""What all back ends do alike in a scan: its loop, the memory of its tensors, and staged inputs.

A step's *inputs* are the parts of its formulas that depend on no carry, such as `silu(key[t, k])`.
Left in place, each is computed again for every element of the state that it meets. So a back end
may stage them: each becomes a tensor of its own, which can also be made for many steps at once.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusewright.backends.codegen.dialect import Dialect
from fusewright.backends.codegen.emitter import Emitter
from fusewright.ir import build, scalar_ops
from fusewright.ir.dtypes import DType
from fusewright.ir.expr import Expr, find, walk
from fusewright.ir.index import ONE, ZERO, Index, Var, clamp, linearize, product
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Assignment, Buffer, Output, Phase, Scan, Store, exprs_in, rewritten

CHAINS = 4
"""A fold has this many accumulators, so that it does not wait for each addition in turn."""


class Steps(NamedTuple):
    """The steps of one batch."""

    part: Scan
    start: Index
    length: Index

    @classmethod
    def of(cls, k: Emitter, part: Scan, batch: Index) -> Steps:
        ends = (
            build.as_known_index(substitute(x, {part.batch: batch}))
            for x in (part.start, part.stop)
        )
        start, stop = ends
        assert start is not None and stop is not None
        if start is ZERO and not stop.varies:
            return cls(part, start, stop)
        limit = part.time.extent + 1
        start = k.let("first_step", start, limit)
        return cls(part, start, k.let("steps", clamp(stop - start), limit))

    def time(self, k: Emitter, number: Index) -> Index:
        """The time of the step that comes after `number` others."""
        after = self.length - 1 - number if self.part.reverse else number
        return k.let("time", self.start + after, self.part.time.extent)


def staged_inputs(
    part: Scan, moment: Var, wanted: Callable[[Assignment], bool]
) -> tuple[list[Assignment], tuple[Phase, ...]]:
    """The inputs that are `wanted`, and the step that reads them. Their first axis is `moment`.

    An input is a fold, or the largest formula that has no more elements than something it reads.
    So of the outer product `key[t, k] * value[t, n]`, each factor is staged.
    """
    inputs: dict[Expr, Assignment] = {}
    outer = {part.batch, part.column, part.time}

    def is_input(e: Expr) -> bool:
        exprs = walk(e) if part.time in e.free else []
        reads = (x for x in exprs if x.op in (Op.LOAD, Op.FOLD))
        return all(x.op is not Op.HOLE for x in exprs) and any(e.free <= x.free for x in reads)

    def staged(e: Expr) -> Expr:
        inner = sorted(e.free - outer, key=lambda x: x.name)
        axes = [Var(f"a{i}", x.extent) for i, x in enumerate(inner)]
        # Renaming comes first, so that phases which spell an input alike share it.
        value = substitute(e, dict(zip(inner, axes, strict=True)))
        column = part.column if part.column in e.free else ZERO
        if value not in inputs:
            folds = (x for x in find(Op.FOLD, value) if x is not value and is_input(x))
            body = Rewriter(exact={x: staged(x) for x in folds})(value)
            local = build.hole(f"in{len(inputs)}", e.dtype, moment, *axes, column)
            if not wanted(new := Assignment((moment, *axes), local, body)):
                return e
            inputs[value] = new
        return build.hole(inputs[value].local.attr, e.dtype, moment, *inner, column)

    found: dict[Expr, Expr] = {}
    pending, seen = [x for phase in part.step for x in _operands(phase)], set()
    for e in pending:
        if e not in seen and is_input(e):
            found[e] = staged(e)
        elif e not in seen:
            pending += e.children
        seen.add(e)
    read = Rewriter(exact=found)
    return list(inputs.values()), tuple(_reading(x, read) for x in part.step)


def _operands(phase: Phase) -> list[Expr]:
    return [phase.store.value if isinstance(phase, Output) else phase.value]


def _reading(phase: Phase, read: Rewriter) -> Phase:
    if isinstance(phase, Assignment):
        return replace(phase, value=read(phase.value))
    return replace(phase, store=replace(phase.store, value=read(phase.store.value)))


class Frame:
    """Where a task's tensors lie."""

    def __init__(self, part: Scan):
        self._places: dict[str, Callable[..., Expr]] = {}
        self._read = Rewriter(holes=lambda e: self._places[e.attr](*e.indices))
        for home in part.workspace:
            self._places[home.value.attr] = partial(_in_workspace, home)

    def add(
        self, tensor: Assignment, slot: Var, allocate: Callable[[DType, Index], Buffer]
    ) -> None:
        """Makes room for a tensor, unless it has a place. `slot` counts the task's columns."""
        if tensor.local.attr in self._places:
            return
        shape = [*(x.extent for x in tensor.axes), slot.extent if tensor.has_column else ONE]
        # A concat reads even its empty parts, so they need some memory.
        buffer = allocate(tensor.local.dtype, product(x if x.low else x + 1 for x in shape))
        column = slot if tensor.has_column else ZERO
        self.put(tensor, lambda *at: build.load(buffer, [linearize([*at[:-1], column], shape)]))

    def put(self, tensor: Assignment, place: Callable[..., Expr]) -> None:
        """`place` gives the load for a hole's indices."""
        self._places[tensor.local.attr] = place

    def store_of(self, phase: Phase) -> Store:
        """The phase as a store, with loads in place of its holes."""
        store = phase.store if isinstance(phase, Output) else Store(phase.local, phase.value)
        return rewritten(store, self._read)


def _in_workspace(home: Store, *at: Index) -> Expr:
    axes = (x.atom for x in home.value.indices[:-1])
    return substitute(home.place, dict(zip(axes, at[:-1], strict=True)))


def has_column(phase: Phase, part: Scan) -> bool:
    return any(part.column in e.free for e in exprs_in(phase))


def is_plain_fold(e: Expr) -> bool:
    return e.op is Op.FOLD and e.attr is not Fold.ARGMAX


def chained_fold(
    k: Emitter,
    dialect: Dialect,
    fold: Expr,
    declare: Callable[[str, DType, float], str],
    trips: AbstractContextManager[Index],
    chains: int,
) -> str:
    """A fold in several accumulators. Each trip gives the first of `chains` neighbouring terms."""
    kind, dtype = fold.attr, fold.dtype
    totals = [declare("total", dtype, scalar_ops.identity(kind, dtype)) for _ in range(chains)]
    with trips as first:
        for i, total in enumerate(totals):
            term = k.value(substitute(fold.args[0], {fold.var: first + i}))
            k.assign(total, dialect.combine(kind, total, term, dtype))
    while totals[1:]:
        total, other, *totals = totals
        k.assign(total, dialect.combine(kind, total, other, dtype))
        totals.append(total)
    return totals[0]
