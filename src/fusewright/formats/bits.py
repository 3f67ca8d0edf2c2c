"""Tensor code for packing and unpacking along the last axis. Everything is little-endian."""

from __future__ import annotations

import math

from fusewright.ir import dtypes
from fusewright.ir.dtypes import U8, DType
from fusewright.tensor.arrange import arange, concat, zeros
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import bitcast
from fusewright.tensor.sizes import Dim


def _unsigned(dtype: DType) -> DType:
    return dtypes.as_dtype(f"uint{dtypes.bits(dtype)}")


def agree(*sizes: Dim) -> bool:
    """Whether the sizes that are fixed are all equal. Broadcasting alone would let a 1 pass."""
    return len({size for size in sizes if isinstance(size, int)}) < 2


def merged(x: Tensor, axes: int = 2) -> Tensor:
    """`x` with its last axes reshaped into one."""
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def runs(x: Tensor, length: int) -> Tensor:
    """`x` with its last axis cut into runs: [..., n] becomes [..., n / length, length]."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // length, length)


def padded_runs(x: Tensor, length: int) -> Tensor:
    """Like `runs`, with zeros to fill the last run."""
    missing = (x.shape[-1] + length - 1) // length * length - x.shape[-1]
    return runs(concat([x, zeros((*x.shape[:-1], missing), x.dtype)], axis=-1), length)


def fields(words: Tensor, bits: int) -> Tensor:
    """Each word's bit fields, lowest first, along a new last axis. Bits left over are dropped.

    The bytes `[0x21, 0x43]` at 4 bits give `[[1, 2], [3, 4]]`.
    """
    words = bitcast(words, _unsigned(words.dtype))
    shifts = arange(0, dtypes.bits(words.dtype) - bits + 1, bits, dtype=words.dtype)
    return (words[..., None] >> shifts) & (1 << bits) - 1


def planes(words: Tensor, bits: int) -> Tensor:
    """The lowest field of every word, then the next of every word, and so on.

    The bytes `[0x21, 0x43]` at 4 bits give `[1, 3, 2, 4]`.
    """
    return merged(fields(words, bits).mT)


def bitstream(words: Tensor, bits: int) -> Tensor:
    """The codes of 32-bit words that are read as one string of bits, so a code may span two."""
    if 32 % bits == 0:
        return merged(fields(words, bits))
    words, start = bitcast(words, dtypes.U32), arange(words.shape[-1] * 32 // bits) * bits
    shift = (start % 32).astype(dtypes.U32)
    low, high = words[..., start // 32], words[..., (start + bits - 1) // 32]
    return (low >> shift | high << 1 << 31 - shift) & (1 << bits) - 1


def pack_fields(codes: Tensor, bits: int, dtype: DType) -> Tensor:
    """The inverse of `fields`: one word from the codes along the last axis."""
    word = codes[..., 0].astype(dtype)
    for i in range(1, codes.shape[-1]):
        word |= codes[..., i].astype(dtype) << i * bits
    return word


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `planes`, for bytes."""
    return pack_fields(runs(codes, codes.shape[-1] * bits // 8).mT, bits, U8)


def from_bytes(data: Tensor, dtype: DType) -> Tensor:
    return bitcast(pack_fields(runs(data, dtype.itemsize), 8, _unsigned(dtype)), dtype)


def to_bytes(values: Tensor) -> Tensor:
    return merged(fields(values, 8)).astype(U8)
