"""Finds a format's codes by experiment, so that error feedback needs only `encode` and `decode`.

Flip one bit of some encoded weights, and decode them again. If exactly one weight has changed, the
bit belongs to that weight's code. All other bits are scales, and stay as the encoder made them.
Decoding with every code in turn then gives the levels. In a Q4_0 block, bits 16 to 19 change only
weight 0, and their 16 settings give 16 evenly spaced values.

A format of several arrays has no small block to try bit by bit. There, bit 0 is flipped in all the
bytes whose address has its lowest bit set, then in those with the next, and so on. The trials in
which a weight changes spell the address of its byte. The same is done for bits 1 to 7.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from fusewright.errors import Error
from fusewright.feedback.device import Device
from fusewright.formats.bits import from_bytes, merged, runs, to_bytes
from fusewright.formats.define import Format
from fusewright.formats.search import Levels
from fusewright.ir.dtypes import F32, I32, U8, Array, is_float
from fusewright.ir.evaluate import evaluate
from fusewright.tensor.arrange import concat, take
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import trace

MAX_BITS = 8
_BLOCKS = 4
"""How many random blocks are tried, since a flip may leave one value as it was."""


@dataclass(frozen=True, eq=False)
class Codes:
    """Where the codes lie in a *tile*, which is a block, or else all the arrays end to end."""

    format: Format
    places: Array
    """[weights, bits]: the position in the tile of each bit of each weight's code."""
    size: int
    """The bytes of a tile."""
    levels: Levels
    """The values that a weight may take, from 0 up, in units of its own step."""
    of_level: Array
    """The code that gives each level."""

    def decoded(self, parts: Sequence[Tensor], level: int) -> Tensor:
        """The matrix [K, N] in which every weight has this level."""
        bits = np.zeros(self.size * 8, U8)
        bits[self.places] = self.of_level[level] >> np.arange(self.places.shape[1]) & 1
        return self.format.decode(self._with(parts, np.packbits(bits, bitorder="little")))

    def replaced(self, parts: Sequence[Tensor], levels: Tensor) -> tuple[Tensor, ...]:
        """The arrays with their own scales, and with the codes of these levels, [N, K]."""
        count, width = self.places.shape
        owners, shifts = np.zeros(self.size * 8, I32), np.full(self.size * 8, MAX_BITS, I32)
        owners[self.places], shifts[self.places] = np.arange(count)[:, None], np.arange(width)
        codes = runs(levels, count) if self.format.values_per_block else merged(levels)
        if (self.of_level != np.arange(len(self.of_level))).any():
            codes = take(self.of_level, codes)
        bits = [(take(codes, owners[i::8], -1) >> shifts[i::8] & 1) << i for i in range(8)]
        return self._with(parts, sum(bits[1:], bits[0]).astype(U8))

    def _with(self, parts: Sequence[Tensor], code_bits: Tensor | Array) -> tuple[Tensor, ...]:
        is_scale = np.ones(self.size * 8, U8)
        is_scale[self.places] = 0
        kept = np.packbits(is_scale, bitorder="little")
        if self.format.values_per_block:
            return (merged(runs(parts[0], self.size) & kept | code_bits),)
        tile = concat([to_bytes(x.reshape(-1)) for x in parts]) & kept | code_bits
        ends = np.cumsum([0, *(math.prod(x.shape) * x.dtype.itemsize for x in parts)]).tolist()
        each = zip(parts, ends, ends[1:], strict=False)
        return tuple(from_bytes(tile[a:b], x.dtype).reshape(x.shape) for x, a, b in each)


@cache
def block_codes(format: Format) -> Codes:
    """Those of a block format. Its few blocks take the interpreter less time than a compile."""
    values = _random((_BLOCKS, format.values_per_block or 0))
    [tiles] = evaluate(trace(lambda x: format.encode(x.T), values), values)

    def decode(rows: Array) -> Array:
        flat = rows.reshape(-1, rows.shape[-1])
        found = evaluate(trace(lambda x: format.decode(x).T.astype(F32), flat), flat)
        return np.asarray(found).reshape(*rows.shape[:-1], -1)

    flips = np.packbits(np.eye(tiles.shape[1] * 8, dtype=U8), axis=1, bitorder="little")
    changed = _differ(decode(tiles ^ flips[:, None]), decode(tiles)).any(axis=1)
    bits, weights = np.nonzero(changed & (changed.sum(axis=1, keepdims=True) == 1))
    return _with_levels(format, _by_weight(format, weights, bits, values.shape[1]), tiles, decode)


def array_codes(device: Device, format: Format, depth: int, columns: int) -> Codes:
    """Those of a format of several arrays, for a matrix of this shape."""
    values = _random((depth, columns))
    parts = [*map(np.asarray, device(format.encode, "=", values))]
    ends = np.cumsum([x.nbytes for x in parts])
    tile = np.concatenate([x.reshape(-1).view(U8) for x in parts])

    def decode(tiles: Array) -> Array:
        each = zip(parts, np.split(tiles[0], ends[:-1]), strict=True)
        arrays = [data.copy().view(x.dtype).reshape(x.shape) for x, data in each]
        return np.asarray(device(_flat, ",".join("=" * len(arrays)), *arrays, format=format))

    def changes(addresses: Array, mask: int) -> Array:
        flipped = tile.copy()
        flipped[addresses] ^= mask
        return _differ(decode(flipped[None])[0], before[0])

    before, weights, bits = decode(tile[None]), [np.zeros(0, int)], [np.zeros(0, int)]
    for part, addresses in zip(parts, np.split(np.arange(len(tile)), ends[:-1]), strict=True):
        if is_float(part.dtype) or changes(addresses[:1], 1).sum() != 1:
            continue
        for bit in range(8):
            owners = np.flatnonzero(changes(addresses, 1 << bit))
            found = np.full(len(owners), addresses[0])
            for i in range((len(addresses) - 1).bit_length()):
                half = addresses[(addresses - addresses[0]) >> i & 1 == 1]
                found += changes(half, 1 << bit)[owners].astype(int) << i
            weights.append(owners)
            bits.append(np.minimum(found, addresses[-1]) * 8 + bit)
    places = _by_weight(format, np.concatenate(weights), np.concatenate(bits), before.size)
    return _with_levels(format, places, tile[None], decode)


def _flat(*parts: Tensor, format: Format) -> Tensor:
    return format.decode(parts).T.astype(F32).reshape(1, -1)


def _random(shape: tuple[int, int]) -> Array:
    return np.random.default_rng(0).standard_normal(shape, F32)


def _differ(a: Array, b: Array) -> Array:
    """By their bits, so that -0 differs from 0, and a NaN not from itself."""
    return np.asarray(np.ascontiguousarray(a).view(I32) != np.ascontiguousarray(b).view(I32))


def _not_affine(format: Format, reason: str) -> Error:
    return format.error(f"error feedback needs weights of `code * scale + offset`, but {reason}")


def _by_weight(format: Format, weights: Array, bits: Array, count: int) -> Array:
    widths = np.bincount(weights, minlength=count)
    if not 0 < widths.min() == widths.max() <= MAX_BITS:
        raise _not_affine(format, f"its weights do not each have 1 to {MAX_BITS} bits of their own")
    return np.asarray(bits[np.lexsort((bits, weights))].reshape(count, -1))


def _with_levels(
    format: Format, places: Array, tiles: Array, decode: Callable[[Array], Array]
) -> Codes:
    """Reads the levels off the first weight, and checks that all the others have them too."""
    width = places.shape[1]

    def values_of(codes: Array | int, tiles: Array = tiles) -> Array:
        bits = np.unpackbits(tiles, axis=1, bitorder="little")
        bits[:, places] = np.asarray(codes)[..., None] >> np.arange(width) & 1
        return decode(np.packbits(bits, axis=1, bitorder="little"))

    every = np.arange(1 << width).reshape(-1, 1 << width if format.values_per_block else 1, 1)
    first = np.concatenate([values_of(x, tiles[[0] * len(x)])[:, 0] for x in every], dtype=float)
    finite = np.flatnonzero(np.isfinite(first))
    sign = -1 if first[1] < first[0] else 1  # That of the scale, as far as it can be told.
    levels, where = np.unique(first[finite] * sign, return_index=True)
    if len(levels) < 2:
        raise _not_affine(format, "its codes all give one value")
    levels, of_level = (levels - levels[0]) / np.ptp(levels) * (len(levels) - 1), finite[where]
    if abs(levels - np.arange(len(levels))).max() < 0.25:  # As 16-bit floats hold even steps.
        levels = np.arange(len(levels))
    chosen = np.random.default_rng(0).integers(len(levels), size=(len(tiles), len(places)))
    low, high = values_of(of_level[0]), values_of(of_level[-1])
    errors = values_of(of_level[chosen]) - low - (high - low) * levels[chosen] / levels[-1]
    if not (abs(errors) <= (abs(low) + abs(high)) / 100).all():
        raise _not_affine(format, "its weights do not share one set of levels")
    return Codes(format, places, tiles.shape[1], Levels((*levels.tolist(),)), of_level.astype(I32))
