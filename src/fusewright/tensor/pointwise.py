"""The public elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.tensor import arithmetic
from fusewright.tensor.core import Tensor


def _unary(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return Tensor(arithmetic.elementwise(name, x))

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(arithmetic.elementwise(name, x1, x2))

    function.__name__ = function.__qualname__ = name
    return function


abs = _unary("abs")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
cos = _unary("cos")
erf = _unary("erf")
exp = _unary("exp")
floor = _unary("floor")
gelu = _unary("gelu")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
logical_not = _unary("logical_not")
negative = _unary("negative")
reciprocal = _unary("reciprocal")
relu = _unary("relu")
round = _unary("round")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
silu = _unary("silu")
sin = _unary("sin")
sqrt = _unary("sqrt")
square = _unary("square")
tanh = _unary("tanh")

add = _binary("add")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
less = _binary("less")
less_equal = _binary("less_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    return Tensor(arithmetic.where(condition, x1, x2))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def astype(x: Any, dtype: Any, /) -> Tensor:
    """Convert. Kernels may skip the rounding of what only a matmul or an attention takes."""
    return Tensor(arithmetic.convert("astype", x, dtype))


def round_to(x: Any, dtype: Any, /) -> Tensor:
    """Convert, and round even what only a matmul or an attention takes."""
    return Tensor(arithmetic.convert("round_to", x, dtype))


def bitcast(x: Any, dtype: Any, /) -> Tensor:
    """The same bits, read as another type of the same width."""
    return Tensor(arithmetic.convert("bitcast", x, dtype))
