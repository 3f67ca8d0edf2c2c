"""Elementwise operations on nodes, with NumPy's results spelled out in simple scalar ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from fusewright.ir import build, dtypes
from fusewright.ir.build import const, op, select
from fusewright.ir.dtypes import BOOL, F32, I64, DType
from fusewright.ir.expr import Expr
from fusewright.ir.graph import Node
from fusewright.ir.index import Arithmetic, Index
from fusewright.ir.ops import Op
from fusewright.tensor import formulas
from fusewright.tensor.nodes import TracedOp, element

Operand = Node | Arithmetic | bool | int | float
"""Numbers and sizes are weakly typed: they take the type of the tensors beside them."""


def operand(tracing: TracedOp, value: Any) -> Operand:
    return value if isinstance(value, Arithmetic | bool | int | float) else tracing.node(value)


def common_type(operands: Sequence[Operand]) -> DType:
    strong = [x.dtype for x in operands if isinstance(x, Node)]
    weak = [x for x in operands if not isinstance(x, Node)]
    dtype = reduce(dtypes.promote, strong) if strong else BOOL
    holds_a_float = dtypes.is_float(dtype) and dtype not in dtypes.FLOAT8  # As in ml_dtypes.
    if any(isinstance(x, float) for x in weak) and not holds_a_float:
        return F32
    return I64 if dtype == BOOL and not all(isinstance(x, bool) for x in weak) else dtype


def value_of(tracing: TracedOp, x: Operand, dtype: DType, indices: Sequence[Index]) -> Expr:
    """An operand's value at `indices`, broadcast and converted to `dtype`."""
    if isinstance(x, Node):
        return build.cast(element(x, indices), dtype)
    if isinstance(x, Arithmetic):
        return build.cast(build.index(x), dtype)
    if dtypes.is_integer(dtype) and not dtypes.limits(dtype)[0] <= x <= dtypes.limits(dtype)[1]:
        raise tracing.error(f"{x} does not fit in {dtype.name}", "convert the tensor with astype")
    return const(x, dtype)


def float_remainder(a: Expr, b: Expr) -> Expr:
    """C's `fmod`, computed in float64, because a GPU's is inexact for large quotients."""
    rest = build.cast(op(Op.REM, build.cast(a, dtypes.F64), build.cast(b, dtypes.F64)), a.dtype)
    return select(op(Op.LT, op(Op.ABS, a), op(Op.ABS, b)), a, rest)


def truncated_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """C's integer quotient and remainder. It avoids the divisors 0 and -1, which can trap."""
    by_minus_one = op(Op.EQ, b, -1) if a.dtype.kind == "i" else build.FALSE
    safe = select(op(Op.OR, op(Op.EQ, b, 0), by_minus_one), const(1, a.dtype), b)
    return select(by_minus_one, op(Op.NEG, a), op(Op.QUOT, a, safe)), op(Op.REM, a, safe)


def _divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`. A zero divisor gives NumPy's results, which for integers are zeros."""
    zero = const(0, a.dtype)
    if dtypes.is_float(a.dtype):
        rest, by_zero = float_remainder(a, b), op(Op.DIV, a, b)
        quotient = op(Op.RINT, op(Op.DIV, op(Op.SUB, a, rest), b))
    else:
        (quotient, rest), by_zero = truncated_divmod(a, b), zero
    too_high = select(op(Op.LT, b, 0), op(Op.LT, zero, rest), op(Op.LT, rest, 0))
    quotient = select(too_high, op(Op.SUB, quotient, 1), quotient)
    return select(op(Op.EQ, b, 0), by_zero, quotient), select(too_high, op(Op.ADD, rest, b), rest)


def _shift(direction: Op, x: Expr, count: Expr) -> Expr:
    """A shift by any count. One outside the type's width gives 0, or copies of the sign."""
    width, zero = dtypes.bits(x.dtype), const(0, x.dtype)
    inside = op(Op.AND, op(Op.LE, zero, count), op(Op.LT, count, width))
    beyond = op(Op.SHR, x, width - 1) if direction is Op.SHR and x.dtype.kind == "i" else zero
    return select(inside, op(direction, x, op(Op.AND, count, width - 1)), beyond)


def _power(x: Expr, exponent: Expr) -> Expr:
    """`x ** exponent`: products for small constants, and repeated squaring for integers."""
    times = exponent.value
    if times is not None and times in range(65) and (times <= 4 or dtypes.is_integer(x.dtype)):
        return reduce(partial(op, Op.MUL), [x] * int(times), const(1, x.dtype))
    if times in (0.5, -0.5):
        return op(Op.SQRT, x) if times > 0 else _reciprocal(op(Op.SQRT, x))
    if dtypes.is_float(x.dtype):
        return op(Op.POW, x, exponent)
    result, squared = const(1, x.dtype), x
    for bit in range(max(int(exponent.bounds[1]), 1).bit_length()):
        odd = op(Op.NE, op(Op.AND, exponent, 1 << bit), 0)
        result = select(odd, op(Op.MUL, result, squared), result)
        squared = op(Op.MUL, squared, squared)
    if x.dtype.kind != "i":
        return result
    is_unit = op(Op.OR, op(Op.EQ, x, 1), op(Op.EQ, x, -1))  # Other reciprocals round to zero.
    zero = const(0, x.dtype)
    return select(op(Op.OR, is_unit, op(Op.LE, zero, exponent)), result, zero)


def _reciprocal(x: Expr) -> Expr:
    return op(Op.DIV, const(1, x.dtype), x)


def _times_sigmoid(factor: Expr, x: Expr) -> Expr:
    return op(Op.DIV, factor, op(Op.ADD, op(Op.EXP, op(Op.NEG, x)), 1))


def _gelu(x: Expr) -> Expr:
    return op(Op.MUL, op(Op.MUL, x, 0.5), op(Op.ADD, op(Op.ERF, op(Op.MUL, x, 0.5**0.5)), 1))


def _sign(x: Expr) -> Expr:
    zero = const(0, x.dtype)
    negative = select(op(Op.LT, x, zero), const(-1, x.dtype), x)
    return select(op(Op.LT, zero, x), const(1, x.dtype), negative)


def _ceil(x: Expr) -> Expr:
    return op(Op.NEG, op(Op.FLOOR, op(Op.NEG, x)))


def _if_float(rounding: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A rounding function that leaves integers as they are."""
    return lambda x: rounding(x) if dtypes.is_float(x.dtype) else x


def _or_logical(numeric: Op, logical: Op) -> Callable[..., Expr]:
    """An operation that is `logical` on booleans, as NumPy's `+` is `or`."""
    return lambda a, b: op(logical if a.dtype == BOOL else numeric, a, b)


class Elementwise(NamedTuple):
    """An elementwise function: the types that it takes, and its formula for one element."""

    takes: Literal["any", "numbers", "floats", "bits", "integers", "truths"]
    """Operands are converted for "floats" and "truths". Otherwise a wrong type is an error."""
    body: Callable[..., Expr]


_FLOAT_PRIMITIVES = Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.ERF, Op.SIN, Op.COS
ELEMENTWISE: dict[str, Elementwise] = {
    **{x.value: Elementwise("floats", partial(op, x)) for x in _FLOAT_PRIMITIVES},
    "rsqrt": Elementwise("floats", lambda x: _reciprocal(op(Op.SQRT, x))),
    "reciprocal": Elementwise("floats", _reciprocal),
    "sigmoid": Elementwise("floats", lambda x: _times_sigmoid(const(1, x.dtype), x)),
    "silu": Elementwise("floats", lambda x: _times_sigmoid(x, x)),
    "log1p": Elementwise("floats", formulas.UNARY["log1p"]),
    "gelu": Elementwise("floats", _gelu),
    "isnan": Elementwise("floats", lambda x: op(Op.NE, x, x)),
    "isinf": Elementwise("floats", lambda x: op(Op.EQ, op(Op.ABS, x), np.inf)),
    "isfinite": Elementwise("floats", lambda x: op(Op.LT, op(Op.ABS, x), np.inf)),
    "divide": Elementwise("floats", partial(op, Op.DIV)),
    "negative": Elementwise("numbers", partial(op, Op.NEG)),
    "abs": Elementwise("numbers", lambda x: x if x.dtype.kind == "u" else op(Op.ABS, x)),
    "sign": Elementwise("numbers", _sign),
    "square": Elementwise("numbers", lambda x: op(Op.MUL, x, x)),
    "relu": Elementwise("numbers", lambda x: op(Op.MAX, x, 0)),
    "floor": Elementwise("numbers", _if_float(partial(op, Op.FLOOR))),
    "ceil": Elementwise("numbers", _if_float(_ceil)),
    "round": Elementwise("numbers", _if_float(partial(op, Op.RINT))),
    "subtract": Elementwise("numbers", partial(op, Op.SUB)),
    "floor_divide": Elementwise("numbers", lambda a, b: _divmod(a, b)[0]),
    "remainder": Elementwise("numbers", lambda a, b: _divmod(a, b)[1]),
    "pow": Elementwise("numbers", _power),
    "add": Elementwise("any", _or_logical(Op.ADD, Op.OR)),
    "multiply": Elementwise("any", _or_logical(Op.MUL, Op.AND)),
    "maximum": Elementwise("any", _or_logical(Op.MAX, Op.OR)),
    "minimum": Elementwise("any", _or_logical(Op.MIN, Op.AND)),
    "equal": Elementwise("any", partial(op, Op.EQ)),
    "not_equal": Elementwise("any", partial(op, Op.NE)),
    "less": Elementwise("any", partial(op, Op.LT)),
    "less_equal": Elementwise("any", partial(op, Op.LE)),
    "greater": Elementwise("any", lambda a, b: op(Op.LT, b, a)),
    "greater_equal": Elementwise("any", lambda a, b: op(Op.LE, b, a)),
    "bitwise_left_shift": Elementwise("integers", partial(_shift, Op.SHL)),
    "bitwise_right_shift": Elementwise("integers", partial(_shift, Op.SHR)),
    "bitwise_invert": Elementwise("bits", partial(op, Op.NOT)),
    "logical_not": Elementwise("truths", partial(op, Op.NOT)),
    **{f"bitwise_{x}": Elementwise("bits", partial(op, x)) for x in (Op.AND, Op.OR, Op.XOR)},
    **{f"logical_{x}": Elementwise("truths", partial(op, x)) for x in (Op.AND, Op.OR, Op.XOR)},
}
"""Every elementwise function, by its public name.

To add one, give it an entry here, a line in `pointwise`, and an export in `fusewright.public`.
"""
_DTYPE_KINDS = {"numbers": "iufV", "bits": "iub", "integers": "iu"}
"""The values of `dtype.kind` that each `takes` accepts. "V" is ml_dtypes' floats."""


def elementwise(name: str, *values: Any) -> Node:
    """The node for `ELEMENTWISE[name]` of `values`, with NumPy's promotion and broadcasting."""
    tracing, (takes, body) = TracedOp(name), ELEMENTWISE[name]
    operands = [operand(tracing, value) for value in values]
    dtype = BOOL if takes == "truths" else common_type(operands)
    if takes == "floats" and not dtypes.is_float(dtype):
        dtype = F32
    if dtype.kind not in _DTYPE_KINDS.get(takes, dtype.kind):
        raise tracing.error(f"it is not defined for {dtype.name}", "convert with astype")
    # A formula of several steps is computed in at least 32 bits, so that it rounds once.
    inner = dtypes.widened(dtype) if takes == "floats" and len(operands) == 1 else dtype

    def define(indices: Sequence[Index]) -> Expr:
        result = body(*(value_of(tracing, x, inner, indices) for x in operands))
        return result if result.dtype == BOOL else build.cast(result, dtype)

    shape = tracing.broadcast([x.shape for x in operands if isinstance(x, Node)])
    return tracing.compute(shape, define)


def where(condition: Any, if_true: Any, if_false: Any) -> Node:
    tracing = TracedOp("where")
    test, *choices = operands = [operand(tracing, x) for x in (condition, if_true, if_false)]
    dtype = common_type(choices)
    return tracing.compute(
        tracing.broadcast([x.shape for x in operands if isinstance(x, Node)]),
        lambda at: select(
            value_of(tracing, test, BOOL, at), *(value_of(tracing, x, dtype, at) for x in choices)
        ),
    )


def convert(how: Literal["astype", "bitcast", "round_to"], value: Any, to: Any) -> Node:
    tracing = TracedOp(how)
    node, dtype = tracing.node(value), tracing.dtype(to)
    if how == "bitcast":
        if node.dtype.itemsize != dtype.itemsize or BOOL in (node.dtype, dtype):
            raise tracing.error(f"{node.dtype.name} and {dtype.name} differ in width")
        return tracing.compute(node.shape, lambda at: build.make(Op.BITCAST, dtype, node[at]))
    if how == "round_to" and dtypes.is_half(dtype):
        return tracing.compute(node.shape, lambda at: build.rounded(node[at], dtype))
    return tracing.converted(node, dtype)
