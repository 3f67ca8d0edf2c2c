"""What every back end does alike as it turns a kernel's expressions and stores into code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from fusewright.backends.codegen.code import Code
from fusewright.backends.codegen.dialect import Dialect
from fusewright.ir import build, dtypes, index, scalar_ops
from fusewright.ir.dtypes import I32, I64, DType
from fusewright.ir.expr import Expr, find, loaded_atoms, postorder
from fusewright.ir.index import LARGEST_SIZE, ZERO, Atom, Index, IndexLike, Loaded, Var, as_index
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import ONCE, Buffer, KernelSpec, Store, rewritten, with_accumulators
from fusewright.ir.spec_text import array_roles

MAX_PLAIN_SUM = 256
"""A longer sum of floats is taken in runs of this many steps, which keeps its error small."""
_ELEMENT_ROLES = dict.fromkeys(["activations", "staged"], "x")
_ELEMENT_ROLES |= {"codes": "word", "biases": "bias", "queries": "query", "indices": "loaded"}
"""What an element of an array is called, where that is not the array's role less its "s"."""


def position_type(fold: Expr) -> DType:
    """The type that holds an argmax's position."""
    return I32 if fold.var.extent.high <= LARGEST_SIZE else I64


def guards(place: Expr) -> list[Loaded]:
    """The loaded indices that cancel a store to `place` when they are out of range."""
    return [atom for atom in loaded_atoms(place.indices) if atom.checked]


class FoldStep(NamedTuple):
    """One trip of a fold's loop."""

    trip: Index
    """How many trips came before."""
    position: Index
    """The value of the fold's variable, which may differ by lane."""


class Emitter(Code, ABC):
    """One kernel in the making. A back end adds its loads, its stores and its kind of task.

    A task is the unit of parallel work: what a CPU's worker claims at once, a GPU's thread block,
    or a Triton program. The kernel's parts number their tasks end to end.
    """

    def __init__(self, spec: KernelSpec, dialect: Dialect):
        super().__init__(dialect)
        self._roles = array_roles(spec)
        self._arrays = {buffer: self.name(role) for buffer, role in self._roles.items()}
        self.sizes = {symbol: self.name("size") for symbol in spec.symbols}
        self._labels: dict[Atom, str] = dict(self.sizes.items())
        self.task_count = ZERO
        self.reach: dict[Index, None] = {}
        """Sizes that must fit in 32 bits, for indices to have 32 bits."""

    @abstractmethod
    def tasks(self, **extents: Index) -> AbstractContextManager[tuple[Index, ...]]:
        """The body is one task for each point of a grid, whose last axis counts fastest."""

    @abstractmethod
    def loop(
        self, role: str, stop: IndexLike, start: IndexLike = 0, *, sealed: bool = False
    ) -> AbstractContextManager[Index]: ...

    @abstractmethod
    def store(self, place: Expr, value: Expr, only_if: Expr = build.TRUE) -> None: ...

    @abstractmethod
    def store_greatest(self, place: Expr, value: Expr) -> None:
        """An atomic maximum of int32, at a place that is in range."""

    @abstractmethod
    def _emit(self, e: Expr) -> str:
        """Writes one operation, whose operands have been written, and gives its text."""

    @abstractmethod
    def _position(self, atom: Loaded, lane: int) -> str:
        """An index that comes from data. It is checked or clamped, unless it provably fits."""

    def array(self, buffer: Buffer) -> str:
        """The name of an argument, or of a tile that the kernel declared."""
        return self._arrays.get(buffer) or str(buffer.key)

    def local_array(self, role: str, dtype: DType) -> Buffer:
        """A new array, for which the caller writes the declaration. Its key is its name."""
        self._roles[buffer := Buffer(self.name(role), dtype)] = role
        return buffer

    def role_of(self, e: Expr) -> str:
        """What to call the variable that holds `e`."""
        role = self._roles.get(e.attr, "") if e.op is Op.LOAD else ""
        return _ELEMENT_ROLES.get(role) or (role[:-1] if role.endswith("s") else "v")

    def index(self, x: IndexLike, lane: int = 0) -> str:
        """The text of an index. `lane` serves dialects that write out each lane of a vector."""
        self._reaches(x := as_index(x))
        return x.format(partial(self._atom, lane=lane))

    def value(self, root: Expr) -> str:
        """The name of a value, after writing whatever it needs that is not written yet."""

        def pending(e: Expr) -> Sequence[Expr]:
            return () if e.op is Op.FOLD or self.lookup(e) else self._operands(e)

        for e in postorder([root], pending):
            text = e.attr if e.op is Op.HOLE else self.define(e, e.free, partial(self._emit, e))
        return text

    def named(self, text: str, dtype: DType, *lanes: Index) -> Expr:
        """An expression for what the code `text` holds at this point, such as an accumulator."""
        self.bind(here := self.var("h", 2))
        return build.hole(text, dtype, here, *lanes)

    def inlined(self, e: Expr) -> str:
        """Sums and products of `named` values as one expression, with no temporaries.

        OpenCL contracts a product and a sum into an FMA only inside one expression.
        """
        if not _is_inlined(e):
            return self.value(e)
        a, b = map(self.inlined, e.args)
        is_sum = [_is_inlined(x) and x.op is not Op.MUL for x in e.args]
        a = f"({a})" if is_sum[0] and e.op is Op.MUL else a
        b = f"({b})" if is_sum[1] or (_is_inlined(e.args[1]) and e.op is Op.MUL) else b
        return f"{a} {scalar_ops.INFIX[e.op]} {b}"

    def assign(self, name: str, text: str) -> None:
        self.line(self._dialect.statement.format(f"{name} = {text}"))

    def let(self, role: str, value: IndexLike | str, extent: IndexLike) -> Index:
        """Names a scalar index. The index algebra then knows only that it is below `extent`."""
        self.bind(new := self.var("i", extent))
        text = value if isinstance(value, str) else self.index(value)
        is_plain = text.isdecimal() or text.isidentifier() or as_index(new) is ZERO
        if is_plain and not isinstance(value, str):  # Code given as text may change, or count.
            self._labels[new] = text
        else:
            self._labels[new] = name = self.name(role)
            self.line(self._dialect.declare_index.format(name=name, value=text))
        return as_index(new)

    def coordinate(self, role: str, x: Index, extent: Index) -> Index:
        """A task's place along one axis."""
        return self.let(role, x, extent)

    def spread(self, role: str, stop: IndexLike) -> AbstractContextManager[Index]:
        """A loop whose trips are dealt to the task's threads, if the kernel sees those."""
        return self.loop(role, stop)

    def when(self, test: str) -> AbstractContextManager[None]:
        """A block that runs if `test` holds. An empty test always does."""
        return self.block(test and self._dialect.if_.format(test))

    def cases(self, role: str, number: Index, counts: Sequence[Index]) -> Iterator[Index]:
        """A branch for each run of `counts` numbers, which yields the position in that run."""
        first = ZERO
        for i, count in enumerate(counts):
            test = f"{self.index(number)} < {self.index(first + count)}"
            header = (self._dialect.else_if if i else self._dialect.if_).format(test)
            with self._case(header if counts[1:] else ""):
                yield self.coordinate(role, number - first, count)
            first += count

    def finish(
        self, stores: Sequence[Store], at: Mapping[Var, Index], holes: Sequence[Expr] = ()
    ) -> None:
        """Carry out `stores` at one place, where `holes` are the accumulators."""
        self.carry_out(with_accumulators(stores, at, holes))

    def carry_out(self, stores: Sequence[Store]) -> None:
        for store in stores:
            once = store.repeat is ONCE
            with nullcontext(ZERO) if once else self.loop("copy", store.repeat.extent) as i:
                each = store if once else rewritten(store, Rewriter({store.repeat: i}))
                if each.keeps_greatest:
                    self.store_greatest(each.place, each.value)
                else:
                    self.store(each.place, each.value, each.only_if)

    def fold_loop(
        self,
        fold: Expr,
        declare: Callable[[str, DType, float], str],
        steps: AbstractContextManager[FoldStep],
        *,
        width: int = 1,
        in_runs: bool = False,
    ) -> tuple[str, str]:
        """The loop of a reduction: its accumulator, and for an argmax also the position's.

        The back end decides how terms are dealt to lanes and threads. `steps` opens its loop, and
        `declare` makes an accumulator of its shape from a role, a type and a first value. Each lane
        ends with the result of its own terms, which the back end then reduces across lanes. With
        `in_runs`, a sum of floats moves into a second accumulator every `MAX_PLAIN_SUM` trips.
        """
        kind, (body,), dtype, spell = fold.attr, fold.args, fold.args[0].dtype, self._dialect
        identity, position = scalar_ops.identity(kind, dtype), position_type(fold)
        total = declare("best" if kind is Fold.ARGMAX else "total", dtype, identity)
        where = declare("best_at", position, 0) if kind is Fold.ARGMAX else ""
        in_runs = in_runs and kind is Fold.SUM and dtypes.is_float(dtype)
        earlier = declare("earlier_runs", dtype, 0) if in_runs else ""
        with steps as step:
            term = self._term(substitute(body, {fold.var: step.position}), step, identity, width)
            if where:
                here = self._term(build.index(step.position, position), step, None, width)
                wins = self._condition(spell.beats(term, total, dtype, width), width)
                self.assign(total, spell.select(wins, term, total, dtype, width))
                self.assign(where, spell.select(wins, here, where, position, width))
            else:
                self.assign(total, spell.combine(kind, total, term, dtype))
            if earlier:
                with self.when(f"{self.index(step.trip % MAX_PLAIN_SUM)} == 0"):
                    self.assign(earlier, f"{earlier} + {total}")
                    self.assign(total, self._term(build.const(0, dtype), step, None, width))
        if earlier:
            self.assign(total, f"{total} + {earlier}")
        return total, where

    @abstractmethod
    def _term(self, e: Expr, step: FoldStep, padding: float | None, width: int) -> str:
        """A value for each lane of a fold's trip, with any `padding` in the lanes past the end."""

    @abstractmethod
    def _condition(self, test: str, width: int) -> str:
        """A variable that holds a boolean."""

    def _add_tasks(self, extents: Mapping[str, Index]) -> Index:
        """Appends a grid to the kernel's tasks, and gives the number of its first."""
        first, self.task_count = self.task_count, self.task_count + index.product(extents.values())
        return first

    def _grid_point(self, first: Index, extents: Mapping[str, Index]) -> tuple[Index, ...]:
        """The coordinates of the task whose number is in the variable `task`."""
        self.bind(task := self.var("i", self.task_count))
        self._labels[task], counts = "task", [*extents.values()]
        flat = self.let("part_task", task - first, index.product(counts))
        return tuple(map(self.coordinate, extents, index.delinearize(flat, counts), counts))

    def _case(self, header: str) -> AbstractContextManager[None]:
        return self.block(header)

    def _operands(self, e: Expr) -> Sequence[Expr]:
        return e.args

    def _atom(self, atom: Atom, lane: int) -> str:
        spell, text = self._dialect, partial(self.index, lane=lane)
        match atom:
            case index.Symbol() | Var():
                return self._labels[atom]
            case index.Div() | index.Mod():
                template = spell.quotient if isinstance(atom, index.Div) else spell.remainder
                return template.format(x=text(atom.x), by=text(atom.by))
            case index.Clamp() if atom.top is None:
                return spell.clamp_at_zero.format(x=text(atom.x))
            case index.Clamp():
                return spell.clamp.format(x=text(atom.x), top=text(atom.operands[1]))
            case Loaded():
                return self._position(atom, lane)
        raise TypeError(f"no dialect spells the index {atom!r}")

    def _reaches(self, x: Index) -> None:
        largest = max(x.high, -x.low, *map(abs, x.terms.values()))
        if self._dialect.has_32_bit_indices and largest > LARGEST_SIZE:
            # Triton refuses a number that the other operand's type cannot hold.
            numbers = (as_index(abs(n)) for n in x.terms.values() if abs(n) > LARGEST_SIZE)
            self.reach.update(dict.fromkeys([x.upper, (-x).upper, *numbers]))


def _is_inlined(e: Expr) -> bool:
    return e.op in (Op.ADD, Op.SUB, Op.MUL) and bool(find(Op.HOLE, e))
