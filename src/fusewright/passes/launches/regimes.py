"""Make one variant of a kernel for each row regime that its sizes allow.

A plan serves every size, so `x[n, 4096] @ w` becomes three launches, of which a call runs one: a
GEMV for `n = 1`, a kernel for few rows, and a tiled GEMM. A variant can be several launches. With
many rows, a prologue such as a norm is launched first, so that no tile repeats it, and a mixture
of experts is sorted first (`expert_sort`).

If the variants must give a row the same bits, they must compute the same values. So a prologue
that stays in its matmul is rounded as if it had been stored, and a tail loop that is launched
apart keeps its rows and columns, which decide how a back end deals out the terms of its folds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, assert_never

from fusewright.ir import build, dtypes
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.graph import Node
from fusewright.ir.index import Index, Var, linearize
from fusewright.ir.layout import Preferences
from fusewright.ir.ops import Op
from fusewright.ir.plan import When
from fusewright.ir.spec import (
    Attention,
    Buffer,
    Contraction,
    Fp8Rows,
    Loop,
    RadixSort,
    Regime,
    Scan,
    SegmentedFold,
    Sort,
    Store,
)
from fusewright.passes.fusion.fuse import Fused, together
from fusewright.passes.fusion.loops import make_loop
from fusewright.passes.fusion.reasons import Reason, Why
from fusewright.passes.graph.structure import is_anchor, sources, upstream
from fusewright.passes.launches import expert_sort, ragged
from fusewright.passes.weights import fp8
from fusewright.passes.weights.exact_codes import in_regime, reading_codes

T = TypeVar("T")


def split_by_regime(kernels: Iterable[Fused], preferences: Preferences) -> list[Fused]:
    regimes = _Regimes(preferences)
    return [variant for kernel in kernels for variant in regimes.variants(kernel)]


class _Regimes:
    def __init__(self, preferences: Preferences):
        self._few, self._height = preferences.few_rows, preferences.sorted_rows
        self._prologue_columns = preferences.prologue_columns
        self._invariant, self._joins_folds = preferences.invariant, preferences.limits.joins_folds
        self._sorted: dict[tuple[Expr | None, Var], expert_sort.Tables] = {}
        """The tables of each sort so far. Matmuls that pick by the same index share them."""
        self._finds_runs, self._tall_tokens = preferences.finds_runs, preferences.tall_tile_tokens

    def variants(self, kernel: Fused) -> Iterator[Fused]:
        first, *loops = kernel.parts
        match first:
            case Loop() | Sort() | Scan() | RadixSort() | SegmentedFold():
                yield kernel
            case Attention():
                for parts, when in self._attentions(first):
                    yield from (replace(kernel, parts=(x,), when=when) for x in parts[:-1])
                    yield replace(kernel, parts=(parts[-1], *loops), when=when)
            case Contraction():
                rows, tops = first.row.extent, {Regime.ONE: 1, Regime.FEW: self._few}
                if sorts := expert_sort.is_sortable(first):
                    rows, tops = first.batch.extent, {Regime.ONE: expert_sort.max_unsorted(first)}
                for regime, when in _possible(rows, tops):
                    part = in_regime(first, regime)
                    if regime is not Regime.MANY:
                        part = fp8.without_fp8(part, f"there are at most {self._few} rows")
                    elif loops or part.tail_axis:
                        part = fp8.without_fp8(part, "other work shares its launch")
                    variant = replace(kernel, parts=(part, *loops))
                    if sorts and regime is Regime.MANY:
                        launches = self._grouped(variant)
                    elif not self._keeps_prologue(part):
                        launches = _prologue_apart(variant)
                    else:
                        launches = [replace(kernel, parts=(self._as_if_stored(part), *loops))]
                    yield from (replace(launch, when=when) for launch in launches)
            case _:
                assert_never(first)

    def _attentions(self, part: Attention) -> Iterator[tuple[Sequence[Attention], When | None]]:
        """The launches of each variant. Ragged rows may have few or many in any call."""
        part = ragged.in_runs(part) if self._finds_runs else part
        regimes = _possible(part.row.extent, {Regime.FEW: self._few})
        for regime, when in [(regimes[-1][0], None)] if part.runs else regimes:
            part = replace(part, regime=regime)
            tokens = None if self._finds_runs else ragged.find_tokens(part)
            if not tokens or any(store.keeps_greatest for store in part.stores):
                yield [part], when
                continue
            tops = {0: self._few, ragged.TILE_ROWS: self._tall_tokens - 1}
            for rows, when in _ranges(tokens.token.extent, tops, 2 * ragged.TILE_ROWS):
                yield ragged.in_tiles(part, tokens, rows) if rows else [part], when

    def _keeps_prologue(self, part: Contraction) -> bool:
        narrow = part.typical_columns <= self._prologue_columns
        pays = part.regime is Regime.ONE or (part.regime is Regime.FEW and narrow)
        return pays and self._joins_folds

    def _as_if_stored(self, part: Contraction) -> Contraction:
        if not (self._invariant and dtypes.is_half(part.operands) and _has_prologue(part)):
            return part
        rounded = build.rounded(part.activation, part.operands)
        return replace(part, activation=build.cast(rounded, part.accumulator))

    def _grouped(self, kernel: Fused) -> list[Fused]:
        """A sort and a grouped GEMM. No task has every item there, so tail loops run apart."""
        part, *loops = kernel.parts
        assert isinstance(part, Contraction)
        tails = kernel.unfused[1:]
        if self._invariant:
            tails = tuple(
                replace(x, parts=(y,)) for x, y in zip(tails, part.tail_loops, strict=True)
            )
        later = {x for each in tails for x in (*each.computed, *each.stored)}
        later -= {x for each in kernel.unfused[:1] for x in each.computed}
        stored = kernel.stored.items()
        kernel = Fused(
            (replace(part, tail_axis=None, tail_loops=()), *loops),
            {node: why for node, why in stored if not any(node in x.stored for x in tails)},
            tuple(node for node in kernel.computed if node not in later),
        )
        *before, kernel = _prologue_apart(kernel)
        part = kernel.parts[0]
        assert isinstance(part, Contraction)
        if (key := (part.weight_index, part.batch)) not in self._sorted:
            anchor = next(filter(is_anchor, kernel.computed))
            sort, self._sorted[key] = expert_sort.sort(part, self._height, anchor.origins[-1:])
            order = self._sorted[key].order
            sorting = Fused((sort,), {order: Reason.SORTED_ROWS}, (order,))
            before = [together(sorting, *before)] if self._joins_folds else [sorting, *before]
        tiled = expert_sort.tiled(part, self._sorted[key], self._height)
        return [*before, replace(kernel, parts=(tiled, *loops)), *tails]


def _possible(rows: Index, tops: dict[Regime, int]) -> list[tuple[Regime, When | None]]:
    """The regimes that `rows` can fall in. `tops` holds the most rows of each but `MANY`."""
    return _ranges(rows, tops, Regime.MANY)


def _ranges(rows: Index, tops: Mapping[T, float], last: T) -> list[tuple[T, When | None]]:
    lows = [0, *(int(top) + 1 for top in tops.values() if top < math.inf)]
    highs = {**tops, last: math.inf}
    ranges = {name: When(rows, low, highs[name]) for low, name in zip(lows, highs, strict=False)}
    possible = [name for name, x in ranges.items() if x.low <= rows.high and rows.low <= x.high]
    return [(name, ranges[name] if len(possible) > 1 else None) for name in possible]


def _has_prologue(part: Contraction) -> bool:
    """Whether the activation takes a reduction or a gather along the depth, for each tile."""
    if part.is_int8:
        return False  # Rows are quantized once, and kept for all their tiles.
    if fp8.takes_fp8(part):
        return True
    if part.exact_codes:  # Tensor cores load their codes from memory.
        return part.exact_codes.held.op is not Op.LOAD
    gathers = loaded_atoms(x for load in find(Op.LOAD, part.activation) for x in load.indices)
    return bool(find(Op.FOLD, part.activation)) or any(part.depth in x.free for x in gathers)


def _prologue_apart(kernel: Fused) -> list[Fused]:
    """Store the activation first, if it has a prologue."""
    part, *loops = kernel.parts
    assert isinstance(part, Contraction)
    if not _has_prologue(part):
        return [kernel]
    axes = part.batch, part.row, part.depth
    anchor = next(filter(is_anchor, kernel.computed))
    activation = anchor.body.args[0]
    inside = set(kernel.computed)
    computed = tuple(x for x in upstream(sources(activation), inside.__contains__) if x in inside)
    stores: list[Store] = []

    def stored(value: Expr, axes: Sequence[Var] = axes, only_if: Expr = build.TRUE) -> Expr:
        shape = tuple(axis.extent for axis in axes)
        node = Node(shape=shape, dtype=value.dtype, origins=(anchor, *computed)[-1].origins)
        place = build.load(Buffer(node, node.dtype), [linearize(axes, shape)])
        stores.append(Store(place, value, only_if=only_if))
        return place

    if fp8.takes_fp8(part):
        rows, is_first = fp8.quantized_rows(part), build.op(Op.LT, build.index(part.depth), 1)
        rows = Fp8Rows(stored(rows.codes), stored(rows.scale, axes[:2], is_first))
        part = fp8.reading_rows(part, rows)
    elif part.exact_codes:
        part = reading_codes(part, stored(part.exact_codes.held))
    else:
        place = stored(build.cast(part.activation, part.operands))
        part = replace(part, activation=build.cast(place, part.accumulator))
    reasons: dict[Node, Why] = {x.place.attr.key: Reason.REPEATED_PROLOGUE for x in stores}
    rest = tuple(node for node in kernel.computed if node not in computed)
    prologue = Fused((make_loop(axes, tuple(stores)),), reasons, computed)
    return [prologue, Fused((part, *loops), kernel.stored, rest)]
