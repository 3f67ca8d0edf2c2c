"""`KernelSpec`: all that a back end learns about one launch.

Expressions here load from flat buffers. A launch is made of parts that do not depend on each
other. Every loop of a part has a role, and is one variable however many axes it stands for. A
matmul's row, column and depth are a GEMM's M, N and K.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal, TypeAlias, TypeVar

from fusewright.concurrency import cached_property
from fusewright.ir import build, dtypes
from fusewright.ir.dtypes import DType
from fusewright.ir.expr import Expr, find, loaded_atoms, walk
from fusewright.ir.index import Index, Loaded, Symbol, Var, clamp, var
from fusewright.ir.interned import Interned
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.signature import symbols_in


class Regime(StrEnum):
    """The number of rows that a kernel is tuned for. Every kernel is right for any number."""

    ONE = "one"
    """A GEMV, as when one sequence decodes a token."""
    FEW = "few"
    """Up to `Preferences.few_rows`, where reading the weights still takes most of the time."""
    MANY = "many"
    """A tiled GEMM, as in a prefill. Every part has this regime until the variants are made."""


TailAxis: TypeAlias = Literal["row", "column"]

ONCE = var("once", 1)
"""The `repeat` of a store that has no loop of its own."""

INT8_BLOCK = 32
"""The number of int8 activations that share one scale."""

COLUMN_RUN = 32
"""The number of neighbouring columns that an epilogue can fold into one value."""

T = TypeVar("T")


class Buffer(Interned):
    """Flat memory. In a finished spec, `key` is its position among the kernel's arguments.

    Until the passes number the buffers, `key` is the graph's node that the buffer holds.
    """

    def _setup(self, key: Any, dtype: DType) -> None:
        self.key, self.dtype = key, dtype

    def __repr__(self) -> str:
        return f"p{self.key}"


@dataclass(frozen=True)
class Store:
    place: Expr
    """The load that would read the value back."""
    value: Expr
    repeat: Var = ONCE
    """One more loop around this store, for a result that broadcasts an accumulator."""
    only_if: Expr = build.TRUE
    keeps_greatest: bool = False
    """The store is an atomic maximum of int32, because several points may have the same place."""


@dataclass(frozen=True)
class Loop:
    """Stores for each row and column. A fold that ignores the column runs once a row."""

    row: Var
    column: Var
    stores: tuple[Store, ...]

    @property
    def has_row_folds(self) -> bool:
        return any(self.column not in fold.free for fold in find(Op.FOLD, *exprs_in(self)))


@dataclass(frozen=True)
class BitField:
    """`(word >> shift) & (2**bits - 1)`, where the word has 32 bits."""

    word: Expr
    shift: Index
    bits: int


@dataclass(frozen=True)
class Affine:
    """A quantized weight in two equal forms, of which a back end takes the one that suits it.

    The weight is `code * scale + offset`, and also `(code - zero) * scale + bias`. The zero point
    is an integer, so subtracting it is exact. For `(code - 8) * s`, the offset is `-8 * s`, the
    zero is 8 and the bias is 0.
    """

    code: Expr
    scale: Expr
    offset: Expr
    group: int
    """The steps of depth that share all terms but the code, or 0 if those terms never change."""
    field: BitField | None
    """Where the code lies, if it is a plain bit field."""
    zero: Expr
    bias: Expr

    @property
    def has_offset(self) -> bool:
        return any(x.value != 0 for x in (self.offset, self.zero, self.bias))


@dataclass(frozen=True)
class Int8Form:
    """A weight as `(code - zero) * scale + bias`, for activations that are quantized to int8."""

    code: Expr
    bits: int
    """Codes are unsigned, and have at most 8 bits."""
    zero: Expr
    scale: Expr
    bias: Expr
    group: int
    """The steps of depth that share a zero, a scale and a bias. It divides `INT8_BLOCK`."""
    field: BitField | None
    """Where the code lies or, if there is a table, where its position in the table lies."""
    table: tuple[int, ...]


@dataclass(frozen=True)
class ExactCodes:
    """A value as `steps * scale`, where the program itself has made the steps fit 8 bits."""

    steps: Expr
    middle: Expr
    """An int32 for each group. `steps - middle` and `-middle` fit `dtype`."""
    scale: Expr
    group: int
    """The steps of depth that share a scale and a middle: a multiple of `INT8_BLOCK`, or 0."""
    dtype: DType
    """int8, or float16 for the codes of a float8."""

    @property
    def held(self) -> Expr:
        """The steps as `dtype`, if the middle is 0."""
        return build.cast(self.steps, self.dtype)


@dataclass(frozen=True)
class Fp8Rows:
    """An activation as the bytes of e4m3 floats, times a scale for each row."""

    codes: Expr
    scale: Expr


@dataclass(frozen=True)
class Weight:
    value: Expr
    """The weight's formula, which is always right. The other fields are faster ways to get it."""
    affine: Affine | None = None
    shift_digits: tuple[tuple[int, int], ...] = ()
    """Each digit `depth // stride % extent` that picks a field of a word, as (stride, extent)."""
    int8: Int8Form | None = None
    fp8_unit: Expr | None = None
    """A float32 for each column. The kernel may round `value / fp8_unit` to e4m3."""

    def shift_period(self, chunk: int) -> int:
        """The steps of depth after which shifts repeat. Unroll that many, and each is constant."""
        spans = (stride * extent for stride, extent in self.shift_digits)
        return max((span for span in spans if chunk % span == 0), default=1)


@dataclass(frozen=True)
class Section:
    """Columns whose accumulators stay together, as a gate's and an up projection's must.

    The stores read the accumulator of `weights[i]` as the hole `acc{i}`.
    """

    column: Var
    weights: tuple[Weight, ...]
    stores: tuple[Store, ...]
    runs: Loop | None = None
    """Stores for each row and each run of `COLUMN_RUN` columns, whose sums their folds read."""


@dataclass(frozen=True)
class RaggedRows:
    """In a grouped GEMM, only the first `count` rows of a batch exist: `total` in all batches."""

    count: Expr
    total: Index


@dataclass(frozen=True)
class Contraction:
    """Matmuls that share an input: the sums over `depth` of one activation times each weight."""

    batch: Var
    row: Var
    depth: Var
    activation: Expr
    """Its folds, the prologue, depend on the batch and the row alone."""
    operands: DType
    """A type that holds both factors, and may be narrower than the accumulator's."""
    sections: tuple[Section, ...]
    regime: Regime = Regime.MANY
    weight_index: Expr | None = None
    """The loaded index by which each batch picks its weights, as a token picks an expert."""
    ragged_rows: RaggedRows | None = None
    tail_axis: TailAxis | None = None
    """With tail loops, one task computes every result in its rows, or in its columns."""
    tail_loops: tuple[Loop, ...] = ()
    """Loops that each task runs last, over the rows or columns that it has just stored."""
    why_not_int8: str | None = None
    """Why its activations are not int8, if that was asked for."""
    exact_codes: ExactCodes | None = None
    """The activation's codes, if the target multiplies those by the codes of every weight."""
    fp8_rows: Fp8Rows | None = None
    """The loads that the activation is made of, if it has been rounded to fp8."""
    why_not_fp8: str | None = None

    @property
    def is_int8(self) -> bool:
        return self.sections[0].weights[0].int8 is not None

    @property
    def least_columns(self) -> int:
        """The width of a tile must be a multiple of this."""
        return COLUMN_RUN if any(x.runs for x in self.sections) else 1

    @property
    def quantizes(self) -> bool:
        """Whether its kernel rounds float activations to int8."""
        return self.is_int8 and self.exact_codes is None

    @property
    def picked_weight(self) -> Loaded | None:
        """`weight_index` as one atom, for which a weight's number can be substituted."""
        index = self.weight_index
        atom = index.indices[0].atom if index and index.op is Op.INDEX else None
        return atom if isinstance(atom, Loaded) else None

    def with_weights(self, change: Callable[[Weight, Var], Weight]) -> Contraction:
        """The same contraction with each weight passed through `change(weight, its column)`."""
        sections = (
            replace(x, weights=tuple(change(weight, x.column) for weight in x.weights))
            for x in self.sections
        )
        return replace(self, sections=tuple(sections))

    def rows_of(self, batch: Index) -> Index:
        if self.ragged_rows is None:
            return self.row.extent
        return substitute(self.ragged_rows.count, {self.batch: batch}).indices[0]

    @property
    def accumulator(self) -> DType:
        return self.activation.dtype

    @property
    def typical_columns(self) -> int:
        """The columns of all its weights together, at typical sizes."""
        return sum(x.column.extent.typical * len(x.weights) for x in self.sections)


@dataclass(frozen=True)
class RowRuns:
    """A ragged batch: rows come in runs, as of one sequence, that have the same keys and values."""

    starts: Expr
    """Whether a row's keys and values may differ from those of the token before."""
    step: int
    """The rows of one token. Runs start only at multiples of this."""
    origin: Expr
    """The first key of the row's sequence, from which tiles are counted. No earlier one is seen."""


@dataclass(frozen=True)
class Attention:
    """Flash attention: `softmax(score) @ values` over `key`. Stores read it as the hole `acc0`.

    They read a row's greatest score as `acc1`, and the sum of `exp(score - acc1)` as `acc2`.
    """

    batch: Var
    row: Var
    key: Var
    depth: Var
    column: Var
    query: Expr
    keys: Expr
    values: Expr
    operands: DType
    score: Expr
    """A function of the hole `dot`, which is the sum over `depth` of `query * keys`."""
    unmasked_score: Expr | None
    """The score of a key that is visible. None if that too may be minus infinity."""
    start: Expr
    stop: Expr
    """A row sees no key outside `start <= key < stop`, so tiles there can be skipped."""
    may_mask_inside_range: bool
    """Keys below the greatest `stop` of some rows may still be hidden from all of those rows."""
    tile_may_be_visible: Expr
    """False only if a key is hidden from a whole tile of rows. Its folds run over those rows."""
    tile_fully_visible: Expr
    """True only if every row of the tile sees the key, as far as `start` and `stop` allow."""
    stores: tuple[Store, ...]
    regime: Regime = Regime.MANY
    rounded: DType | None = None
    """The 16-bit float to which the program itself rounds the softmax's weights."""
    normalizes: bool = True
    """If not, there is no softmax: a score is a weight as it is, and a hidden key's is zero."""
    runs: RowRuns | None = None
    """With these, keys and values may depend on the row."""

    @property
    def accumulator(self) -> DType:
        return self.values.dtype

    @property
    def hidden(self) -> float:
        """The score of a key that a row cannot see."""
        return -math.inf if self.normalizes else 0

    @property
    def has_statistics(self) -> bool:
        """Whether the stores read a row's greatest score or its total."""
        return any(x.attr != "acc0" for x in find(Op.HOLE, *exprs_in(self.stores)))

    def results(self, sums: Expr, greatest: Expr, total: Expr) -> list[Expr]:
        """The stores' holes, from an online softmax's state. An empty row's total is 0."""
        if not self.normalizes:
            return [sums]
        is_empty = build.op(Op.EQ, total, 0)
        one, lowest = (build.const(x, total.dtype) for x in (1, -math.inf))
        result = build.op(Op.DIV, sums, build.select(is_empty, one, total))
        # A kernel's maximum may pass over a NaN, but the total does not.
        is_nan = build.op(
            Op.AND, build.op(Op.NE, total, total), build.op(Op.NE, greatest, math.inf)
        )
        return [
            result,
            build.select(is_empty, lowest, build.select(is_nan, total, greatest)),
            total,
        ]

    def row_ranges(
        self, batch: Index, first: Index, height: int, *tests: Expr, end: Index | None = None
    ) -> dict[Expr, Expr]:
        """Each fold in `tile_may_be_visible` and `tests`, narrowed to one tile of rows."""
        step = var("tile_row", height)
        row = clamp(first + step, (end or self.row.extent) - 1)
        folds = find(Op.FOLD, self.tile_may_be_visible, *tests)
        terms = {x: substitute(x.args[0], {self.batch: batch, x.var: row}) for x in folds}
        return {x: build.fold(x.attr, step, term) for x, term in terms.items()}

    def any_key_visible(
        self, ranges: Mapping[Expr, Expr], batch: Index, first: Index, count: int
    ) -> Expr:
        """1 if the rows of `ranges` may see one of the `count` keys from `first`, and else 0."""
        step = var("tile_key", count)
        at = {self.batch: batch, self.key: clamp(first + step, self.key.extent - 1)}
        visible = Rewriter(at, exact=ranges)(self.tile_may_be_visible)
        return build.fold(Fold.MAX, step, build.cast(visible, dtypes.I32))


@dataclass(frozen=True)
class Sort:
    """A stable counting sort of items by the weight that each picks, for a grouped GEMM."""

    item: Var
    group: Var
    weight_index: Expr
    """The group of each item."""
    position: Var
    order_store: Store
    """It runs once for each item, with the item's `position` in the sorted order."""
    first: Var
    end: Var
    """A group's items have the positions `first <= position < end`."""
    tile: Var
    tile_count: Index
    tile_stores: tuple[Store, ...]
    """They run for each group, and each `tile` below that group's `tile_count`."""


@dataclass(frozen=True)
class Assignment:
    """A phase of a scan that gives one of the task's tensors a value at each point of `axes`."""

    axes: tuple[Var, ...]
    local: Expr
    """The hole that reads the element. Its indices are `axes`, and then the column or 0."""
    value: Expr
    """It reads no other element of the same tensor, so it can be assigned in place."""

    @property
    def has_column(self) -> bool:
        return self.local.indices[-1].constant is None


@dataclass(frozen=True)
class Output:
    """A phase of a scan that stores a result at each point of `axes`."""

    axes: tuple[Var, ...]
    store: Store


Phase: TypeAlias = Assignment | Output


@dataclass(frozen=True)
class Scan:
    """A recurrence, which is independent for each `batch` and each `column`.

    Phases run in order, and each may read all that earlier ones have assigned. A fold that reads
    the task's tensors is always the whole value of an assignment.
    """

    batch: Var
    column: Var
    """The axis that suits lanes. A tensor that ignores it is shared by the columns of a task."""
    time: Var
    start: Expr
    stop: Expr
    """A batch takes the steps `start <= time < stop`, from the last if `reverse` holds."""
    reverse: bool
    sequences: Index
    """So many batches divide the steps between them."""
    before: tuple[Phase, ...]
    step: tuple[Phase, ...]
    after: tuple[Phase, ...]
    workspace: tuple[Store, ...] = ()
    """If the task's tensors pass `Limits.scan_bytes`, the place of each one's hole in a temporary.
    Then there is one column."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (*self.before, *self.step, *self.after)

    @property
    def tensors(self) -> list[Assignment]:
        """An assignment to each of the task's tensors."""
        return [*{x.local.attr: x for x in self.phases if isinstance(x, Assignment)}.values()]


@dataclass(frozen=True)
class RadixSort:
    """A stable sort of each row's items by a key, whose folds depend on the row alone."""

    row: Var
    item: Var
    key: Expr
    position: Var
    store: Store
    """It runs for the item that has each `position` in the order, and a row's places are
    contiguous. It stores the item's number if the key is an int32, and the key if a float32."""
    descending: bool = False
    """For a float32 key."""


@dataclass(frozen=True)
class SegmentedFold:
    """For each column, a fold over each segment of neighbouring rows, strictly in their order.

    The accumulator is the hole `acc0`. It starts as what lies at the store's place, which is the
    same for all rows of a segment.
    """

    row: Var
    column: Var
    continues: Expr
    """Whether the next row is in this row's segment."""
    step: Expr
    """The accumulator after this row."""
    store: Store


Part: TypeAlias = Loop | Contraction | Attention | Sort | Scan | RadixSort | SegmentedFold


def accumulator_hole(number: int, dtype: DType, *loops: Var) -> Expr:
    return build.hole(f"acc{number}", dtype, *loops)


def leaves(item: Any, kind: type[T]) -> Iterator[T]:
    """The fields of a given type, at any depth of a part."""
    pending = [item]
    while pending:
        if isinstance(item := pending.pop(), kind):
            yield item
        elif isinstance(item, tuple):
            pending += reversed(item)
        elif hasattr(item, "__dataclass_fields__"):  # `is_dataclass` is too slow here.
            pending += reversed(vars(item).values())


def exprs_in(item: Any) -> list[Expr]:
    return list(leaves(item, Expr))


def places_in(item: Any) -> list[Expr]:
    return [store.place for store in leaves(item, Store)]


def loads_in(item: Any) -> list[Expr]:
    """The loads that read memory, as opposed to those that name a store's place."""
    places, exprs = places_in(item), exprs_in(item)
    for place in places:
        exprs.remove(place)
    return find(Op.LOAD, *exprs, *(child for place in places for child in place.children))


def rewritten(item: T, rewriter: Rewriter) -> T:
    """A part, or any piece of one, with every expression, index and variable rewritten."""
    result: Any = item
    if (kind := type(item)) is Expr:
        result = rewriter(result)
    elif kind is Index:
        result = rewriter.index(result)
    elif kind is Var:
        result = rewriter.var(result)
    elif isinstance(item, tuple):
        result = tuple([rewritten(each, rewriter) for each in item])
    elif hasattr(kind, "__dataclass_fields__"):
        result = kind(*[rewritten(each, rewriter) for each in vars(item).values()])
    return result  # type: ignore[no-any-return]


def without_regimes(parts: Sequence[Part]) -> tuple[Part, ...]:
    """The same for all variants of a matmul that differ in nothing else."""
    return tuple(replace(x, regime=Regime.MANY) if isinstance(x, Contraction) else x for x in parts)


def with_accumulators(
    stores: Sequence[Store], at: Mapping[Var, Index], sums: Sequence[Expr]
) -> tuple[Store, ...]:
    """`stores` at one point of their loops, with `sums[i]` in place of each hole `acc{i}`."""
    holes = find(Op.HOLE, *exprs_in(tuple(stores)))
    exact = {hole: sums[int(hole.attr.removeprefix("acc"))] for hole in holes}
    return rewritten(tuple(stores), Rewriter(at, exact=exact))


def with_run_sums(
    runs: Loop, row: Index, run: Index, sum_at: Callable[[int, Index], Expr]
) -> tuple[Store, ...]:
    """The stores of one run, with `sum_at(i, column)` in place of each hole `acc{i}`."""
    moved = Rewriter(at := {runs.row: row, runs.column: run})
    exact = {
        hole: sum_at(int(hole.attr.removeprefix("acc")), moved.index(hole.indices[-1]))
        for hole in find(Op.HOLE, *exprs_in(runs))
    }
    return rewritten(runs.stores, Rewriter(at, exact=exact))


@dataclass(frozen=True)
class KernelSpec:
    parts: tuple[Part, ...]
    buffers: tuple[Buffer, ...]
    bound: frozenset[Buffer] = frozenset()
    """The buffers that hold the executable's own weights, which are aligned and never change."""
    invariant: bool = False
    """Whether a row's results must have the same bits in every regime and at every size.

    The order of a sum may then follow only its length, the weight's shape and format, and a key's
    absolute position. It may not follow the number of rows or batches, nor a row's place in them.
    """

    @cached_property
    def _indices(self) -> list[Index]:
        return [x for e in walk(*exprs_in(self.parts)) for x in e.indices]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the kernel takes, in order."""
        bound = (atom for x in self._indices for atom in x.atoms if isinstance(atom, Var))
        extents = (loop.extent for loop in (*leaves(self.parts, Var), *bound))
        return tuple(symbols_in(*extents, *self._indices))

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(place.attr for place in places_in(self.parts))

    @cached_property
    def checks_indices(self) -> bool:
        return any(atom.checked for atom in loaded_atoms(self._indices))
