"""torch's symbolic integers, as indices."""

from __future__ import annotations

from functools import reduce
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource
from torch.utils._sympy import functions

from fusewright.frontends.aten.table import Unsupported
from fusewright.ir.index import (
    LARGEST_SIZE,
    Index,
    Symbol,
    as_index,
    at_most,
    clamp,
    product,
    total,
)
from fusewright.ir.signature import Shape


class Sizes:
    """What it assumes of a size becomes one of torch's guards, so ask while torch compiles."""

    def __init__(self) -> None:
        self.symbols: dict[Symbol, sympy.Expr] = {}
        self._known: dict[sympy.Expr, Index] = {}

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.index, tensor.shape))

    def index(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, int):
            return as_index(size)
        return self._convert(size.node.expr, size.node.shape_env)

    def _convert(self, e: sympy.Expr, guards: Any) -> Index:
        if e not in self._known:
            self._known[e] = self._symbol(e, guards) if e.is_Symbol else self._compound(e, guards)
        return self._known[e]

    def _symbol(self, e: sympy.Symbol, guards: Any) -> Index:
        """An integer argument may be negative, and then its magnitude is the symbol."""
        sign = next((x for x in (1, -1) if e.is_integer and _holds(e * x >= 0, guards)), 0)
        if not sign or not _is_small(e, sign, guards):
            raise Unsupported("it takes a number that is huge, or whose sign is not known")
        bounds = guards.bound_sympy(e * sign)
        low, high = int(max(bounds.lower, 0)), int(min(bounds.upper, LARGEST_SIZE))
        self.symbols[symbol := Symbol(e.name, low, high, 1)] = e * sign
        return symbol * sign

    def _compound(self, e: sympy.Expr, guards: Any) -> Index:
        if e.is_Integer:
            return as_index(int(e))
        if e.is_integer:
            parts = [self._convert(part, guards) for part in e.args]
            if e.is_Add or e.is_Mul:
                return total(parts) if e.is_Add else product(parts)
            if isinstance(e, sympy.Pow | functions.PowByNatural) and parts[1].constant:
                return product(parts[:1] * parts[1].constant)
            if isinstance(e, functions.Max | sympy.Max):
                return reduce(lambda a, b: b + clamp(a - b), parts)
            if isinstance(e, functions.Min | sympy.Min):
                return reduce(lambda a, b: a - clamp(a - b), parts)
            divides = functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod
            if isinstance(e, divides) and all(
                at_most(0, part) or _holds(given >= 0, guards)
                for part, given in zip(parts, e.args, strict=True)
            ):
                x, by = map(clamp, parts)
                return x // by if isinstance(e, functions.FloorDiv) else x % by
        raise Unsupported(f"it takes the size {e}")


def _holds(claim: Any, guards: Any) -> bool:
    """Whether it holds in every call that torch lets through. Sizes from data have no guards."""
    return bool(guards.evaluate_expr(claim, fallback_value=False))


def _is_small(e: sympy.Symbol, sign: int, guards: Any) -> bool:
    """A tensor's size always is. A guard for each would slow every call down."""
    sources = guards.var_to_sources.get(e, ())
    is_size = all(isinstance(source, TensorPropertySource) for source in sources)
    return is_size or _holds(e * sign <= LARGEST_SIZE, guards)
