"""`PackedArray`: one value of a weight's formula, laid out in memory as the target likes it.

A float is kept as it is, and only its order changes. An integer of up to 8 bits is kept as its
distance from its least value. If it changes at every step of depth, it is a code, and several
share a 32-bit word. `Layout.fields` says which. Here is one word of 4-bit codes, with the step of
depth that each field holds, as a CPU's float kernels like it and as its int8 kernels do:

    bits     31-28  27-24  23-20  19-16  15-12   11-8    7-4    3-0
    float  |   7  |   6  |   5  |   4  |   3  |   2  |   1  |   0  |
    int8   |   7  |   3  |   6  |   2  |   5  |   1  |   4  |   0  |

In the second, `word & 0x0F0F0F0F` gives steps 0 to 3 as four bytes.

A width that does not divide a word is cut into planes that do: 5 bits are a plane of 4 and a plane
of 1. Each plane is an array of its own. A word of the 1-bit plane serves four words of the 4-bit
plane, and its fields are interleaved so that one shift and one mask move all the bits that a word
needs into place. `read` merges the planes into a word of whole codes, and then takes one field.

A group's narrow terms, such as a float16 scale and a 4-bit zero point, can share one element too
(`joined`), so that a kernel gets them with one load.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

from fusewright.concurrency import cached_property
from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.build import cast, op
from fusewright.ir.dtypes import I32, U8, U16, U32
from fusewright.ir.expr import Expr, unwrapped_bounds, walk
from fusewright.ir.graph import Node, Origin
from fusewright.ir.index import Div, Index, Var, as_index, clamp, linearize, total, var
from fusewright.ir.layout import Axis, Digit, Layout, Preferences, offset_on_axis, position
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Buffer, Loop, Store
from fusewright.passes.fusion.loops import make_loop

_PLANES = {0: (1,), 1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (8,), 8: (8,)}
"""For each width of a code, the widths of its planes, lowest bits first."""


class Plane(NamedTuple):
    node: Node
    layout: Layout
    bits: int
    lowest: int
    """The bit of the code at which this plane starts."""
    between: tuple[Digit, ...]
    """The last of the layout's fields, which pick among the merged words that one word serves."""


@dataclass(frozen=True)
class PackedArray:
    """A copy of `value` for each batch, column and step of depth at which it changes."""

    value: Expr
    batch: Var
    column: Var
    depth: Var
    preferences: Preferences
    members: tuple[PackedArray, ...] = ()
    """If it joins narrow terms: the arrays whose bits it holds side by side, lowest first."""
    single_plane: bool = False
    """Whole codes lie side by side with bits to spare, as ten of 3 bits do in a word."""
    cycle: tuple[int, int] = (1, 1)
    """(used, span), if each `span` groups only repeat their first `used`, which alone are kept."""

    @cached_property
    def group(self) -> int:
        """The steps of depth that share one element: 1 for codes, and more for scales."""
        return period(self.value, self.depth) or self.depth.extent.offset

    @cached_property
    def _widths(self) -> tuple[int, ...]:
        """The planes' widths, if it is a small integer. A group's term just takes a byte."""
        low, high = self.value.bounds
        if self.members or high - low >= 256 or abs(low) >= 1 << 30:
            return ()
        bits = int(high - low).bit_length()
        return (8,) if self.group > 1 else (bits,) if self.single_plane else _PLANES[bits]

    @property
    def is_small_integer(self) -> bool:
        return bool(self._widths)

    @property
    def bits(self) -> int:
        return sum(self._widths) or dtypes.bits(self.value.dtype)

    @property
    def bits_per_weight(self) -> float:
        """The bits that it holds for each column and step of depth, over all batches."""
        used, span = self.cycle
        return self.bits / self.group * used / span * self.batch.extent.typical

    @property
    def _field_bits(self) -> int:
        """The bits that one code takes, once its planes are merged into a word."""
        return self.bits if self.single_plane else 1 << (self.bits - 1).bit_length()

    @property
    def _is_code(self) -> bool:
        return bool(self._widths) and self.group == 1

    @cached_property
    def planes(self) -> list[Plane]:
        length = -(-self.depth.extent.offset // self.group) * self.cycle[0] // self.cycle[1]
        lay_out = self.preferences.layout if self.group == 1 else self.preferences.terms_layout
        per_word = 32 // self._field_bits if self._is_code else 1
        layout = lay_out(self.column.extent.offset, length, per_word)
        dtype = U32 if self._is_code else U8 if self._widths else self.value.dtype
        planes: list[Plane] = []
        for bits in self._widths or [self.bits]:
            own = _interleaved(layout, self._field_bits // bits)
            shape = (self.batch.extent, *(as_index(digit.extent) for digit in own.words))
            node = Node(shape=shape, dtype=dtype, origins=(Origin("repack", None),))
            lowest = sum(x.bits for x in planes)
            planes.append(Plane(node, own, bits, lowest, own.fields[len(layout.fields) :]))
        return planes

    def read(self, column: Index, depth: Index) -> Expr:
        """An expression that gives `value` from the repacked copy."""
        group, (used, span) = depth // self.group, self.cycle
        at: dict[Axis, Index] = {"column": column, "depth": group // span * used + group % used}

        def word(plane: Plane) -> Expr:
            words = math.prod(digit.extent for digit in plane.layout.words)
            offset = self.batch * words + position(plane.layout.words, at)
            return build.load(Buffer(plane.node, plane.node.dtype), [offset])

        def moved_bits(plane: Plane) -> Expr:
            """The plane's bits of every code in the merged word, all moved there at once."""
            shift = build.index(position(plane.between, at) * plane.bits, U32)
            moved = op(Op.SHR, word(plane), shift)
            # The last plane keeps the spare bits too, so that merging two is one bitwise select.
            bits = self._field_bits - plane.lowest if plane is self.planes[-1] else plane.bits
            mask = 0xFFFFFFFF // ((1 << self._field_bits) - 1) * ((1 << bits) - 1)
            return op(Op.AND, op(Op.SHL, moved, plane.lowest), mask << plane.lowest)

        first, *others = self.planes
        code = reduce(partial(op, Op.OR), map(moved_bits, self.planes)) if others else word(first)
        if self._is_code:
            place = position([x for x in first.layout.fields if x not in first.between], at)
            shift = build.index(place * self._field_bits, U32)
            code = op(Op.AND, op(Op.SHR, code, shift), (1 << self.bits) - 1)
        if not self._widths:
            return code
        return cast(op(Op.ADD, cast(code, I32), self.value.bounds[0]), self.value.dtype)

    def member(self, array: PackedArray, element: Expr) -> Expr:
        """The value of `array`, which is a member or this array, from what `read` gave."""
        if not self.members:
            return element
        shift = sum(x.bits for x in self.members[: self.members.index(array)])
        own, (low, high) = op(Op.SHR, cast(element, U32), shift), array.value.bounds
        if array.bits == 16:
            return build.make(Op.BITCAST, array.value.dtype, cast(op(Op.AND, own, 0xFFFF), U16))
        code = cast(op(Op.AND, own, (1 << int(high - low).bit_length()) - 1), I32)
        return cast(op(Op.ADD, code, low), array.value.dtype)

    def fill(self, plane: Plane, blocks: Index | None = None) -> Loop:
        """The kernel that makes a plane. Padding repeats the last column or step.

        `blocks` takes the place of the layout's first extent, which counts blocks of columns.
        """
        node, layout, (used, span) = plane.node, plane.layout, self.cycle
        first, *others = (as_index(digit.extent) for digit in layout.words)
        shape = blocks or first, *others
        digits = [var(f"d{i}", extent) for i, extent in enumerate(shape)]
        columns = blocks * layout.words[0].stride if blocks else self.column.extent
        own = self._bits_in(plane) if self._widths else self.value

        def element(field: int) -> Expr:
            def at(axis: Axis) -> Index:
                pairs = zip(digits, layout.words, strict=True)
                word = total(x * digit.stride for x, digit in pairs if digit.axis == axis)
                return word + offset_on_axis(layout.fields, as_index(field), axis)

            column = clamp(at("column"), columns - 1)
            group = at("depth") // used * span + at("depth") % used
            depth = clamp(group * self.group, self.depth.extent - 1)
            value = substitute(own, {self.column: column, self.depth: depth})
            return op(Op.SHL, value, field * plane.bits) if self._widths else value

        axes, count = [self.batch, *digits], math.prod(digit.extent for digit in layout.fields)
        offset = linearize(axes, (self.batch.extent, *shape))
        value = reduce(partial(op, Op.OR), map(element, range(count)))
        return make_loop(axes, (Store(build.load(Buffer(node, node.dtype), [offset]), value),))

    def _bits_in(self, plane: Plane) -> Expr:
        """The plane's bits of the value. Where that joins fields, it reads only those it needs."""
        low, high = self.value.bounds
        joins = [e for e in _offsets_of(self.value) if e.op is Op.OR and e.bounds[0] == 0]
        if joins and joins[0].bounds[1] == high - low:
            fields = (cast(x, I32) for x in joins[0].args if _has_bits_in(plane, x))
            code = reduce(partial(op, Op.OR), fields, build.const(0, I32))
        else:
            code = op(Op.SUB, cast(self.value, I32), low)
        moved = op(Op.SHR, cast(code, plane.node.dtype), plane.lowest)
        return op(Op.AND, moved, (1 << plane.bits) - 1)


def _offsets_of(e: Expr) -> Iterator[Expr]:
    """`e`, and the integers inside it from which it differs by a constant."""
    while dtypes.is_integer(e.dtype) and e.bounds == unwrapped_bounds(e):
        yield e
        if e.op is not Op.CAST and (e.op not in (Op.ADD, Op.SUB) or e.args[1].value is None):
            return
        e = e.args[0]


def _has_bits_in(plane: Plane, field: Expr) -> bool:
    zeros = field.args[1].value or 0 if field.op is Op.SHL else 0
    return field.bounds[1] >= 1 << plane.lowest and zeros < plane.lowest + plane.bits


def without_repeats(array: PackedArray) -> PackedArray:
    """Keep only one copy of the groups that recur within a block.

    `words[k // 256, k // 4 % 8]` has groups of 4 steps, and of each 64 groups only 8 differ.
    """
    depth, group = array.depth, array.group
    atoms = (atom for e in walk(array.value) for x in e.indices for atom in x.atoms)
    blocks = (x.by.constant or 0 for x in atoms if isinstance(x, Div) and x.x.atom is depth)
    block = max(blocks, default=0)
    if not 1 < group < block or block % group or depth.extent.offset % block:
        return array
    span = block // group
    for used in (x for x in range(2, span) if span % x == 0):
        first = depth // block * block + depth // group % used * group
        if substitute(array.value, {depth: first}) is array.value:
            return replace(array, cycle=(used, span))
    return array


def in_whole_words(arrays: Sequence[PackedArray]) -> list[PackedArray]:
    """Keep 3-bit codes ten to a word if groups fill such words exactly, to save merging planes."""
    group = math.gcd(*(x.group for x in arrays if x.group > 1))
    fit = (x.group == 1 and x.bits == 3 and group > 0 and group % 10 == 0 for x in arrays)
    return [replace(x, single_plane=fits) for x, fits in zip(arrays, fit, strict=True)]


def joined(arrays: Sequence[PackedArray]) -> dict[PackedArray, PackedArray]:
    """The array that holds each one. Narrow terms of one group share one, if they fit a word."""
    holders, alike = {x: x for x in arrays}, defaultdict(list)
    for array in arrays:
        if array.group > 1 and (array.bits == 16 or array.is_small_integer):
            alike[array.group, array.batch, array.cycle].append(array)
    for members in alike.values():
        if len(members) > 1 and (bits := sum(x.bits for x in members)) <= 32:
            starts = accumulate((x.bits for x in members), initial=0)
            moved = map(partial(op, Op.SHL), map(_bits_of, members), starts)
            value = cast(reduce(partial(op, Op.OR), moved), U32 if bits > 16 else U16)
            holder = replace(members[0], value=value, members=tuple(members))
            holders |= dict.fromkeys(members, holder)
    return holders


def _bits_of(array: PackedArray) -> Expr:
    if array.is_small_integer:
        return cast(op(Op.SUB, cast(array.value, I32), array.value.bounds[0]), U32)
    return cast(build.make(Op.BITCAST, U16, array.value), U32)


def _interleaved(layout: Layout, count: int) -> Layout:
    """The layout of a narrower plane, one word of which serves `count` words of `layout`.

    Digits of the depth move from the words into the lowest fields, the nearest in depth first.
    """
    words, fields = list(layout.words), list(layout.fields)
    outer, *inner = (i for i, digit in enumerate(words) if digit.axis == "depth")
    for i in (*inner, outer):
        _, stride, extent = words[i]
        if (taken := count if i == outer else min(count, extent)) > 1:
            words[i] = Digit("depth", stride * taken, -(-extent // taken))
            fields.append(Digit("depth", stride, taken))
            count //= taken
    return Layout(tuple(words), tuple(fields))
