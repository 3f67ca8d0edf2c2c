"""Dequantizing two codes at a time, into the registers that tensor cores read.

The halves of a word hold neighbouring codes (see `triton/layouts.py`). A code that is masked into
the mantissa of the right power of two adds itself to that power. Take float16, and the code 9 at
bit 4 with a zero of 7. Bit 4 counts in ones beside 64, or 0x5400, so `half & 0x00F0 | 0x5400` is
73. Subtracting 64 + 7 leaves 2 exactly, and a multiply-add applies the scale and the bias. A pair
takes three instructions, and no conversion.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes

from fusewright.backends.cuda.kernels.builder import CudaBuilder
from fusewright.backends.triton import pairs
from fusewright.ir import build, dtypes
from fusewright.ir.build import const, op
from fusewright.ir.dtypes import F32, U32, DType
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Weight


@dataclass(frozen=True)
class Codes:
    """Two weights, as `(code - zero) * scale + bias`. Masked, a half reads as `power + code`."""

    word: Expr
    mask: int
    power: int
    zero: Expr
    scale: Expr
    bias: Expr
    dtype: DType


@dataclass(frozen=True)
class Floats:
    """Two weights of any other kind, each by its own formula."""

    low: Expr
    high: Expr


Pair: TypeAlias = Codes | Floats


def pair_at(weight: Weight, low: Rewriter, high: Rewriter, dtype: DType) -> Pair:
    """How to get the weights at two neighbouring steps of depth."""
    affine, room = weight.affine, ml_dtypes.finfo(dtype).nmant
    if affine and affine.field and affine.field.bits <= room and affine.group % 2 == 0:
        is_exact = max(map(abs, affine.zero.bounds)) <= 1 << room
        if is_exact and (found := pairs.halves(affine.field, low, high)):
            word, shift = pairs.lowered(*found, affine.field.bits, room)
            mask, power = (1 << affine.field.bits) - 1 << shift, 1 << room - shift
            zero, bias = map(low, pairs.centred(affine, affine.field.bits))
            return Codes(word, mask * pairs.BOTH, power, zero, low(affine.scale), bias, dtype)
    return Floats(*(build.without_float_casts(at(weight.value)) for at in (low, high)))


def dequantized(k: CudaBuilder, pair: Pair, dtype: DType) -> str:
    """A word that holds both weights."""
    short = dtypes.SHORT_NAMES[dtype]
    if isinstance(pair, Floats):
        if word := _word_of(pair, dtype):
            return k.value(word)
        return k.variable("w", U32, f"pair_{short}({k.value(pair.low)}, {k.value(pair.high)})")

    def twice(role: str, term: Expr) -> str:
        if term.value is not None:  # Adding -0 changes nothing, so an FMA becomes a product.
            return hex(pairs.twice(term.value or -0.0, dtype))
        if half := _half_of(build.without_float_casts(term), dtype):
            text = f"{half[1]}_twice({k.value(half[0])})"
        else:
            text = f"pair_{short}({k.value(term)}, {k.value(term)})"
        return k.define((role, term), term.free, lambda: k.variable(role, U32, text))

    minus_zero = twice("zero_pair", op(Op.SUB, const(-pair.power, F32), pair.zero))
    centred = f"add_{short}({masked_codes(k, pair)}, {minus_zero})"
    terms = twice("scale_pair", pair.scale), twice("bias_pair", pair.bias)
    return k.variable("w", U32, f"fma_{short}({centred}, {', '.join(terms)})")


def masked_codes(k: CudaBuilder, pair: Codes) -> str:
    return f"and_or({k.value(pair.word)}, {pair.mask:#x}, {pairs.twice(pair.power, pair.dtype):#x})"


def element_of(word: Expr, shift: Expr, dtype: DType) -> Expr:
    """The element of an array that lies `shift` bits up in a word."""
    bits = build.cast(op(Op.SHR, word, shift), dtypes.as_dtype(f"uint{8 * dtype.itemsize}"))
    return bits if bits.dtype == dtype else build.make(Op.BITCAST, dtype, bits)


def _word_of(pair: Floats, dtype: DType) -> Expr | None:
    """The word whose halves are these two floats already, if there is one."""
    low, high = _half_of(pair.low, dtype), _half_of(pair.high, dtype)
    return low[0] if low and (low, high) == ((low[0], "low"), (low[0], "high")) else None


def _half_of(e: Expr, dtype: DType) -> tuple[Expr, str] | None:
    """The word of which a float is a half already, and which half."""
    word = e
    while word.op in (Op.BITCAST, Op.CAST):
        word = word.args[0]
    shift = 16 if word.op is Op.SHR and word.args[1].value == 16 else 0
    word = word.args[0] if shift else word
    is_half = word.dtype == U32 and element_of(word, const(shift, U32), dtype) is e
    return (word, "high" if shift else "low") if is_half else None
