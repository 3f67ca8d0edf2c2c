"""Repack bound weights, losslessly and once, into the layout that the target likes.

A weight's formula is cut where the fewest bits cross: at the codes and the scales of a quantized
format, at the elements of a float one. Each cut becomes a stream, which a set-up kernel fills.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.build import op
from fusewright.ir.dtypes import I32, U32
from fusewright.ir.expr import Expr, find, loaded_atoms, walk
from fusewright.ir.graph import Node, Origin
from fusewright.ir.index import Index, Var, as_index, clamp, linearize, var
from fusewright.ir.layout import Axis, Layout, Preferences, contribution, number
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.signature import symbols_in
from fusewright.ir.spec import Buffer, Contraction, Loop, Part, Store, Weight, exprs_in, rewritten
from fusewright.passes.grouping import by_group, chosen
from fusewright.passes.loops import make_loop

SLACK = 1.3
"""A cut nearer the weight may take this many times the bits, because it saves arithmetic."""


@dataclass(frozen=True)
class Stream:
    """`value`, for each batch, column and step of depth in which it changes."""

    value: Expr
    batch: Var
    column: Var
    depth: Var
    preferences: Preferences

    @cached_property
    def steps(self) -> int:
        return period(self.value, self.depth) or self.depth.extent.offset

    @cached_property
    def bits(self) -> int:
        low, high = self.value.bounds
        if high - low >= 256 or abs(low) >= 1 << 30:
            return dtypes.bits(self.value.dtype)
        return next(bits for bits in (1, 2, 4, 8) if high - low < 1 << bits)

    @property
    def per_word(self) -> int:
        return 32 // self.bits if self.bits <= 8 else 1

    @cached_property
    def layout(self) -> Layout:
        length = -(-self.depth.extent.offset // self.steps)
        return self.preferences.layout(self.column.extent.offset, length, self.per_word)

    @cached_property
    def node(self) -> Node:
        shape = (self.batch.extent, *(as_index(digit.extent) for digit in self.layout.words))
        dtype = U32 if self.per_word > 1 else self.value.dtype
        return Node(shape=shape, dtype=dtype, origins=(Origin("repack", None),))

    def read(self, column: Index, depth: Index) -> Expr:
        """`value`, from the repacked copy."""
        at: dict[Axis, Index] = {"column": column, "depth": depth // self.steps}
        words = math.prod(digit.extent for digit in self.layout.words)
        offset = self.batch * words + number(self.layout.words, at)
        word = build.load(Buffer(self.node, self.node.dtype), [offset])
        if self.per_word == 1:
            return word
        shift = build.index(number(self.layout.fields, at) * self.bits, U32)
        field = build.cast(op("and", op("shr", word, shift), (1 << self.bits) - 1), I32)
        return build.cast(op("add", field, self.value.bounds[0]), self.value.dtype)

    def fill(self) -> Loop:
        """The kernel that makes the copy. Padding repeats the last column or step."""
        digits = [var(f"d{i}", digit.extent) for i, digit in enumerate(self.layout.words)]
        word = linearize(digits, self.node.shape[1:])

        def element(field: int) -> Expr:
            def at(axis: Axis) -> Index:
                inside = contribution(self.layout.fields, as_index(field), axis)
                return contribution(self.layout.words, word, axis) + inside

            column = clamp(at("column"), self.column.extent - 1)
            depth = clamp(at("depth") * self.steps, self.depth.extent - 1)
            value = substitute(self.value, {self.column: column, self.depth: depth})
            if self.per_word == 1:
                return value
            code = op("sub", build.cast(value, I32), self.value.bounds[0])
            return op("shl", build.cast(code, U32), field * self.bits)

        axes = [self.batch, *digits]
        place = build.load(Buffer(self.node, self.node.dtype), [linearize(axes, self.node.shape)])
        value = reduce(partial(op, "or"), map(element, range(self.per_word)))
        return make_loop(axes, (Store(place, value),))


class Repacker:
    def __init__(self, is_bound: Callable[[Node], bool], preferences: Preferences):
        self._is_bound, self._preferences = is_bound, preferences
        self.streams: dict[Stream, Stream] = {}

    def repack(self, part: Part) -> Part:
        if not isinstance(part, Contraction):
            return part
        sections = []
        for section in part.sections:
            weights = tuple(
                Weight(self._weight(part, w.value, section.column)) for w in section.weights
            )
            sections.append(replace(section, weights=weights))
        return replace(part, sections=tuple(sections))

    def _weight(self, part: Contraction, value: Expr, column: Var) -> Expr:
        """Where data chooses among weights, each of them is repacked, and the choice stays."""
        if choice := chosen(part):
            group = var("e", choice.limit)
            if part.batch not in (each := by_group(value, choice, group)).free:
                return substitute(self._packed(each, group, column, part.depth), {group: choice})
        return self._packed(value, part.batch, column, part.depth)

    def _packed(self, value: Expr, batch: Var, column: Var, depth: Var) -> Expr:
        if not column.extent.constant or not depth.extent.constant:
            return value

        def cost(cut: dict[Stream | Node, None]) -> float:
            """Bits for each column and step of depth."""
            return sum(
                x.bits / x.steps * x.batch.extent.typical
                if isinstance(x, Stream)
                else 8 * x.nbytes.typical / (column.extent.offset * depth.extent.offset)
                for x in cut
            )

        cuts: dict[Expr, dict[Stream | Node, None]] = {}
        fixed: set[Expr] = set()
        for e in walk(value):
            cut = {x: None for child in e.children for x in cuts[child]}
            if e.op == "load":
                cut[e.attr.key] = None
            if self._is_fixed(e) and all(child in fixed for child in e.children):
                fixed.add(e)
                batches = batch if batch in e.free else var("b", 1)
                stream = Stream(e, batches, column, depth, self._preferences)
                if column in e.free and cut and cost({stream: None}) <= SLACK * cost(cut):
                    cut = {stream: None}
            cuts[e] = cut
        best = (self.streams.setdefault(x, x) for x in cuts[value] if isinstance(x, Stream))
        return Rewriter(exact={x.value: x.read(column + 0, depth + 0) for x in best})(value)

    def _is_fixed(self, e: Expr) -> bool:
        static = not symbols_in(*e.indices, *(x.extent for x in e.free))
        return static and (e.op != "load" or self._is_bound(e.attr.key))

    def share(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """Let a look-up of one column, such as a tied embedding, read the repacked copy too."""
        loads = find("load", *exprs_in(parts))
        gathers = [x for x in loads if self._is_bound(x.attr.key) and loaded_atoms(x.indices)]
        found: dict[Expr, Expr] = {}
        for stream in self.streams if gathers else ():
            raw = {load.attr for load in find("load", stream.value)}
            for load in (x for x in gathers if x.attr in raw and stream.batch.extent.constant == 1):
                columns = (x for x in loaded_atoms(load.indices) if x.limit is stream.column.extent)
                depths = [x for x in load.free if x.extent is stream.depth.extent]
                for column, depth in ((c + 0, d + 0) for c in columns for d in depths):
                    spelled = substitute(stream.value, {stream.column: column, stream.depth: depth})
                    found[spelled] = stream.read(column, depth)
        return rewritten(parts, Rewriter(exact=found)) if found else parts
