"""Constructors for scalar expressions. Each simplifies its result by the `RULES` at the end.

Operands have been simplified already, so a rule looks only at the top of an expression.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from fusewright.ir import dtypes, scalar_ops
from fusewright.ir.dtypes import BOOL, I64, DType
from fusewright.ir.expr import Expr
from fusewright.ir.index import ZERO, Index, IndexLike, Loaded, Var, as_index, at_most, within
from fusewright.ir.ops import Fold, Op


def const(value: Any, dtype: DType) -> Expr:
    return _whole_number(value, dtype) if type(value) is int else _converted(value, dtype)


def _converted(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return Expr(Op.CONST, dtype, (), (), np.asarray(value).astype(dtype).tobytes())


_whole_number = lru_cache(1 << 12)(_converted)
"""Floats are left out, since 0.0 and -0.0 would share a key."""

TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def index(value: IndexLike, dtype: DType = I64) -> Expr:
    """An index as an integer of `dtype`, which must be able to hold it."""
    value = as_index(value)
    if value.constant is not None:
        return const(value.constant, dtype)
    return Expr(Op.INDEX, dtype, (), (value,), None)


def load(source: Any, indices: Iterable[IndexLike]) -> Expr:
    return Expr(Op.LOAD, source.dtype, (), tuple(map(as_index, indices)), source)


def hole(name: str, dtype: DType, *varies_with: IndexLike) -> Expr:
    """A value that the kernel supplies, such as an accumulator."""
    return Expr(Op.HOLE, dtype, (), tuple(map(as_index, varies_with)), name)


def fold(kind: Fold, over: Var, body: Expr) -> Expr:
    """The reduction of `body` over a loop. A loop of no steps or one step leaves no fold."""
    dtype = I64 if kind is Fold.ARGMAX else body.dtype
    if over.extent.constant == 0:
        return const(0 if kind is Fold.ARGMAX else scalar_ops.identity(kind, dtype), dtype)
    if over.extent.constant == 1:
        return const(0, dtype) if kind is Fold.ARGMAX else body
    return Expr(Op.FOLD, dtype, (body,), (as_index(over),), kind)


def to_index(value: Expr, limit: Index, trusted: bool = False) -> Index:
    """An integer as a position below `limit`. It is checked unless it provably fits."""
    known = as_known_index(value)
    if known is not None and within(known, limit):
        return known
    return as_index(Loaded(value, limit, trusted or Loaded(value, limit, False).fits))


def as_known_index(e: Expr) -> Index | None:
    """The index that an integer expression equals, if it is one."""
    if e.op is Op.CONST and dtypes.is_integer(e.dtype):
        return as_index(e.value)
    return e.indices[0] if e.op is Op.INDEX else None


def cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else make(Op.CAST, dtype, x)


def rounded(x: Expr, dtype: DType) -> Expr:
    """A conversion to a 16-bit float that kernels never skip, as they may a `cast`."""
    return make(Op.ROUND, dtype, cast(x, dtypes.F32))


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    return make(Op.SELECT, a.dtype, condition, a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(partial(op, Op.AND), conditions, TRUE)


def op(operation: Op, first: Expr, *rest: Expr | float) -> Expr:
    """An operation on operands of one type. Python numbers take that type."""
    args = [x if isinstance(x, Expr) else const(x, first.dtype) for x in rest]
    dtype = BOOL if operation in scalar_ops.COMPARISONS else first.dtype
    return make(operation, dtype, first, *args)


def make(operation: Op, dtype: DType, *args: Expr) -> Expr:
    """An operation with a result of `dtype`. A commutative one gets its constant on the right."""
    if args[0].value is not None and operation in scalar_ops.COMMUTATIVE:
        args = args[::-1]
    e = Expr(operation, dtype, args, (), None)
    if not e.is_simplest:
        for rule in _RULES_FOR[operation]:
            if (found := rule(e)) is not None:
                return found
        e.is_simplest = True
    return e


def is_skippable_cast(e: Expr) -> bool:
    """Whether `e` converts between float32 and 16-bit floats, which changes no register."""
    if e.op is not Op.CAST or not dtypes.is_float(e.dtype):
        return False
    if e.dtype in dtypes.FLOAT8 or e.args[0].dtype in dtypes.FLOAT8:
        return False
    return dtypes.widened(e.dtype) == dtypes.widened(e.args[0].dtype)


def without_float_casts(e: Expr) -> Expr:
    """`e` without the outer casts that kernels may skip."""
    while is_skippable_cast(e):
        e = e.args[0]
    return e


def _fits(bounds: tuple[float, float], dtype: DType) -> bool:
    least, most = dtypes.limits(dtype)
    return least <= bounds[0] and bounds[1] <= most


# The rules. Each gives a simpler form of an operation, or None if it does not apply.


def constants_fold(e: Expr) -> Expr | None:
    """An operation on constants is computed here, just as the interpreter would compute it."""
    for arg in e.args:
        if arg.value is None:
            return None
    return _computed(e)


@lru_cache(1 << 12)
def _computed(e: Expr) -> Expr:
    values = (np.frombuffer(arg.attr, arg.dtype) for arg in e.args)
    return const(scalar_ops.apply(e.op, e.dtype, *values)[0], e.dtype)


def neutral_operands_vanish(e: Expr) -> Expr | None:
    """`x * 1`, `x | 0` and a mask that keeps all of `x` are `x`, and `x | True` is true.

    A float's `x + 0` stays, because it turns -0.0 into 0.0.
    """
    if (value := e.args[1].value) is None:
        return None
    x, exact = e.args[0], not dtypes.is_float(e.dtype)
    if value == 1 and e.op in _IDLE_AT_ONE:
        return x
    if value == 0 and exact and e.op in _IDLE_AT_ZERO:
        return x
    if e.op is Op.AND and value & (value + 1) == 0 and x.bounds[0] >= 0 and x.bounds[1] <= value:
        return x
    return TRUE if e.op is Op.OR and e.args[1] is TRUE else None


def booleans_need_no_test(e: Expr) -> Expr | None:
    """`x == True` and `not not x` are `x`, and `x == False` is `not x`: a mask has one spelling."""
    if e.op in (Op.EQ, Op.NE, Op.XOR) and e.args[1] in (TRUE, FALSE):
        return e.args[0] if (e.op is Op.EQ) == (e.args[1] is TRUE) else op(Op.NOT, e.args[0])
    if e.op is Op.NOT and e.args[0].op is Op.NOT:
        return e.args[0].args[0]
    return None


def known_selects_vanish(e: Expr) -> Expr | None:
    """A select with a constant condition or with equal branches is one of its branches."""
    condition, a, b = e.args
    if condition.op is Op.CONST or a is b:
        return a if condition is TRUE else b
    return None


def casts_follow_a_select(e: Expr) -> Expr | None:
    """`select(c, f32(a), f32(b))` is `f32(select(c, a, b))`.

    Bit fields that were concatenated then stay integers up to one conversion, and pack as one code.
    """
    condition, a, b = e.args
    if a.op == b.op is Op.CAST and a.args[0].dtype == b.args[0].dtype:
        return cast(select(condition, a.args[0], b.args[0]), e.dtype)
    return None


def exact_casts_merge(e: Expr) -> Expr | None:
    """`f32(i32(x))` is `f32(x)` if the inner conversion loses nothing."""
    if (middle := e.args[0]).op is Op.CAST:
        source = middle.args[0]
        if dtypes.is_float(source.dtype):
            exact = dtypes.is_float(middle.dtype) and middle.dtype.itemsize > source.dtype.itemsize
        else:
            exact = dtypes.is_integer(middle.dtype) and middle.bounds == source.bounds
            exact &= _fits(source.bounds, middle.dtype)
        if exact:
            return cast(source, e.dtype)
    return None


def idle_bitcasts_vanish(e: Expr) -> Expr | None:
    """Bits that are read as the type that they have, or had a moment ago, are just that value.

    A 16-bit float keeps its bitcasts, which round it.
    """
    if dtypes.is_half(e.dtype):
        return None
    x = e.args[0]
    x = x.args[0] if x.op is Op.BITCAST and not dtypes.is_half(x.dtype) else x
    return x if x.dtype == e.dtype else None


def stored_values_are_rounded(e: Expr) -> Expr | None:
    """A 16-bit float that is read from memory, or was just rounded, needs no more rounding."""
    if e.args[0].op is Op.CAST and (x := e.args[0].args[0]).dtype == e.dtype:
        is_stored = x.op is Op.LOAD and not getattr(x.attr, "exprs", ())
        return x if is_stored or x.op in (Op.ROUND, Op.BITCAST) else None
    return None


def index_arithmetic_stays_an_index(e: Expr) -> Expr | None:
    """Integer arithmetic on indices moves into the index algebra, unless it could overflow.

    `arange(n) // 32` and `arange(n) >> 5` are then the same index that a reshape gives.
    """
    if e.args[0].args:
        return None
    known = [x for arg in e.args if (x := as_known_index(arg)) is not None]
    if len(known) != len(e.args) or not dtypes.is_integer(e.dtype):
        return None
    a, b = known[0], known[-1]
    divisible = at_most(0, a) and at_most(1, b) and not b.varies
    power = None if b.constant is None or not 0 <= b.constant < 64 else 1 << b.constant
    match e.op:
        case Op.CAST:
            result = a
        case Op.NEG:
            result = -a
        case Op.ADD | Op.SUB | Op.MUL:
            result = a + b if e.op is Op.ADD else a - b if e.op is Op.SUB else a * b
        case Op.QUOT | Op.REM if divisible:
            result = a // b if e.op is Op.QUOT else a % b
        case Op.SHL if power:
            result = a * power
        case Op.SHR if power and at_most(0, a):
            result = a // power
        case Op.AND if divisible and b.constant and b.constant & (b.constant + 1) == 0:
            result = a % (b + 1)
        case _:
            return None
    bounds = index(result).bounds if _fits((result.low, result.high), I64) else (-1, 2**64)
    return index(result, e.dtype) if _fits(bounds, e.dtype) else None


def ranges_decide_comparisons(e: Expr) -> Expr | None:
    """A comparison of integers is a constant if their bounds or the index algebra decide it."""
    if dtypes.is_float(e.args[0].dtype):
        return None
    x, y = (as_known_index(arg) for arg in e.args)
    (a, b), (c, d) = (arg.bounds for arg in e.args)

    def below(gap: int) -> bool:
        return b + gap <= c or (x is not None and y is not None and at_most(x + gap, y))

    def above(gap: int) -> bool:
        return d + gap <= a or (x is not None and y is not None and at_most(y + gap, x))

    if e.op in (Op.LT, Op.LE):
        strict = int(e.op is Op.LT)
        return TRUE if below(strict) else FALSE if above(1 - strict) else None
    if below(1) or above(1):
        return const(e.op is Op.NE, BOOL)
    return const(e.op is Op.EQ, BOOL) if x is not None and y is not None and x - y is ZERO else None


def narrow_comparisons_use_32_bits(e: Expr) -> Expr | None:
    """int64 values that fit in 32 bits are compared in 32, which doubles a vector's lanes."""
    if e.args[0].dtype == I64 and all(_fits(arg.bounds, dtypes.I32) for arg in e.args):
        return make(e.op, BOOL, *(cast(arg, dtypes.I32) for arg in e.args))
    return None


def masked_shifts_merge(e: Expr) -> Expr | None:
    """`(x >> a << b) & mask` needs one shift, if the mask clears the low `b` bits anyway."""
    if e.dtype != dtypes.U32 or (moved := e.args[0]).op is not Op.SHL:
        return None
    if moved.args[0].op is not Op.SHR:
        return None
    (x, right), left, mask = moved.args[0].args, moved.args[1].value, e.args[1].value
    if right.value is None or left is None or mask is None or mask % (1 << left):
        return None
    direction = Op.SHL if left > right.value else Op.SHR
    return op(Op.AND, op(direction, x, abs(left - right.value)), mask)


def one_possible_value_is_a_constant(e: Expr) -> Expr | None:
    """An integer whose bounds meet is that number, as `code >> 4` is 0 for a 4-bit code."""
    return const(e.bounds[0], e.dtype) if e.bounds[0] == e.bounds[1] else None


_IDLE_AT_ONE = Op.MUL, Op.DIV, Op.QUOT
_IDLE_AT_ZERO = Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR
_ON_INDICES = Op.CAST, Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.QUOT, Op.REM, Op.SHL, Op.SHR, Op.AND

RULES: dict[Callable[[Expr], Expr | None], Collection[Op]] = {
    constants_fold: [*Op],
    neutral_operands_vanish: (*_IDLE_AT_ONE, *_IDLE_AT_ZERO, Op.AND),
    booleans_need_no_test: (Op.EQ, Op.NE, Op.XOR, Op.NOT),
    known_selects_vanish: (Op.SELECT,),
    casts_follow_a_select: (Op.SELECT,),
    exact_casts_merge: (Op.CAST,),
    idle_bitcasts_vanish: (Op.BITCAST,),
    stored_values_are_rounded: (Op.ROUND,),
    index_arithmetic_stays_an_index: _ON_INDICES,
    ranges_decide_comparisons: scalar_ops.COMPARISONS,
    narrow_comparisons_use_32_bits: scalar_ops.COMPARISONS,
    masked_shifts_merge: (Op.AND,),
    one_possible_value_is_a_constant: [*Op],
}
"""Each rule, and the operations that it is tried on. The first that applies wins."""
_RULES_FOR = {x: [rule for rule, operations in RULES.items() if x in operations] for x in Op}
