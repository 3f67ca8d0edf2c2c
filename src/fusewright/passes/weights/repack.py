"""Repack bound weights, losslessly and once, into the layout that the target likes.

A weight's formula is a DAG from the bound arrays to one value. It is cut where the fewest bits
cross. Each value on the cut becomes a `PackedArray`, which a set-up kernel fills, and the matmul
keeps only the arithmetic above the cut. A cut's cost is its bits for each weight. Take 4-bit codes
with a float16 scale for each 32 steps of depth:

    value                          cost   its cheapest cut
    words[k // 8, n]               4      itself
    ... >> 4 * (k % 8)             32     the words, 4
    ... & 15                       4      itself: no dearer, and it saves more work
    f32(...) - 8                   32     the code, 4
    scales[k // 32, n]             0.5    itself
    (f32(...) - 8) * f32(scale)    32     the code and the scale, 4.5

So a quantized format is cut at its codes and scales, and a float one at its elements, with no
knowledge of either. The walk goes from the arrays up, and keeps each value's cheapest cut.

A cut may be a little dearer than the arrays below it, since it saves work. But no weight may grow
by more than `growth.MAX_GROWTH` in all. One that does is cut again with a tighter allowance and
without the copies of groups that recur, and in the end is read as it lies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fusewright.ir.codebooks import additive_weights, codebook_of, has_codebooks, needs_unpacking
from fusewright.ir.dtypes import Array
from fusewright.ir.expr import Expr, find, loaded_atoms, walk
from fusewright.ir.graph import Node
from fusewright.ir.index import ZERO, Index, Var, var
from fusewright.ir.layout import Preferences
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.signature import symbols_in
from fusewright.ir.spec import Contraction, Part, Weight, leaves, rewritten
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.weights import fp8
from fusewright.passes.weights.exact_codes import lies_ready, with_exact_codes
from fusewright.passes.weights.growth import overgrown
from fusewright.passes.weights.packing import PackedArray, in_whole_words, joined, without_repeats

ALLOWANCES = (1.2, 0.2), (1.1, 0.1), (1.0, 0.0)
"""For each attempt, the factor by which one cut may exceed what lies below it, and the bits for
each weight that it may take besides."""

Cut = dict[PackedArray | Node, None]
"""An ordered set of the values to repack, and of the arrays that are still read as they lie."""


class Copy(NamedTuple):
    """At each point of `axes`, `read` from the executable's weights must give `value`."""

    axes: tuple[Var, ...]
    read: Expr
    value: Expr


def copies(holders: Mapping[PackedArray, PackedArray]) -> Iterator[Copy]:
    """What `fw.verify` checks of the repacked weights."""
    for array, holder in holders.items():
        group = var("g", -(-array.depth.extent.offset // array.group))
        depth = group * array.group
        read = holder.member(array, holder.read(array.column + 0, depth))
        value = substitute(array.value, {array.depth: depth})
        yield Copy((array.batch, group, array.column), read, value)


def _is_all_packed(cut: Cut) -> bool:
    return all(isinstance(x, PackedArray) for x in cut)


class Repacker:
    """One serves a whole program, so that a weight which several kernels read is repacked once."""

    def __init__(self, bound: Mapping[Node, Array], preferences: Preferences, is_fp8: bool = False):
        self._bound, self._preferences, self._is_fp8 = bound, preferences, is_fp8
        self._unique: dict[PackedArray, PackedArray] = {}
        """One object for all equal holders, since each object has its own planes."""
        self.holders: dict[PackedArray, PackedArray] = {}
        """Each repacked value, and the array that holds it: itself, unless terms are joined."""
        self._weights: set[frozenset[Node]] = set()
        """The bound arrays of each weight."""
        self._failures = Counter[Node]()
        """How often each bound array's weight has come out too large."""

    def repack(self, kernels: Sequence[Fused]) -> list[Fused]:
        while True:
            repacked = [replace(x, parts=tuple(map(self._repacked, x.parts))) for x in kernels]
            if not self.holders:
                return repacked
            read = {node for x in repacked for node in self.share_with_lookups(x).reads}
            if not (large := overgrown(self._weights, self.holders.values(), read)):
                return repacked
            self._failures.update(large)
            self._unique, self.holders = {}, {}

    def _repacked(self, part: Part) -> Part:
        if not isinstance(part, Contraction):
            return part
        preferences = self._preferences
        keeps_keys = preferences.reads_codebooks
        if preferences.keys_layout and additive_weights(part):
            preferences, keeps_keys = (
                preferences._replace(terms_layout=preferences.keys_layout),
                False,
            )
        looks_up = keeps_keys and has_codebooks(part)
        if exact := not looks_up and with_exact_codes(part, self._bound, preferences):
            preferences = preferences.for_int8()
        elif self._is_fp8:
            values = (x.value for x in leaves(part.sections, Weight))
            why = None if all(map(self._is_fixed, walk(*values))) else "a weight is not bound"
            if not (why := fp8.why_unfit(part, preferences) or why):
                return part.with_weights(partial(self._for_fp8, part))
            part = replace(part, why_not_fp8=why)

        def repacked(weight: Weight, column: Var) -> Weight:
            codebook = codebook_of(weight.value, column, part.depth) if keeps_keys else None
            # Keys are unpacked with a lane for each column, but no other work of theirs is.
            unpacks = looks_up and codebook and needs_unpacking(codebook)
            if codebook and (looks_up or codebook.look_ups) and not unpacks:
                return weight
            if exact and preferences.multiplies_codes and lies_ready(weight.value, part.depth):
                return weight
            # Where an index picks among experts, all are repacked, and the index picks a copy.
            if picked := part.picked_weight:
                expert = var("e", picked.limit)
                if part.batch not in (each := substitute(weight.value, {picked: expert})).free:
                    value = self._packed(each, expert, column, part.depth, preferences)
                    return Weight(substitute(value, {expert: picked}))
            return Weight(self._packed(weight.value, part.batch, column, part.depth, preferences))

        return part.with_weights(repacked)

    def _for_fp8(self, part: Contraction, weight: Weight, column: Var) -> Weight:
        assert self._preferences.fp8_layout
        preferences = self._preferences._replace(layout=self._preferences.fp8_layout)
        value = self._packed(weight.value, part.batch, column, part.depth, preferences)
        if column in (unit := fp8.column_unit(weight.value, part.depth)).free:
            batch = part.batch if part.batch in unit.free else var("b", 1)
            array = PackedArray(unit, batch, column, part.depth, preferences)
            self.holders.setdefault(array, self._unique.setdefault(array, array))
            unit = self._read(array, column + 0, ZERO)
        return Weight(value, fp8_unit=unit)

    def _packed(
        self, value: Expr, batch: Var, column: Var, depth: Var, preferences: Preferences
    ) -> Expr:
        """`value`, with each value on its cheapest cut read from a repacked copy."""
        arrays = frozenset(x.attr.key for x in find(Op.LOAD, value) if x.attr.key in self._bound)
        attempt = max((self._failures[x] for x in arrays), default=0)
        self._weights.add(arrays)
        if not column.extent.constant or not depth.extent.constant or attempt >= len(ALLOWANCES):
            return value
        factor, extra_bits = ALLOWANCES[attempt]

        def cost(cut: Cut) -> float:
            """The bits that the cut holds for each column and step of depth."""
            return sum(
                x.bits_per_weight
                if isinstance(x, PackedArray)
                else 8 * x.nbytes.typical / (column.extent.offset * depth.extent.offset)
                for x in cut
            )

        def allowance(cut: Cut) -> float:
            return factor * cost(cut) + extra_bits

        cuts: dict[Expr, Cut] = {}
        first: dict[Expr, Cut] = {}
        """The cut nearest the arrays. It is cheaper where fields of one code are joined again."""
        fixed: set[Expr] = set()  # The values that are known once the weights are bound.
        for e in walk(value):
            cut = {x: None for child in e.children for x in cuts[child]}
            first[e] = {x: None for child in e.children for x in first[child]}
            if e.op is Op.LOAD and not self._is_table(e, column):
                cut[e.attr.key] = first[e][e.attr.key] = None
            if _is_all_packed(first[e]) and cost(cut) > allowance(first[e]):
                cut = first[e]
            if self._is_fixed(e) and all(child in fixed for child in e.children):
                fixed.add(e)
                batches = batch if batch in e.free else var("b", 1)
                array = PackedArray(e, batches, column, depth, preferences)
                array = without_repeats(array) if attempt else array
                most = cost(cut) if _is_all_packed(cut) else allowance(cut)
                if column in e.free and cut and cost({array: None}) <= most:
                    cut = {array: None}
                    joins = len(first[e]) > 1 or e.op is Op.BITCAST
                    if not _is_all_packed(first[e]) or (joins and cost(cut) == cost(first[e])):
                        first[e] = cut
            cuts[e] = cut
        # Each cut may be cheap alone and all of them dear, as the bytes of a block's own table are.
        if cost(cuts[value]) > 2 * cost({x.attr.key: None for x in find(Op.LOAD, value)}):
            return value
        best = [x for x in cuts[value] if isinstance(x, PackedArray)]
        best = in_whole_words(best) if preferences.fills_words else best
        holders = joined(best) if preferences.joins_terms else {x: x for x in best}
        for array, holder in holders.items():
            self.holders.setdefault(array, self._unique.setdefault(holder, holder))
        return Rewriter(exact={x.value: self._read(x, column + 0, depth + 0) for x in best})(value)

    def _read(self, array: PackedArray, column: Index, depth: Index) -> Expr:
        holder = self.holders[array]
        return holder.member(array, holder.read(column, depth))

    def _is_table(self, load: Expr, column: Var) -> bool:
        """Whether it reads a bound array that all columns share, by keys of their own."""
        keys = loaded_atoms(load.indices)
        start = Rewriter(dict.fromkeys(keys, 0)).index(load.indices[0])
        return load.attr.key in self._bound and column in load.free and column not in start.free

    def _is_fixed(self, e: Expr) -> bool:
        static = not symbols_in(*e.indices, *(x.extent for x in e.free))
        return static and (e.op is not Op.LOAD or e.attr.key in self._bound)

    def share_with_lookups(self, kernel: Fused) -> Fused:
        """Let a look-up of one column, such as a tied embedding, read the repacked copy too."""
        gathers = [x for x in kernel.loads if x.attr.key in self._bound and loaded_atoms(x.indices)]
        found: dict[Expr, Expr] = {}
        for array in self.holders if gathers else ():
            raw = {load.attr for load in find(Op.LOAD, array.value)}
            for load in (x for x in gathers if x.attr in raw and array.batch.extent.constant == 1):
                columns = (x for x in loaded_atoms(load.indices) if x.limit is array.column.extent)
                depths = [x for x in load.free if x.extent is array.depth.extent]
                for column, depth in ((c + 0, d + 0) for c in columns for d in depths):
                    spelled = substitute(array.value, {array.column: column, array.depth: depth})
                    found[spelled] = self._read(array, column, depth)
        shared = Rewriter(exact=found)
        return replace(kernel, parts=rewritten(kernel.parts, shared)) if found else kernel
