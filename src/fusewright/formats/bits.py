"""Tensor code for packing and unpacking along the last axis. Everything is little-endian."""

from __future__ import annotations

from fusewright.ir import dtypes
from fusewright.ir.dtypes import U8, DType
from fusewright.tensor.arrange import arange, concat, zeros
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import bitcast
from fusewright.tensor.sizes import Dim


def _unsigned(dtype: DType) -> DType:
    return dtypes.as_dtype(f"uint{dtypes.bits(dtype)}")


def agree(*sizes: Dim) -> bool:
    """Whether the known sizes are equal. Broadcasting would let a 1 pass."""
    return len({size for size in sizes if isinstance(size, int)}) < 2


def merged(x: Tensor, axes: int = 2) -> Tensor:
    """The last axes as one."""
    size: Dim = 1
    for extent in x.shape[-axes:]:
        size = size * extent
    return x.reshape(*x.shape[:-axes], size)


def runs(x: Tensor, length: int) -> Tensor:
    """The last axis cut into runs."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // length, length)


def padded(x: Tensor, length: int) -> Tensor:
    """Like `runs`, with zeros to fill the last one."""
    missing = (x.shape[-1] + length - 1) // length * length - x.shape[-1]
    return runs(concat([x, zeros((*x.shape[:-1], missing), x.dtype)], axis=-1), length)


def fields(words: Tensor, bits: int) -> Tensor:
    """Each word's whole fields, lowest first, along a new last axis."""
    words = bitcast(words, _unsigned(words.dtype))
    shifts = arange(0, dtypes.bits(words.dtype) - bits + 1, bits, dtype=words.dtype)
    return (words[..., None] >> shifts) & (1 << bits) - 1


def planes(words: Tensor, bits: int) -> Tensor:
    """The lowest field of every word, then the next of every word, and so on."""
    return merged(fields(words, bits).mT)


def stream(words: Tensor, bits: int) -> Tensor:
    """The codes in a run of 32-bit words, which cross from one word to the next where they must."""
    if 32 % bits == 0:
        return merged(fields(words, bits))
    words, start = bitcast(words, dtypes.U32), arange(words.shape[-1] * 32 // bits) * bits
    shift = (start % 32).astype(dtypes.U32)
    low, high = words[..., start // 32], words[..., (start + bits - 1) // 32]
    return (low >> shift | high << 1 << 31 - shift) & (1 << bits) - 1


def joined(codes: Tensor, bits: int, dtype: DType) -> Tensor:
    """Words from the fields along the last axis."""
    word = codes[..., 0].astype(dtype)
    for i in range(1, codes.shape[-1]):
        word |= codes[..., i].astype(dtype) << i * bits
    return word


def from_bytes(data: Tensor, dtype: DType) -> Tensor:
    return bitcast(joined(runs(data, dtype.itemsize), 8, _unsigned(dtype)), dtype)


def to_bytes(values: Tensor) -> Tensor:
    return merged(fields(values, 8)).astype(U8)
