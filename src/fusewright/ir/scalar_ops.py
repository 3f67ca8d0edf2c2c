"""What each scalar operation means, in NumPy. The interpreter and constant folding share it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir import dtypes
from fusewright.ir.dtypes import Array, DType


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


MEANINGS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "rint": np.rint,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mul_rn": np.multiply,  # of floats, never contracted into a fused multiply-add
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,  # floats, with one rounding
    "div": np.divide,  # floats only
    "pow": np.power,  # floats only
    "quot": _quotient,  # integers, toward zero; never given a divisor that traps
    "rem": np.fmod,  # integers, likewise, and float64
    "min": np.minimum,  # a NaN wins
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,  # never given a count outside the type's width
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "cast": np.asarray,  # to a 16-bit float, it rounds only if it is stored
    "round": np.asarray,  # a cast to a 16-bit float that is never skipped
}
INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
"""As C and Python both spell them."""
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"})


def apply(op: str, dtype: DType, *operands: Array) -> Array:
    """The result of `op`, rounded once to `dtype`."""
    if op == "bitcast":
        return operands[0].view(dtype)
    exact = [x.astype(np.float32) if dtypes.is_half(x.dtype) else x for x in operands]
    with np.errstate(all="ignore"):
        return np.asarray(MEANINGS[op](*exact)).astype(dtype, copy=False)


def identity(kind: str, dtype: DType) -> float:
    """Where a fold of this kind starts."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    low, high = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return high if kind == "min" else low
