"""GGUF's block formats. In a block of 32 nibbles, byte j holds values j and j + 16."""

from __future__ import annotations

import numpy as np

from fusewright.formats.bits import fields, merged, pack_fields, planes, runs
from fusewright.formats.define import f16, i8, u8, u32, weight_format
from fusewright.formats.minifloats import doubled_e2m1, halved_e8m0, halved_ue4m3
from fusewright.ir.dtypes import E4M3, F16, F32, I8, I32, U8, U32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import arange, concat, repeat, take, take_along_axis, tile
from fusewright.tensor.core import Tensor

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_POWERS = np.repeat(3 ** np.r_[0:5, 0:5, 0:4], [8] * 5 + [4] * 5 + [1] * 4).astype(U32)
"""For each 4 weights of TQ1_0, what brings their digits to the top of their bytes."""


def _five_bits(low: Tensor, high: Tensor) -> Tensor:
    """32 codes, from their low nibbles and a fifth bit for each."""
    return planes(low, 4) | merged(fields(high, 1)) << 4


def _inverse(scale: Tensor) -> Tensor:
    return fn.where(scale == 0, 0, 1 / scale)


def _by_groups(scales: Tensor, size: int) -> Tensor:
    return repeat(scales, size, axis=-1)


@weight_format(values_per_block=128)
class Q1_0:
    scale = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return (merged(fields(self.codes, 1)).astype(F32) * 2 - 1) * self.scale


@weight_format(values_per_block=64)
class Q2_0:
    scale = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return (merged(fields(self.codes, 2)).astype(F32) - 1) * self.scale


@weight_format(values_per_block=32)
class Q4_0:
    scale = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return (planes(self.codes, 4).astype(F32) - 8) * self.scale

    @staticmethod
    def encode(values: Tensor) -> tuple[Tensor, Tensor]:
        """The value of greatest magnitude becomes -8, whatever its sign."""
        scale = take_along_axis(values, abs(values).argmax(-1, keepdims=True)) / -8
        # This is `values / scale + 8.5`. Ties need the product rounded before the sum, so an exact
        # `* 4` stands between them, and only that could be contracted into an FMA.
        codes = fn.minimum(((values * _inverse(scale) * 4 + 34) * 0.25).astype(I32), 15)
        return fn.round_to(scale, F16), pack_fields(runs(codes, 16).mT, 4, U8)


@weight_format(values_per_block=32)
class Q4_1:
    scale = f16[1]
    least = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return planes(self.codes, 4).astype(F32) * self.scale + self.least


@weight_format(values_per_block=32)
class Q5_0:
    scale = f16[1]
    high = u8[4]
    low = u8[16]

    def decode(self) -> Tensor:
        return (_five_bits(self.low, self.high).astype(F32) - 16) * self.scale


@weight_format(values_per_block=32)
class Q5_1:
    scale = f16[1]
    least = f16[1]
    high = u8[4]
    low = u8[16]

    def decode(self) -> Tensor:
        return _five_bits(self.low, self.high).astype(F32) * self.scale + self.least


@weight_format(values_per_block=32)
class Q8_0:
    scale = f16[1]
    codes = i8[32]

    def decode(self) -> Tensor:
        return self.codes.astype(F32) * self.scale

    @staticmethod
    def encode(values: Tensor) -> tuple[Tensor, Tensor]:
        """The greatest magnitude becomes 127. Ties round away from zero."""
        scale = abs(values).max(-1, keepdims=True) / 127
        size = abs(values * _inverse(scale))
        whole = fn.floor(size) + fn.floor(2 * (size - fn.floor(size)))
        return fn.round_to(scale, F16), (fn.sign(values) * whole).astype(I8)


@weight_format(values_per_block=1)
class F8_E4M3:
    code = u8[1]

    def decode(self) -> Tensor:
        return fn.bitcast(self.code, E4M3).astype(F32)


def _two_bits(codes: Tensor) -> Tensor:
    """256 codes. Each 32 bytes hold 128 of them, as four planes."""
    return merged(planes(runs(codes, 32), 2))


@weight_format(values_per_block=256)
class Q2_K:
    factors = u8[16]
    """For each 16 codes, a nibble that multiplies `scale` and one that multiplies `least`."""
    codes = u8[64]
    scale = f16[1]
    least = f16[1]

    def decode(self) -> Tensor:
        scales = _by_groups(self.scale * (self.factors & 15).astype(F32), 16)
        leasts = _by_groups(self.least * (self.factors >> 4).astype(F32), 16)
        return _two_bits(self.codes).astype(F32) * scales - leasts


@weight_format(values_per_block=256)
class Q3_K:
    high = u8[32]
    low = u8[64]
    low_factors = u8[8]
    high_factors = u8[4]
    scale = f16[1]

    def decode(self) -> Tensor:
        codes = _two_bits(self.low) | planes(self.high, 1) << 2
        factors = planes(self.low_factors, 4) | planes(self.high_factors, 2) << 4
        return (codes.astype(F32) - 4) * _by_groups(self.scale * (factors.astype(F32) - 32), 16)


def _scale_sub_blocks(codes: Tensor, scale: Tensor, least: Tensor, packed: Tensor) -> Tensor:
    """A K-quant's values. Each 32 codes have a 6-bit factor for `scale` and one for `least`.

    The 16 factors fill 12 bytes. Those of the first four sub-blocks are the low 6 bits of bytes 0
    to 7. The others take a nibble of bytes 8 to 11, and the top 2 bits of bytes 0 to 7.
    """
    first, last = runs(packed[..., :8], 4), runs(planes(packed[..., 8:], 4), 4)
    factors = concat([first & 63, last | first >> 6 << 4], axis=-1).astype(F32)
    scales, leasts = scale * factors[..., 0, :], least * factors[..., 1, :]
    return merged(runs(codes, 32).astype(F32) * scales[..., None] - leasts[..., None])


@weight_format(values_per_block=256)
class Q4_K:
    scale = f16[1]
    least = f16[1]
    factors = u8[12]
    codes = u8[128]

    def decode(self) -> Tensor:
        codes = merged(planes(runs(self.codes, 32), 4))
        return _scale_sub_blocks(codes, self.scale, self.least, self.factors)


@weight_format(values_per_block=256)
class Q5_K:
    scale = f16[1]
    least = f16[1]
    factors = u8[12]
    high = u8[32]
    low = u8[128]

    def decode(self) -> Tensor:
        codes = merged(planes(runs(self.low, 32), 4)) | planes(self.high, 1) << 4
        return _scale_sub_blocks(codes, self.scale, self.least, self.factors)


@weight_format(values_per_block=256)
class Q6_K:
    low = u8[128]
    high = u8[64]
    factors = i8[16]
    scale = f16[1]

    def decode(self) -> Tensor:
        codes = merged(planes(runs(self.low, 64), 4) | planes(runs(self.high, 32), 2) << 4)
        return (codes.astype(F32) - 32) * _by_groups(self.scale * self.factors.astype(F32), 16)


@weight_format(values_per_block=256)
class TQ1_0:
    """A byte is a fraction of 256 in base 3, and tripling it moves the next digit out of it.

    200 / 256 is 0.2100..., since 200 * 3 = 2 * 256 + 88 and 88 * 3 = 1 * 256 + 8. Each of the three
    fields gives the first digit of all its bytes, then the second, and so on.
    """

    first = u32[8]
    second = u32[4]
    last = u32[1]
    scale = f16[1]

    def decode(self) -> Tensor:
        """A word gives four neighbours at a time, as two pairs with 16 bits each to grow in."""
        quad, pairs = arange(64), 0x00FF00FF
        later = fn.where(quad < 60, tile(self.second, 16), self.last)
        words = fn.where(quad < 40, tile(self.first, 8), later)
        even, odd = ((((x & pairs) * _POWERS) & pairs) * 3 for x in (words, words >> 8))
        digits = even >> 8 & 0x00030003 | odd & 0x03000300
        codes = merged(digits[..., None] >> arange(0, 32, 8, dtype=U32) & 3)
        return (codes.astype(F32) - 1) * self.scale


@weight_format(values_per_block=256)
class TQ2_0:
    codes = u8[64]
    scale = f16[1]

    def decode(self) -> Tensor:
        return (_two_bits(self.codes).astype(F32) - 1) * self.scale


def _nonlinear(nibbles: Tensor) -> Tensor:
    return take(np.array(_NONLINEAR, F32), nibbles)


@weight_format(values_per_block=32)
class IQ4_NL:
    scale = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return _nonlinear(planes(self.codes, 4)) * self.scale


@weight_format(values_per_block=256)
class IQ4_XS:
    scale = f16[1]
    high_factors = u8[2]
    low_factors = u8[4]
    codes = u8[128]

    def decode(self) -> Tensor:
        factors = merged(fields(self.low_factors, 4)) | merged(fields(self.high_factors, 2)) << 4
        scales = _by_groups(self.scale * (factors.astype(F32) - 32), 32)
        return _nonlinear(merged(planes(runs(self.codes, 16), 4))) * scales


@weight_format(values_per_block=32)
class MXFP4:
    exponent = u8[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return doubled_e2m1(planes(self.codes, 4)) * halved_e8m0(self.exponent)


@weight_format(values_per_block=64)
class NVFP4:
    scales = u8[4]
    codes = u8[32]

    def decode(self) -> Tensor:
        values = doubled_e2m1(merged(planes(runs(self.codes, 8), 4)))
        return values * _by_groups(halved_ue4m3(self.scales), 16)
