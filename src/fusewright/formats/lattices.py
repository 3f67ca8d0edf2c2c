"""GGUF's IQ1, IQ2 and IQ3 formats, whose keys each pick a run of 4 or 8 weights from a grid.

IQ2 and IQ3 grids hold magnitudes, and each 8 weights have a byte of signs. IQ1's grid holds -1, 0
and 1, and a bit moves a whole run up or down by 1/8. Each block has a float16 scale, and each 16
or 32 weights have a small factor for it.
"""

from __future__ import annotations

from fusewright.formats.bits import fields, merged, pack_fields, runs
from fusewright.formats.define import f16, u8, u16, u32, weight_format
from fusewright.formats.grids import grid
from fusewright.ir.dtypes import F16, F32, I32, U16, U32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import repeat, take
from fusewright.tensor.core import Tensor

_ODD_NIBBLES = 0x6996
"""Bit n says whether the nibble n has an odd number of ones."""


def _entries(name: str, keys: Tensor) -> Tensor:
    return merged(take(grid(name), keys, axis=0)).astype(F32)


def _keys(low: Tensor, high: Tensor) -> Tensor:
    return low.astype(I32) | high.astype(I32) << 8


def _signs(bytes: Tensor) -> Tensor:
    """For each bit, -1 if it is set and else 1."""
    return 1 - 2 * merged(fields(bytes, 1)[..., :8]).astype(F32)


def _even_signs(seven: Tensor) -> Tensor:
    """Eight signs from seven bits. The last makes the number of minus signs even."""
    seven = seven.astype(U32)
    return _signs(seven | _ODD_NIBBLES << 7 >> ((seven ^ seven >> 4) & 15) & 128)


def _spread(per_group: Tensor) -> Tensor:
    return repeat(per_group, 256 // per_group.shape[-1], axis=-1)


def _odd(scale: Tensor, factors: Tensor) -> Tensor:
    """Each weight's scale. A factor f stands for 2f + 1."""
    return _spread(scale.astype(F32) * (2 * factors.astype(F32) + 1))


def _signs_and_scales(words: Tensor, scale: Tensor) -> Tensor:
    """A word serves 32 weights. It has four times 7 bits of signs, and then a factor."""
    return _even_signs(merged(fields(words, 7))) * _odd(scale, words >> 28)


@weight_format(values_per_block=256)
class IQ2_XXS:
    scale = f16[1]
    pairs = u8[64]
    """For each 32 weights, 4 keys and then a word of signs."""

    def decode(self) -> Tensor:
        pairs = runs(self.pairs, 8)
        words = pack_fields(pairs[..., 4:], 8, U32)
        entries = _entries("IQ2_XXS", merged(pairs[..., :4]))
        return entries * _signs_and_scales(words, self.scale.astype(F32) / 8)


@weight_format(values_per_block=256)
class IQ2_XS:
    scale = f16[1]
    codes = u16[32]
    """A key of 9 bits, and 7 bits of signs."""
    factors = u8[8]

    def decode(self) -> Tensor:
        values = _entries("IQ2_XS", self.codes & 511) * _even_signs(self.codes >> 9)
        return values * _odd(self.scale.astype(F32) / 8, merged(fields(self.factors, 4)))


@weight_format(values_per_block=256)
class IQ2_S:
    scale = f16[1]
    low = u8[32]
    signs = u8[32]
    high = u8[8]
    factors = u8[8]

    def decode(self) -> Tensor:
        keys = _keys(self.low, merged(fields(self.high, 2)))
        scales = _odd(self.scale.astype(F32) / 8, merged(fields(self.factors, 4)))
        return _entries("IQ2_S", keys) * _signs(self.signs) * scales


@weight_format(values_per_block=256)
class IQ3_XXS:
    scale = f16[1]
    keys = u8[64]
    words = u32[8]

    def decode(self) -> Tensor:
        entries = _entries("IQ3_XXS", self.keys)
        return entries * _signs_and_scales(self.words, self.scale.astype(F32) / 4)


@weight_format(values_per_block=256)
class IQ3_S:
    scale = f16[1]
    low = u8[64]
    high = u8[8]
    signs = u8[32]
    factors = u8[4]

    def decode(self) -> Tensor:
        keys = _keys(self.low, merged(fields(self.high, 1)))
        scales = _odd(self.scale, merged(fields(self.factors, 4)))
        return _entries("IQ3_S", keys) * _signs(self.signs) * scales


def _moved(keys: Tensor, down: Tensor) -> Tensor:
    return _entries("IQ1_S", keys) + _spread(0.125 - 0.25 * down.astype(F32))


@weight_format(values_per_block=256)
class IQ1_S:
    scale = f16[1]
    low = u8[32]
    words = u16[8]
    """For each 32 weights, the high 3 bits of 4 keys, a factor, and the bit that moves them."""

    def decode(self) -> Tensor:
        keys = _keys(self.low, merged(fields(self.words, 3)[..., :4]))
        return _moved(keys, self.words >> 15) * _odd(self.scale, self.words >> 12 & 7)


@weight_format(values_per_block=256)
class IQ1_M:
    low = u8[32]
    high = u8[16]
    """A nibble for each run: the high 3 bits of its key, and the bit that moves it."""
    words = u16[4]
    """Four factors of 3 bits, and a nibble of the block's scale."""

    def decode(self) -> Tensor:
        scale = fn.bitcast(pack_fields(self.words >> 12, 4, U16), F16)[..., None]
        nibbles, factors = merged(fields(self.high, 4)), merged(fields(self.words, 3)[..., :4])
        return _moved(_keys(self.low, nibbles & 7), nibbles >> 3) * _odd(scale, factors)
