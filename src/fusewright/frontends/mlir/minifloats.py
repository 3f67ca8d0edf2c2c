"""Floats of 8 bits and fewer, to and from float32, as arithmetic on their bit patterns."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusewright.frontends.mlir.types import Scalar
from fusewright.ir import build
from fusewright.ir.build import cast, const, op, select
from fusewright.ir.dtypes import F32, I32, U8
from fusewright.ir.expr import Expr


class _Format(NamedTuple):
    mantissa: int
    least_exponent: int
    sign: int
    """The sign bit, or 0 if the format is a bare exponent."""
    largest: int
    infinity: int | None
    nan: int | None
    """These three are patterns."""


@cache
def _format(type: Scalar) -> _Format:
    info = ml_dtypes.finfo(np.dtype(type.faces[0]))
    values = np.arange(1 << type.bits, dtype=U8).view(type.faces[0]).astype(F32).tolist()
    sign = 1 << type.bits - 1 if min(values) < 0 else 0
    infinity = values.index(math.inf) if math.inf in values else None
    nan = next((code for code, value in enumerate(values) if math.isnan(value)), None)
    return _Format(info.nmant, info.minexp, sign, values.index(float(info.max)), infinity, nan)


def _from_bits(bits: Expr) -> Expr:
    return build.make("bitcast", F32, bits)


def decode(pattern: Expr, type: Scalar) -> Expr:
    form, code = _format(type), cast(pattern, I32)
    if not form.sign:
        power = _from_bits(op("max", op("shl", code, 23), 1 << 22))
        return select(op("eq", code, 255), const(math.nan, F32), power)
    size = op("and", code, form.sign - 1)
    shifted = op("shl", size, 23 - form.mantissa)
    normal = _from_bits(op("add", shifted, (126 + form.least_exponent) << 23))
    tiny = op("mul", cast(size, F32), 2.0 ** (form.least_exponent - form.mantissa))
    value = select(op("lt", size, 1 << form.mantissa), tiny, normal)
    if form.infinity is not None:
        value = select(op("eq", size, form.infinity), const(math.inf, F32), value)
    if form.nan is not None:
        is_nan = (
            op("eq", code, form.nan)
            if form.nan == form.sign
            else op("le", const(form.nan, I32), size)
        )
        value = select(is_nan, const(math.nan, F32), value)
    return select(op("lt", code, form.sign), value, op("neg", value))


def encode(value: Expr, type: Scalar) -> Expr:
    """To the nearest, and ties to even. A bare exponent is cut off, as MLIR's lowering does."""
    form, value = _format(type), cast(value, F32)
    bits = build.make("bitcast", I32, value)
    exponent = op("and", op("shr", bits, 23), 255)
    if not form.sign:
        return cast(exponent, U8)
    exponent = op("min", op("max", exponent, 127 + form.least_exponent), 200)
    unit = _from_bits(op("shl", op("sub", const(254 + form.mantissa, I32), exponent), 23))
    steps = op("min", op("rint", op("mul", op("abs", value), unit)), 1024)
    binade = op("shl", op("sub", exponent, 127 + form.least_exponent), form.mantissa)
    size = op("add", cast(select(op("ne", value, value), const(0, F32), steps), I32), binade)
    overflow = next(x for x in (form.infinity, form.nan, form.largest) if x is not None)
    size = select(op("le", size, form.largest), size, const(overflow, I32))
    negative = op("lt", bits, 0)
    if form.nan == form.sign:
        negative = op("and", negative, op("ne", size, 0))
    code = select(negative, op("or", size, form.sign), size)
    return cast(select(op("ne", value, value), const(form.nan or 0, I32), code), U8)
