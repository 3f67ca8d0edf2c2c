"""The graph of tensors. A tensor is a function from indices to scalars.

A node is an `Input`, a `Constant`, a `Compute`, an `Update` or `Scanned`. Nodes are immutable, and
refer to their inputs through the loads in their expressions. `(x.T * 2).sum(1)` is three nodes:

    t[i0, i1] = x[i1, i0]             a map that only moves elements, called a view
    d[i0, i1] = mul(t[i0, i1], 2)     a map
    s[i0]     = sum(d[i0, r] for r)   a fold

To fuse a map into its reader is to replace the load with `Compute.at` of the load's indices.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple, TypeGuard

import numpy as np

from fusewright.concurrency import cached_property
from fusewright.errors import Location
from fusewright.ir import build, dtypes, expr
from fusewright.ir.dtypes import Array, DType
from fusewright.ir.emptiness import guard_empty_axis, may_read_empty
from fusewright.ir.expr import Expr, format_exprs, format_index
from fusewright.ir.index import Index, IndexLike, Var, product
from fusewright.ir.ops import Op
from fusewright.ir.recurrence import Recurrence
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.signature import Check, ExternalTypes, Parameter, Shape, Signature, format_type


class Origin(NamedTuple):
    """An operation that the user wrote."""

    op: str
    at: Location | None
    gathers: bool = False
    """Whether it takes positions from data, and so may be to blame for one that is out of range."""
    calls: tuple[Location, ...] = ()
    """The calls that led to it, innermost first. A plan lists each as an origin named `CALL`."""


CALL = "call"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """A tensor. `node[indices]` is the expression that loads one of its elements."""

    shape: Shape
    dtype: DType
    origins: tuple[Origin, ...] = ()
    """The user's operations that the node computes. Its own comes last."""
    checks: tuple[Check, ...] = ()
    """The relations between sizes that each call must verify for it."""

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def loads(self) -> list[Expr]:
        return expr.find(Op.LOAD, *self.exprs)

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(load.attr for load in self.loads))

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize

    @property
    def origin(self) -> Origin:
        return self.origins[-1] if self.origins else Origin(type(self).__name__.lower(), None)

    def __getitem__(self, indices: Iterable[IndexLike]) -> Expr:
        return build.load(self, indices)

    def __repr__(self) -> str:
        return f"{self.origin.op}:{format_type(self.shape, self.dtype)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Input(Node):
    position: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Node):
    array: Array
    opaque: bool = False
    """Whether passes must leave its values unread."""

    @property
    def is_splat(self) -> bool:
        """Whether the array is one element, broadcast."""
        return self.array.size > 1 and not any(self.array.strides)

    @property
    def held(self) -> Array:
        """The array without a splat's repetition, which is all that a kernel is given."""
        return self.array[(slice(1),) * self.array.ndim] if self.is_splat else self.array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scratch(Node):
    """Memory that holds nothing yet, as the base of an update that a pass makes."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Compute(Node):
    """The element at `axes` is `body`: a map, or a reduction if `body` binds a variable."""

    body: Expr
    pinned: bool = False
    """Whether the program asked for it to be written to memory, with `fw.materialize`."""

    @cached_property
    def axes(self) -> tuple[Var, ...]:
        return axes_of(self.shape)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.body.bounds

    @property
    def reduces(self) -> bool:
        return self.body.op in expr.BINDERS

    def at(self, indices: Sequence[Index], body: Expr | None = None) -> Expr:
        """The formula of the element at `indices`. `body` is another expression over `axes`."""
        if (key := (body, *indices)) not in self._elements:
            at = dict(zip(self.axes, indices, strict=True))
            body = body or self.body
            for axis, position in at.items():
                # An anchor needs no guard: it is stored, never inlined.
                if may_read_empty(position, axis) and self.body.op not in (Op.DOT, Op.ATTEND):
                    body = guard_empty_axis(body, axis)
            self._elements[key] = substitute(body, at)
        return self._elements[key]

    @cached_property
    def _elements(self) -> dict[tuple[Expr | Index | None, ...], Expr]:
        return {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Update(Node):
    """`base`, with `body` written at `target` for each point of `axes`.

    `body` reads the old values. Where points have one target, the last in row-major order wins.
    """

    base: Node
    axes: tuple[Var, ...]
    target: tuple[Index, ...]
    body: Expr
    unique: bool = False
    """Whether the points that write have distinct targets, as promised by the user or proved."""
    only_if: Expr = build.TRUE
    """Points where this is false write nothing."""
    combine: Expr | None = None
    """How each point joins `body` with what earlier points left there. See `ir/combining.py`."""
    keeps_greatest: bool = False
    """Whether each write is an atomic maximum with what is there. Only passes set it."""

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.body, self.only_if, *(atom.value for atom in expr.loaded_atoms(self.target)))

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that the written values and their positions read."""
        return tuple(dict.fromkeys(load.attr for load in self.loads))

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((self.base, *self.operands)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scanned(Node):
    """A result of a scan. All results of one scan have equal recurrences, and share a kernel.

    If `name` is a carry's, the node has its last value in each sequence. Otherwise it has that
    value of each step. Either way those lie along the first axis.
    """

    recurrence: Recurrence
    name: str

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.recurrence.exprs

    @property
    def is_final(self) -> bool:
        return any(carry.name == self.name for carry in self.recurrence.carries)


def axes_of(shape: Sequence[Index]) -> tuple[Var, ...]:
    """The loop variables of a shape. All nodes name them alike, so equal formulas are identical."""
    return _axes_of(*shape)


@lru_cache(1 << 10)
def _axes_of(*shape: Index) -> tuple[Var, ...]:
    return tuple(Var(f"i{axis}", size) for axis, size in enumerate(shape))


def ordered(results: Iterable[Node], known: Container[Node] | None = None) -> list[Node]:
    """The nodes that `results` need, inputs first. It stops short of those that are `known`."""
    if known is None:
        return list(expr.postorder(results, lambda node: node.inputs))
    roots = (x for x in results if x not in known)
    return list(expr.postorder(roots, lambda node: [x for x in node.inputs if x not in known]))


def is_map(node: Node) -> TypeGuard[Compute]:
    """Whether a node can be inlined freely: it has no reduction, and need not be stored."""
    return isinstance(node, Compute) and not node.reduces and not node.pinned


def look_through_maps(e: Expr, stop_at_narrowing: bool = False) -> Expr:
    """The operation that makes `e`, past loads from maps and the casts that kernels may skip.

    Pattern matchers call this at each step, so that it does not matter where one node ends and the
    next begins. If `p = exp(s).astype(f16)`, then for the load `p[i, j]` it gives `exp(s[i, j])`.
    """
    while True:
        if e.op is Op.LOAD and is_map(e.attr):
            e = e.attr.at(e.indices)
        elif build.is_skippable_cast(e) and not (stop_at_narrowing and expr.is_narrowing(e)):
            e = e.args[0]
        else:
            return e


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A function from tensors to tensors, ready for `fw.evaluate` and `fw.compile`.

    `fw.trace` and the importers make one. Print it to see its graph.
    """

    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[Node, ...]
    returns_tuple: bool
    checks: tuple[Check, ...] = ()
    """Relations between sizes that each call must verify, besides those that the nodes carry."""
    external_types: tuple[ExternalTypes, ...] = ()
    """The external types of each result, or nothing if no result has any."""

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.results)

    @cached_property
    def signature(self) -> Signature:
        checks = dict.fromkeys((*self.checks, *(x for node in self.nodes for x in node.checks)))
        external_types = self.external_types or ((),) * len(self.results)
        return Signature(self.name, self.parameters, tuple(checks), external_types)

    def __repr__(self) -> str:
        names: dict[Node, str] = {}
        lines = [f"program {self.name}({', '.join(map(str, self.parameters))}):"]
        for node in self.nodes:
            if isinstance(node, Input):
                names[node] = self.parameters[node.position].name
                continue
            names[node] = name = f"%{len(lines)}"
            *shared, text = format_exprs(list(node.exprs[:1]), names.__getitem__) or ["constant"]
            if isinstance(node, Update):
                where = (
                    format_index(x, lambda e: format_exprs([e], names.__getitem__)[-1])
                    for x in node.target
                )
                text = f"{node.combine}, new = {text}" if node.combine else text
                text = f"{names[node.base]} with [{', '.join(where)}] = {text}"
            if isinstance(node, Scanned):
                shared, text = [], _format_scanned(node, names)
            kind = f"{dtypes.SHORT_NAMES[node.dtype]}{list(node.shape)}"
            lines.append(f"  {name}: {kind} = {'; '.join([*shared, text])}  # {node.origin.op}")
        lines.append(f"  return {', '.join(names[node] for node in self.results)}")
        return "\n".join(lines)


def _format_scanned(node: Scanned, names: dict[Node, str]) -> str:
    loop, what = node.recurrence, f"{'last' if node.is_final else 'each'} ${node.name}"
    first = next(x for x in names if isinstance(x, Scanned) and x.recurrence == loop)
    if first is not node:
        return f"{what} of the scan in {names[first]}"

    def text(*exprs: Expr) -> str:
        return "; ".join(format_exprs(list(exprs), names.__getitem__))

    lines = [
        f"{what} of a scan over t in [{text(loop.start, loop.stop)}){' reversed' * loop.reverse}:"
    ]
    for carry, name in zip(loop.carries, loop.following, strict=True):
        lines.append(f"{carry.element} = {text(carry.body)}, and then ${name}")
    return "\n    ".join([*lines, *(f"{x.element} = {text(x.body)}" for x in loop.values)])


def fingerprint(program: Program) -> object:
    """A key that is equal for programs that compute the same in the same way, from any lines."""
    return repr(program), *(x.array.tobytes() for x in program.nodes if isinstance(x, Constant))


def are_alike(a: Program, b: Program) -> bool:
    """Whether two traces made the same graph, from the same lines and constants."""
    outer = a.parameters == b.parameters and a.returns_tuple == b.returns_tuple
    if not outer or [*map(type, a.nodes)] != [*map(type, b.nodes)]:
        return False
    twin = dict(zip(a.nodes, b.nodes, strict=True))
    positions = (
        x.position == y.position
        for x, y in twin.items()
        if isinstance(x, Input) and isinstance(y, Input)
    )
    return all(positions) and tuple(twin[x] for x in a.results) == b.results and are_twins(twin, {})


def are_twins(twins: Mapping[Node, Node], outer: Mapping[Node, Node]) -> bool:
    """Whether each node is its twin, if it reads the twins of its inputs, and `outer` for others.

    Twins must be of one class. Arguments may differ in their positions.
    """
    twin = {**outer, **twins}
    move = Rewriter(loads=lambda e: twin.get(e.attr, e.attr)[e.indices])

    def is_same(ours: object, theirs: object) -> bool:
        match ours:
            case Node():
                return twin.get(ours, ours) is theirs
            case Expr():
                return move(ours) is theirs
            case Index():
                return move.index(ours) is theirs
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
        if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            return ours.tobytes() == theirs.tobytes()
        return ours == theirs

    for x, y in twins.items():
        if (x.shape, x.dtype, x.origins, x.checks) != (y.shape, y.dtype, y.origins, y.checks):
            return False
        names = (f.name for f in fields(x)[len(fields(Node)) :] if f.name != "position")
        if not all(is_same(getattr(x, name), getattr(y, name)) for name in names):
            return False
    return True
