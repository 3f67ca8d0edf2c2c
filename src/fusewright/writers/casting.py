"""Checks what a quantizer hands to a container."""

from __future__ import annotations

import math

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredArray
from fusewright.formats.define import Format
from fusewright.ir.dtypes import U8, Array, DType, is_float


def block_shape(stored: StoredArray, format: Format) -> Shape:
    """Of a matrix's bytes in a block format."""
    size = format.values_per_block
    if not size or len(stored.shape) < 2 or stored.shape[-1] % size:
        raise stored.error(f"is {list(stored.shape)}, which is no matrix of {format.name} blocks")
    return *stored.shape[:-1], stored.shape[-1] // size * format.block_bytes


def checked_blocks(stored: StoredArray, format: Format, blocks: Array) -> Array:
    shape = block_shape(stored, format)
    assert blocks.dtype == U8 and blocks.size == math.prod(shape), (stored.name, blocks.shape)
    return np.ascontiguousarray(blocks).reshape(shape)


def cast(stored: StoredArray, values: Array, dtype: DType) -> Array:
    """The values that take the place of `stored`, as an array of `dtype` that lies in order."""
    with np.errstate(over="ignore"):
        made = np.asarray(values, dtype, order="C").reshape(stored.shape)
    is_narrowed = is_float(dtype) and values.dtype != dtype
    if is_narrowed and np.isinf(made).sum() > np.isinf(values).sum():
        raise stored.error(f"has a value that is too large for {dtype.name}")
    return made
