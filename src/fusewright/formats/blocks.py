"""GGUF's block formats. In a block of 32 nibbles, byte j holds values j and j + 16."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from fusewright.formats.bits import fields, merged, pack_fields, pack_planes, planes, runs
from fusewright.formats.define import f16, i8, u8, u32, weight_format
from fusewright.formats.minifloats import doubled_e2m1, halved_e8m0, halved_ue4m3
from fusewright.formats.search import (
    Levels,
    best_range,
    best_scale,
    emphasis,
    inverse,
    stored,
    two_level_ranges,
    two_level_scales,
)
from fusewright.ir.dtypes import E4M3, F16, F32, I8, I32, U8, U32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import arange, concat, repeat, take, take_along_axis, tile
from fusewright.tensor.core import Tensor

Fields: TypeAlias = tuple[Tensor, ...]

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_POWERS = np.repeat(3 ** np.r_[0:5, 0:5, 0:4], [8] * 5 + [4] * 5 + [1] * 4).astype(U32)
"""For each 4 weights of TQ1_0, what brings their digits to the top of their bytes."""


def _five_bits(low: Tensor, high: Tensor) -> Tensor:
    """32 codes, from their low nibbles and a fifth bit for each."""
    return planes(low, 4) | merged(fields(high, 1)) << 4


def _in_five_bits(codes: Tensor) -> Fields:
    return pack_fields(runs(codes >> 4, 8), 1, U8), pack_planes(codes & 15, 4)


def _exact_inverse(scale: Tensor) -> Tensor:
    return fn.where(scale == 0, 0, 1 / scale)


def _centered(bits: int) -> Levels:
    return Levels(range(-(1 << bits - 1), 1 << bits - 1))


def _scaled(values: Tensor, importance: Tensor | None, levels: Levels) -> Fields:
    """A block's searched scale, and its codes."""
    scale = stored(best_scale(values, emphasis(values, importance), levels))
    return scale, levels.code(values * inverse(scale))


def _ranged(values: Tensor, importance: Tensor | None, top: int) -> Fields:
    """A block's searched scale and least value, and its codes."""
    scale, least = map(stored, best_range(values, emphasis(values, importance), top, False))
    return scale, least, Levels(range(top + 1)).code((values - least) * inverse(scale))


def _groups(values: Tensor, importance: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    groups = runs(values, size)
    return groups, emphasis(groups, None if importance is None else runs(importance, size))


def _scaled_groups(
    values: Tensor, importance: Tensor | None, size: int, levels: Levels, most: int
) -> Fields:
    """A super-block's scale, its groups' signed factors, and its codes."""
    groups, weights = _groups(values, importance, size)
    scale, factors = two_level_scales(groups, weights, levels, most)
    codes = levels.code(groups * inverse(factors * scale[..., None]))
    return scale, factors[..., 0].astype(I32), merged(codes)


def _ranged_groups(
    values: Tensor, importance: Tensor | None, size: int, top: int, most: int
) -> Fields:
    """A super-block's scale and least value, its groups' factors for each, and its codes."""
    groups, weights = _groups(values, importance, size)
    scale, least, up, down = two_level_ranges(groups, weights, top, most)
    steps = (groups + down * least[..., None]) * inverse(up * scale[..., None])
    factors = (x[..., 0].astype(I32) for x in (up, down))
    return scale, least, *factors, merged(Levels(range(top + 1)).code(steps))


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
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        """Without `importance`, the value of greatest magnitude becomes -8, whatever its sign."""
        if importance is not None:
            scale, codes = _scaled(values, importance, _centered(4))
            return scale, pack_planes(codes, 4)
        scale = take_along_axis(values, abs(values).argmax(-1, keepdims=True)) / -8
        # This is `values / scale + 8.5`. Ties need the product rounded before the sum, so an exact
        # `* 4` stands between them, and only that could be contracted into an FMA.
        codes = fn.minimum(((values * _exact_inverse(scale) * 4 + 34) * 0.25).astype(I32), 15)
        return fn.round_to(scale, F16), pack_planes(codes, 4)


@weight_format(values_per_block=32)
class Q4_1:
    scale = f16[1]
    least = f16[1]
    codes = u8[16]

    def decode(self) -> Tensor:
        return planes(self.codes, 4).astype(F32) * self.scale + self.least

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, least, codes = _ranged(values, importance, 15)
        return scale, least, pack_planes(codes, 4)


@weight_format(values_per_block=32)
class Q5_0:
    scale = f16[1]
    high = u8[4]
    low = u8[16]

    def decode(self) -> Tensor:
        return (_five_bits(self.low, self.high).astype(F32) - 16) * self.scale

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, codes = _scaled(values, importance, _centered(5))
        return scale, *_in_five_bits(codes)


@weight_format(values_per_block=32)
class Q5_1:
    scale = f16[1]
    least = f16[1]
    high = u8[4]
    low = u8[16]

    def decode(self) -> Tensor:
        return _five_bits(self.low, self.high).astype(F32) * self.scale + self.least

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, least, codes = _ranged(values, importance, 31)
        return scale, least, *_in_five_bits(codes)


@weight_format(values_per_block=32)
class Q8_0:
    scale = f16[1]
    codes = i8[32]

    def decode(self) -> Tensor:
        return self.codes.astype(F32) * self.scale

    @staticmethod
    def encode(values: Tensor) -> Fields:
        """The greatest magnitude becomes 127. Ties round away from zero."""
        scale = abs(values).max(-1, keepdims=True) / 127
        size = abs(values * _exact_inverse(scale))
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


def _in_two_bits(codes: Tensor) -> Tensor:
    return merged(pack_planes(runs(codes, 128), 2))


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

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, least, up, down, codes = _ranged_groups(values, importance, 16, 3, 15)
        return up | down << 4, _in_two_bits(codes), scale, least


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

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, factors, codes = _scaled_groups(values, importance, 16, _centered(3), 32)
        low, high = pack_planes(factors + 32 & 15, 4), pack_planes(factors + 32 >> 4, 2)
        return pack_planes(codes >> 2, 1), _in_two_bits(codes & 3), low, high, scale


def _scale_sub_blocks(codes: Tensor, scale: Tensor, least: Tensor, packed: Tensor) -> Tensor:
    """A K-quant's values. Each 32 codes have a 6-bit factor for `scale` and one for `least`.

    The 16 factors fill 12 bytes. Those of the first four sub-blocks are the low 6 bits of bytes 0
    to 7. The others take a nibble of bytes 8 to 11, and the top 2 bits of bytes 0 to 7.
    """
    first, last = runs(packed[..., :8], 4), runs(planes(packed[..., 8:], 4), 4)
    factors = concat([first & 63, last | first >> 6 << 4], axis=-1).astype(F32)
    scales, leasts = scale * factors[..., 0, :], least * factors[..., 1, :]
    return merged(runs(codes, 32).astype(F32) * scales[..., None] - leasts[..., None])


def _in_six_bits(up: Tensor, down: Tensor) -> Tensor:
    """The 12 bytes that `_scale_sub_blocks` reads."""
    first = [x[..., :4] | x[..., 4:] >> 4 << 6 for x in (up, down)]
    return concat([*first, up[..., 4:] & 15 | (down[..., 4:] & 15) << 4], axis=-1)


@weight_format(values_per_block=256)
class Q4_K:
    scale = f16[1]
    least = f16[1]
    factors = u8[12]
    codes = u8[128]

    def decode(self) -> Tensor:
        codes = merged(planes(runs(self.codes, 32), 4))
        return _scale_sub_blocks(codes, self.scale, self.least, self.factors)

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, least, up, down, codes = _ranged_groups(values, importance, 32, 15, 63)
        return scale, least, _in_six_bits(up, down), merged(pack_planes(runs(codes, 64), 4))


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

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, least, up, down, codes = _ranged_groups(values, importance, 32, 31, 63)
        low = merged(pack_planes(runs(codes & 15, 64), 4))
        return scale, least, _in_six_bits(up, down), pack_planes(codes >> 4, 1), low


@weight_format(values_per_block=256)
class Q6_K:
    low = u8[128]
    high = u8[64]
    factors = i8[16]
    scale = f16[1]

    def decode(self) -> Tensor:
        codes = merged(planes(runs(self.low, 64), 4) | planes(runs(self.high, 32), 2) << 4)
        return (codes.astype(F32) - 32) * _by_groups(self.scale * self.factors.astype(F32), 16)

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, factors, codes = _scaled_groups(values, importance, 16, _centered(6), 128)
        low = merged(pack_planes(runs(codes & 15, 128), 4))
        return low, _in_two_bits(codes >> 4), factors, scale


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

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, codes = _scaled(values, importance, Levels(_NONLINEAR))
        return scale, pack_planes(codes, 4)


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

    @staticmethod
    def encode(values: Tensor, importance: Tensor | None = None) -> Fields:
        scale, factors, codes = _scaled_groups(values, importance, 32, Levels(_NONLINEAR), 32)
        high = pack_fields(runs(factors + 32 >> 4, 4), 2, U8)
        low = pack_fields(runs(factors + 32 & 15, 2), 4, U8)
        return scale, high, low, merged(pack_planes(runs(codes, 32), 4))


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
