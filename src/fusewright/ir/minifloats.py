"""Floats of 8 bits and fewer, to and from float32, as arithmetic on their bit patterns.

Each `dtype` here is one of ml_dtypes', and the results are those of its `astype`.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusewright.ir import build
from fusewright.ir.build import cast, const, op, select
from fusewright.ir.dtypes import E4M3, E5M2, F16, F32, I8, I16, I32, U8, U16, U32, DType, is_half
from fusewright.ir.expr import Expr, postorder
from fusewright.ir.ops import Op

LARGEST_E4M3 = 448


class _Encoding(NamedTuple):
    mantissa: int
    least_exponent: int
    sign: int
    """The sign bit, or 0 if the format is a bare exponent."""
    largest: int
    infinity: int | None
    nan: int | None
    """`largest`, `infinity` and `nan` are bit patterns. Of several NaNs, this is the least."""


@cache
def _encoding_of(dtype: DType) -> _Encoding:
    info = ml_dtypes.finfo(dtype)
    values = np.arange(1 << info.bits, dtype=U8).view(dtype).astype(F32).tolist()
    sign = 1 << info.bits - 1 if min(values) < 0 else 0
    infinity = values.index(math.inf) if math.inf in values else None
    nan = next((code for code, value in enumerate(values) if math.isnan(value)), None)
    return _Encoding(info.nmant, info.minexp, sign, values.index(float(info.max)), infinity, nan)


def _from_bits(bits: Expr) -> Expr:
    return build.make(Op.BITCAST, F32, bits)


def e4m3_as_half(pattern: Expr) -> Expr:
    """The float16 that is 1/256 of an e4m3fn, subnormals included.

    Sign-extended and shifted up by 7, the code has its sign in bit 15, a copy of it in bit 14, and
    its exponent and mantissa where a float16 has them. Bit 14 must be 0, or 1 for a NaN. Adding one
    last place changes that bit only if the seven below it are all ones, which is the NaN. So the
    XOR of the bit before and after is what it must be.
    """
    moved = op(Op.MUL, cast(cast(pattern, I8), I16), 1 << 7)
    after = op(Op.AND, op(Op.ADD, moved, 1 << 7), 1 << 14)
    return build.make(Op.BITCAST, F16, op(Op.XOR, moved, after))


def decode(pattern: Expr, dtype: DType) -> Expr:
    """The float32 value of a bit pattern."""
    if dtype == E4M3:
        return op(Op.MUL, cast(e4m3_as_half(pattern), F32), 256)
    if dtype == E5M2:  # It is the upper byte of a float16.
        return cast(build.make(Op.BITCAST, F16, op(Op.SHL, cast(pattern, U16), 8)), F32)
    fmt, code = _encoding_of(dtype), cast(pattern, I32)
    if not fmt.sign:
        power = _from_bits(op(Op.MAX, op(Op.SHL, code, 23), 1 << 22))
        return select(op(Op.EQ, code, 255), const(math.nan, F32), power)
    magnitude = op(Op.AND, code, fmt.sign - 1)
    shifted = op(Op.SHL, magnitude, 23 - fmt.mantissa)
    normal = _from_bits(op(Op.ADD, shifted, (126 + fmt.least_exponent) << 23))
    tiny = op(Op.MUL, cast(magnitude, F32), 2.0 ** (fmt.least_exponent - fmt.mantissa))
    value = select(op(Op.LT, magnitude, 1 << fmt.mantissa), tiny, normal)
    if fmt.infinity is not None:
        value = select(op(Op.EQ, magnitude, fmt.infinity), const(math.inf, F32), value)
    if fmt.nan is not None:
        if fmt.nan == fmt.sign:  # The only NaN has the pattern of minus zero.
            is_nan = op(Op.EQ, code, fmt.nan)
        else:
            is_nan = op(Op.LE, const(fmt.nan, I32), magnitude)
        value = select(is_nan, const(math.nan, F32), value)
    return select(op(Op.LT, code, fmt.sign), value, op(Op.NEG, value))


def encode(value: Expr, dtype: DType) -> Expr:
    """The bit pattern that is nearest to a value, with ties to even.

    A normal number drops the low bits of its float32, after adding just under half of the last
    place that stays, and one more if that place is odd. A subnormal counts its steps. What is too
    large becomes infinity, or failing that NaN, or failing that the largest number.

    For a format that is a bare exponent, the value is truncated, as MLIR's own lowering does.
    """
    fmt, value = _encoding_of(dtype), cast(value, F32)
    bits = build.make(Op.BITCAST, U32, value)
    if not fmt.sign:
        return cast(op(Op.AND, op(Op.SHR, bits, 23), 255), U8)
    size, dropped, least = op(Op.ABS, value), 23 - fmt.mantissa, 2.0**fmt.least_exponent
    wide = build.make(Op.BITCAST, U32, size)
    odd = op(Op.AND, op(Op.SHR, wide, dropped), 1)
    nearest = op(Op.SHR, op(Op.ADD, op(Op.ADD, wide, (1 << dropped - 1) - 1), odd), dropped)
    normal = op(Op.SUB, cast(nearest, I32), 126 + fmt.least_exponent << fmt.mantissa)
    is_tiny = op(Op.LT, size, least)
    steps = op(Op.MUL, select(is_tiny, size, const(0, F32)), (1 << fmt.mantissa) / least)
    magnitude = select(is_tiny, cast(op(Op.RINT, steps), I32), normal)
    overflow = next(x for x in (fmt.infinity, fmt.nan, fmt.largest) if x is not None)
    magnitude = op(Op.MIN, magnitude, overflow)
    if (nan := int(np.array(math.nan, F32).astype(dtype).view(U8))) != overflow:
        magnitude = select(op(Op.NE, value, value), const(nan, I32), magnitude)
    sign = op(Op.MUL, cast(op(Op.SHR, bits, 31), I32), fmt.sign)
    if fmt.nan == fmt.sign:  # There is no minus zero.
        sign = select(op(Op.EQ, magnitude, 0), magnitude, sign)
    return cast(op(Op.OR, magnitude, sign), U8)


def saturated_e4m3(value: Expr) -> Expr:
    return encode(op(Op.MAX, op(Op.MIN, value, LARGEST_E4M3), -LARGEST_E4M3), E4M3)


def value_behind(e: Expr) -> Expr | None:
    """The float32 of which `e` is the `saturated_e4m3`, which some processors have built in."""
    if e.op is not Op.CAST or e.dtype != U8:
        return None
    values = postorder(e.args, lambda x: () if x.dtype == F32 and x.op is Op.MIN else x.args)
    capped = (x.args[0] for x in values if x.op is Op.MIN and x.args[1].value == LARGEST_E4M3)
    return next((x for x in capped if x.dtype == F32 and saturated_e4m3(x) is e), None)


def byte_behind(e: Expr) -> Expr | None:
    """The byte that `e` decodes, if `e` is a 16-bit float whose bits a formula makes of one."""
    if e.op is not Op.BITCAST or not is_half(e.dtype):
        return None

    def decides(byte: Expr) -> bool:
        above = postorder(e.args, lambda x: () if x is byte else x.args)
        return all(x is byte or x.args or x.op is Op.CONST for x in above)

    values = postorder(e.args, lambda x: x.args)
    return next((x for x in values if 0 < x.bounds[1] - x.bounds[0] < 256 and decides(x)), None)
