"""torch's symbolic integers, as indices.

torch describes a dynamic size by a SymPy expression, such as `2*s0 + s1//4`. Each of its symbols
becomes one of ours, with the bounds that torch knows, and the arithmetic is repeated on indices. An
index has no `max`, so `max(a, b)` becomes `b + clamp(a - b)`. Any other function of sizes is
`Unsupported`, and torch runs the node that uses it.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource
from torch.utils._sympy import functions

from fusewright.frontends.aten.table import Unsupported
from fusewright.ir import index
from fusewright.ir.index import LARGEST_SIZE, Index, Symbol, as_index
from fusewright.ir.signature import Shape


class Sizes:
    """Converts sizes, and keeps torch's expression for each of our symbols.

    What it assumes of a size becomes one of torch's guards, so it must be asked while torch
    compiles.
    """

    def __init__(self) -> None:
        self.symbols: dict[Symbol, sympy.Expr] = {}
        self._known: dict[sympy.Expr, Index] = {}

    def name(self, size: torch.SymInt, symbol: Symbol) -> None:
        """Makes `symbol` stand for one of torch's, with bounds that the caller knows."""
        self._known[size.node.expr], self.symbols[symbol] = as_index(symbol), size.node.expr

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.index, tensor.shape))

    def index(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, int):
            return as_index(size)
        return self._convert(size.node.expr, size.node.shape_env)

    def _convert(self, e: sympy.Expr, shape_env: Any) -> Index:
        if e not in self._known:
            convert = self._symbol if e.is_Symbol else self._compound
            self._known[e] = convert(e, shape_env)
        return self._known[e]

    def _symbol(self, e: sympy.Symbol, shape_env: Any) -> Index:
        """An integer argument may be negative, and then its magnitude is the symbol."""
        sign = next((x for x in (1, -1) if e.is_integer and _holds(e * x >= 0, shape_env)), 0)
        if not sign or not _is_small(e, sign, shape_env):
            raise Unsupported("it takes a number that is huge, or whose sign is not known")
        bounds = shape_env.bound_sympy(e * sign)
        low, high = int(max(bounds.lower, 0)), int(min(bounds.upper, LARGEST_SIZE))
        self.symbols[symbol := Symbol(e.name, low, high, 1)] = e * sign
        return symbol * sign

    def _compound(self, e: sympy.Expr, shape_env: Any) -> Index:
        if e.is_Integer:
            return as_index(int(e))
        if e.is_integer:
            parts = [self._convert(part, shape_env) for part in e.args]
            if e.is_Add or e.is_Mul:
                return index.total(parts) if e.is_Add else index.product(parts)
            if isinstance(e, sympy.Pow | functions.PowByNatural) and parts[1].constant:
                return index.product(parts[:1] * parts[1].constant)
            if isinstance(e, functions.Max | sympy.Max):
                return reduce(lambda a, b: b + index.clamp(a - b), parts)
            if isinstance(e, functions.Min | sympy.Min):
                return reduce(lambda a, b: a - index.clamp(a - b), parts)
            divides = functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod
            if isinstance(e, divides) and all(
                index.at_most(0, part) or _holds(given >= 0, shape_env)
                for part, given in zip(parts, e.args, strict=True)
            ):
                x, by = map(index.clamp, parts)
                return x // by if isinstance(e, functions.FloorDiv) else x % by
        raise Unsupported(f"it takes the size {e}")


def _holds(claim: Any, shape_env: Any) -> bool:
    """Whether the claim holds now, which torch then guards. Sizes from data have no guards."""
    return bool(shape_env.evaluate_expr(claim, fallback_value=False))


def _is_small(e: sympy.Symbol, sign: int, shape_env: Any) -> bool:
    """Whether the symbol fits an index. A tensor's size does, and needs no costly guard."""
    sources = shape_env.var_to_sources.get(e, ())
    is_size = all(isinstance(source, TensorPropertySource) for source in sources)
    return is_size or _holds(e * sign <= LARGEST_SIZE, shape_env)
