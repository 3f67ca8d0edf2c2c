"""The public elementwise functions. `arithmetic` has their formulas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.tensor import arithmetic
from fusewright.tensor.core import Tensor


def _unary(name: str, doc: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return Tensor(arithmetic.elementwise(name, x))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _binary(name: str, doc: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(arithmetic.elementwise(name, x1, x2))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


abs = _unary("abs", "The absolute value of each element.")
bitwise_invert = _unary("bitwise_invert", "`~x`, for integers and booleans.")
ceil = _unary("ceil", "Each element, rounded up to a whole number.")
cos = _unary("cos", "The cosine of each element, in radians.")
erf = _unary("erf", "The error function of each element.")
exp = _unary("exp", "`e ** x` for each element.")
floor = _unary("floor", "Each element, rounded down to a whole number.")
gelu = _unary("gelu", "The exact GELU: `x * (1 + erf(x / sqrt(2))) / 2`.")
isfinite = _unary("isfinite", "Whether each element is neither infinite nor NaN.")
isinf = _unary("isinf", "Whether each element is an infinity.")
isnan = _unary("isnan", "Whether each element is NaN.")
log = _unary("log", "The natural logarithm of each element.")
log1p = _unary("log1p", "`log(1 + x)`, which keeps its precision near 0.")
logical_not = _unary("logical_not", "Whether each element is false or zero.")
negative = _unary("negative", "`-x`.")
reciprocal = _unary("reciprocal", "`1 / x`, as floats.")
relu = _unary("relu", "`maximum(x, 0)`.")
round = _unary("round", "The nearest whole number to each element. Ties go to the even one.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
sign = _unary("sign", "-1, 0 or 1, by the sign of each element. NaN stays NaN.")
silu = _unary("silu", "`x * sigmoid(x)`, also called swish.")
sin = _unary("sin", "The sine of each element, in radians.")
sqrt = _unary("sqrt", "The square root of each element.")
square = _unary("square", "`x * x`.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")

add = _binary("add", "`x1 + x2`.")
bitwise_and = _binary("bitwise_and", "`x1 & x2`, for integers and booleans.")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`, for integers.")
bitwise_or = _binary("bitwise_or", "`x1 | x2`, for integers and booleans.")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`, for integers. It keeps the sign.")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`, for integers and booleans.")
divide = _binary("divide", "`x1 / x2`, as floats.")
equal = _binary("equal", "`x1 == x2`.")
floor_divide = _binary("floor_divide", "`x1 // x2`. An integer divided by zero gives 0.")
greater = _binary("greater", "`x1 > x2`.")
greater_equal = _binary("greater_equal", "`x1 >= x2`.")
less = _binary("less", "`x1 < x2`.")
less_equal = _binary("less_equal", "`x1 <= x2`.")
logical_and = _binary("logical_and", "Whether both elements are nonzero.")
logical_or = _binary("logical_or", "Whether either element is nonzero.")
logical_xor = _binary("logical_xor", "Whether exactly one of the two elements is nonzero.")
maximum = _binary("maximum", "The greater of two elements, or NaN if either is.")
minimum = _binary("minimum", "The lesser of two elements, or NaN if either is.")
multiply = _binary("multiply", "`x1 * x2`.")
not_equal = _binary("not_equal", "`x1 != x2`.")
pow = _binary("pow", "`x1 ** x2`. An integer to a negative power is rounded toward zero.")
remainder = _binary("remainder", "`x1 % x2`, which has the sign of `x2`.")
subtract = _binary("subtract", "`x1 - x2`.")


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere. All three broadcast."""
    return Tensor(arithmetic.where(condition, x1, x2))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x`, limited to the range from `min` to `max`. Either bound may be None."""
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def astype(x: Any, dtype: Any, /) -> Tensor:
    """`x`, converted to `dtype`.

    A conversion to a 16-bit float may skip its rounding if only matmuls and attentions read it. Use
    `round_to` to force the rounding. A conversion to float8 always rounds, as ml_dtypes does: too
    large a value becomes NaN in float8_e4m3fn, so `clip` it first.
    """
    return Tensor(arithmetic.convert("astype", x, dtype))


def round_to(x: Any, dtype: Any, /) -> Tensor:
    """`x`, converted to `dtype`, and rounded even where `astype` could skip the rounding."""
    return Tensor(arithmetic.convert("round_to", x, dtype))


def bitcast(x: Any, dtype: Any, /) -> Tensor:
    """The bits of `x`, read as another type of the same width."""
    return Tensor(arithmetic.convert("bitcast", x, dtype))
