"""`math`, as formulas over the few functions that back ends have."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from fusewright.frontends.mlir.dialects.arith import BINARY, UNARY
from fusewright.frontends.mlir.numbers import Number, held
from fusewright.frontends.mlir.table import Dialect
from fusewright.frontends.mlir.types import Scalar
from fusewright.ir import build, dtypes
from fusewright.ir.build import cast, const, op, select
from fusewright.ir.expr import Expr
from fusewright.tensor.arithmetic import ELEMENTWISE

ops = Dialect("math")


def _rounded_once(formula: Callable[..., Expr], type: Scalar, *numbers: Number) -> Expr:
    wide = dtypes.widened(numbers[0].real.dtype)
    values = (cast(x.real if x.type.is_real else x.signed, wide) for x in numbers)
    return held(formula(*values), type)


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


def _round(x: Expr) -> Expr:
    """Ties go away from zero."""
    inner = truncated(x)
    return op("add", inner, truncated(op("mul", op("sub", x, inner), 2)))


def _copysign(x: Expr, sign: Expr) -> Expr:
    bits = build.make("bitcast", dtypes.as_dtype(f"int{dtypes.bits(sign.dtype)}"), sign)
    return select(op("lt", bits, 0), op("neg", op("abs", x)), op("abs", x))


_SAME = "exp log sqrt tanh erf sin cos rsqrt floor ceil".split()
_UNARY: dict[str, Callable[..., Expr]] = {
    **{name: ELEMENTWISE[name].body for name in _SAME},
    "absf": partial(op, "abs"),
    "roundeven": partial(op, "rint"),
    "round": _round,
    "trunc": truncated,
    "exp2": lambda x: op("pow", const(2, x.dtype), x),
    "log2": lambda x: op("div", op("log", x), math.log(2)),
    "log10": lambda x: op("div", op("log", x), math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "tan": lambda x: op("div", op("sin", x), op("cos", x)),
    "sinh": lambda x: op("mul", op("sub", _expm1(x), _expm1(op("neg", x))), 0.5),
    "cosh": lambda x: op("mul", op("add", op("exp", x), op("exp", op("neg", x))), 0.5),
}
_OTHERS: dict[str, tuple[str, Callable[..., Expr]]] = {
    "powf": (BINARY, ELEMENTWISE["pow"].body),
    "fpowi": ("% , % : T* =0", ELEMENTWISE["pow"].body),
    "copysign": (BINARY, _copysign),
    "clampf": ("% to [ % , % ] : S =0", lambda x, low, high: op("max", op("min", x, high), low)),
    "fma": ("% , % , % : S =0", lambda a, b, c: op("add", op("mul", a, b), c)),
    **{name: ("% : S =i1", ELEMENTWISE[name].body) for name in ("isnan", "isinf", "isfinite")},
}
for _name, (_form, _formula) in (
    {name: (UNARY, x) for name, x in _UNARY.items()} | _OTHERS
).items():
    ops.elementwise(_name, _form, "floats", partial(_rounded_once, _formula))

ops.elementwise("absi", UNARY, "integers", lambda type, x: held(op("abs", x.signed), type))
ops.elementwise(
    "ipowi",
    BINARY,
    "integers",
    lambda type, x, power: held(ELEMENTWISE["pow"].body(x.signed, power.signed), type),
)
