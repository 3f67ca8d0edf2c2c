"""Scalar expressions: one interned node type, for graphs and for kernels.

`ops.Op` says what each operation computes. The constructors in `build` simplify as they go.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fusewright.ir import dtypes
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index, Loaded, Var
from fusewright.ir.interned import Interned
from fusewright.ir.ops import Attend, Fold, Op

BINDERS = frozenset({Op.FOLD, Op.DOT, Op.ATTEND})
"""The operations that run over a loop variable of their own, which is `Expr.var`."""

_CONST, _NO_VARIABLES, _UNBOUNDED = Op.CONST, frozenset[Var](), (-math.inf, math.inf)

T = TypeVar("T")


class Expr(Interned):
    """One scalar operation on other expressions (`args`) and on indices (`indices`).

    What `indices` and `attr` hold depends on `op`; see `Op`. Expressions are interned, so they form
    a DAG in which equal subexpressions are one object.
    """

    is_simplest = False
    """Whether `build.make` has found that no rule applies to it."""

    def _setup(
        self, op: Op, dtype: DType, args: tuple[Expr, ...], indices: tuple[Index, ...], attr: Any
    ) -> None:
        self.op, self.dtype, self.args, self.indices, self.attr = op, dtype, args, indices, attr
        self.value: Any = np.frombuffer(attr, dtype)[0].item() if op is _CONST else None
        """A constant as a Python number; None for anything else."""
        children, free, size, nesting = args, _NO_VARIABLES, 1, 0
        for index in indices:  # Plain loops, as a compile spends much of its time here.
            free = free | index.free if free else index.free
            if index.loaded:
                children += tuple(atom.value for atom in index.loaded)
        for arg in args:
            if arg.free and arg.free is not free:
                free = free | arg.free if free else arg.free
        for child in children:
            size += child.tree_size
            if child.nesting >= nesting:
                nesting = child.nesting + (not args)
        self.children: tuple[Expr, ...] = children
        """`args`, and the values of the loaded indices in `indices`."""
        self.free: frozenset[Var] = free - {self.var} if op in BINDERS else free
        """The loop variables that the value depends on."""
        self.tree_size: int = size if size < 1 << 62 else 1 << 62
        """How many operations the expression would have if none were shared."""
        self.nesting: int = nesting
        """How deep gathers nest: 0 for `a[i]`, 1 for `a[b[i]]`, 2 for `a[b[c[i]]]`."""
        self.bounds: tuple[float, float] = _bounds(self) if dtype.kind in "iub" else _UNBOUNDED
        """The least and the greatest value; known for integers and booleans only."""

    @property
    def var(self) -> Var:
        """The variable that a fold, dot or attend runs over."""
        atom = self.indices[0].atom
        assert isinstance(atom, Var)
        return atom

    def __repr__(self) -> str:
        return format_exprs([self])[-1]


def loaded_atoms(indices: Iterable[Index]) -> list[Loaded]:
    """The positions in `indices` that come from data."""
    return [atom for index in indices for atom in index.loaded]


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each item of a DAG once, after its children, without recursion."""
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        parent, rest = stack[-1]
        for item in rest:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(children(item))))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent


def walk(*roots: Expr) -> list[Expr]:
    """Every subexpression, those inside loaded indices too, children first.

    This is `postorder`, written out because every pass spends its time here.
    """
    done: dict[Expr, None] = {}
    stack = list(roots[::-1])
    while stack:
        e = stack[-1]
        for child in e.children:
            if child not in done:
                if child.children:
                    stack.append(child)
                    break
                done[child] = None
        else:
            done[stack.pop()] = None
    return list(done)


def find(op: Op, *roots: Expr) -> list[Expr]:
    """The subexpressions that apply `op`, children first."""
    return [expr for expr in walk(*roots) if expr.op is op]


def _bounds(e: Expr) -> tuple[float, float]:
    whole, found = dtypes.limits(e.dtype), unwrapped_bounds(e)
    return found if whole[0] <= found[0] and found[1] <= whole[1] else whole


def unwrapped_bounds(e: Expr) -> tuple[float, float]:
    """The bounds, by interval arithmetic, that an integer would have if it could not overflow."""
    if rule := _BINARY_BOUNDS.get(e.op):
        x, y = e.args[-2:]
        found = None if dtypes.is_float(y.dtype) else rule(*x.bounds, *y.bounds)
        return found or _UNBOUNDED
    match e.op:
        case Op.LOAD:
            return getattr(e.attr, "bounds", _UNBOUNDED)
        case Op.CAST if e.dtype != dtypes.BOOL:
            return e.args[0].bounds
        case Op.CONST:
            return int(e.value), int(e.value)
        case Op.INDEX:
            return max(e.indices[0].low, -(-e.indices[0]).upper.high), e.indices[0].high
        case Op.FOLD if e.attr is Fold.ARGMAX:
            return 0, e.var.high
    return _UNBOUNDED


def _span(*values: int) -> tuple[int, int]:
    return min(values), max(values)


def _or_bounds(a: int, b: int, c: int, d: int) -> tuple[int, int] | None:
    return (0, (1 << max(b, d).bit_length()) - 1) if a >= 0 and c >= 0 else None


def _and_bounds(a: int, b: int, c: int, d: int) -> tuple[int, int] | None:
    if a >= 0:
        return 0, min(b, d) if c >= 0 else b
    return (0, d) if c >= 0 else None


_BINARY_BOUNDS: dict[Op, Callable[[Any, Any, Any, Any], tuple[int, int] | None]] = {
    Op.SELECT: lambda a, b, c, d: (min(a, c), max(b, d)),
    Op.ADD: lambda a, b, c, d: (a + c, b + d),
    Op.SUB: lambda a, b, c, d: (a - d, b - c),
    Op.MUL: lambda a, b, c, d: _span(a * c, a * d, b * c, b * d),
    Op.MIN: lambda a, b, c, d: (min(a, c), min(b, d)),
    Op.MAX: lambda a, b, c, d: (max(a, c), max(b, d)),
    Op.AND: _and_bounds,
    Op.OR: _or_bounds,
    Op.XOR: _or_bounds,
    Op.SHR: lambda a, b, c, d: (min(a >> c, a >> d), max(b >> c, b >> d)) if c >= 0 else None,
    Op.SHL: lambda a, b, c, d: (a << c, b << d) if a >= 0 and c >= 0 and d < 64 else None,
    Op.QUOT: lambda a, b, c, d: (a // d, b // c) if a >= 0 and c > 0 else None,
    Op.REM: lambda a, b, c, d: ((0 if a >= 0 else 1 - d), d - 1) if c > 0 else None,
}
"""A result's bounds, if any are known, where the last two operands lie in [a, b] and in [c, d]."""


def is_narrowing(e: Expr) -> bool:
    """Whether `e` is a cast to a 16-bit float."""
    return e.op is Op.CAST and dtypes.is_half(e.dtype)


def may_wrap(e: Expr) -> bool:
    """Whether a small integer, computed in 32 bits, can come out with bits that its type lacks."""
    grows = e.op in (Op.NEG, Op.ABS, Op.NOT, Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.QUOT, Op.CAST)
    small = dtypes.is_integer(e.dtype) and e.dtype.itemsize < 4
    return grows and small and e.bounds != unwrapped_bounds(e)


def format_index(index: Index, name: Callable[[Expr], str]) -> str:
    """An index as text, with each loaded value called by `name`."""
    text = str(index)
    for atom in loaded_atoms([index]):
        text = text.replace(atom.key, f"<{name(atom.value)}>")
    return text


def format_exprs(roots: list[Expr], source: Callable[[Any], str] = str) -> list[str]:
    """Expressions as text: lines that define shared or long values, then one line for each root.

    `source` names what a load reads from.
    """
    uses = Counter(child for e in walk(*roots) for child in e.children)
    lines: list[str] = []
    names: dict[Expr, str] = {}
    for e in walk(*roots):
        args = ", ".join(names[arg] for arg in e.args)
        where = ", ".join(format_index(index, names.__getitem__) for index in e.indices)
        match e.op:
            case Op.CONST:
                text = f"{e.value:g}" if dtypes.is_float(e.dtype) else str(e.value)
            case Op.INDEX:
                text = where
            case Op.HOLE:
                is_array = e.indices and not e.attr.startswith(("acc", "dot"))  # A scan's tensor.
                text = f"${e.attr}[{where}]" if is_array else f"${e.attr}"
            case Op.LOAD:
                text = f"{source(e.attr)}[{where}]"
            case Op.CAST:
                text = f"{dtypes.SHORT_NAMES[e.dtype]}({args})"
            case Op.ROUND | Op.BITCAST:
                text = f"{e.op}.{dtypes.SHORT_NAMES[e.dtype]}({args})"
            case Op.ATTEND if e.attr.kind is not Attend.SOFTMAX:
                text = f"{e.op}.{e.attr.kind}({args} for {e.var} < {e.var.extent})"
            case Op.FOLD | Op.DOT | Op.ATTEND:
                text = f"{e.attr if e.op is Op.FOLD else e.op}({args} for {e.var} < {e.var.extent})"
            case _:
                text = f"{e.op}({args})"
        if e in uses and e.args and (uses[e] > 1 or len(text) > 60):
            lines.append(f"t{len(lines)} = {text}")
            text = f"t{len(lines) - 1}"
        names[e] = text
    return lines + [names[root] for root in roots]
