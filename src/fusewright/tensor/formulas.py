"""Functions of floats that importers need, spelled in the few that back ends have."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright.ir import build, dtypes
from fusewright.ir.build import const, op, select
from fusewright.ir.expr import Expr


def _log1p(x: Expr) -> Expr:
    """The ratio makes up for what adding 1 rounded away."""
    more = op("add", x, 1)
    ratio = select(op("lt", x, 1), op("div", x, op("sub", more, 1)), const(1, x.dtype))
    return select(op("eq", more, 1), x, op("mul", op("log", more), ratio))


def _expm1(x: Expr) -> Expr:
    half = op("tanh", op("mul", x, 0.5))
    near = op("div", op("mul", half, 2), op("sub", const(1, x.dtype), half))
    return select(op("lt", op("abs", x), 1), near, op("sub", op("exp", x), 1))


def truncated(x: Expr) -> Expr:
    size = op("floor", op("abs", x))
    return select(op("lt", x, 0), op("neg", size), size)


def round_away(x: Expr) -> Expr:
    """Ties go away from zero."""
    inner = truncated(x)
    return op("add", inner, truncated(op("mul", op("sub", x, inner), 2)))


def copysign(x: Expr, sign: Expr) -> Expr:
    bits = build.make("bitcast", dtypes.as_dtype(f"int{dtypes.bits(sign.dtype)}"), sign)
    return select(op("lt", bits, 0), op("neg", op("abs", x)), op("abs", x))


UNARY: dict[str, Callable[..., Expr]] = {
    "exp2": lambda x: op("pow", const(2, x.dtype), x),
    "log2": lambda x: op("div", op("log", x), math.log(2)),
    "log10": lambda x: op("div", op("log", x), math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "tan": lambda x: op("div", op("sin", x), op("cos", x)),
    "sinh": lambda x: op("mul", op("sub", _expm1(x), _expm1(op("neg", x))), 0.5),
    "cosh": lambda x: op("mul", op("add", op("exp", x), op("exp", op("neg", x))), 0.5),
}
