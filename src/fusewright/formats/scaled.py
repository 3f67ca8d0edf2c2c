"""Matrices [N, K] of bytes or nibbles, whose scales lie in a grid of their own.

The grid has a scale for each block of the matrix. A grid of [1, 1] scales the whole tensor, [N, 1]
each output, and [N / 128, K / 128] each square of 128. A block's size follows from the shapes. Only
where blocks do not divide the matrix is `block`, as (outputs, inputs), needed.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from fusewright.errors import Error
from fusewright.formats.bits import fields, merged
from fusewright.formats.define import Field, f32, i8, u8, weight_format
from fusewright.formats.grouped import floats
from fusewright.formats.minifloats import doubled_e2m1, halved_e8m0
from fusewright.ir.dtypes import E4M3, E5M2, F32, I32, U8
from fusewright.tensor.arrange import repeat, take
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line

Block: TypeAlias = tuple[int, int] | None

NORMAL_FLOATS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
"""The quantiles of a normal distribution that QLoRA defines as NF4."""
BNB_FLOATS = tuple(sign * x / 12 for sign in (1, -1) for x in (0, 1 / 16, 8, 12, 4, 6, 2, 3))

_e4m3, _e5m2 = Field((E4M3,)), Field((E5M2,))


class _Untyped:
    """These decode to float32, which says nothing of the type that a model multiplies in."""

    has_own_type = False


def _spread(grid: Tensor, matrix: Tensor, block: Block) -> Tensor:
    """A value for each block, as a tensor that broadcasts to the matrix."""
    if block is not None and (np.shape(block) != (2,) or min(block) < 1):
        raise Error(f"block must be two sizes, but got {block!r}", at=user_line())
    stated = f" in blocks of {block[0]} x {block[1]}" if block else ""
    problem = f"scales {grid.shape[-2:]} do not cover a matrix {matrix.shape[-2:]}{stated}"
    for axis in -2, -1:
        count, length = grid.shape[axis], matrix.shape[axis]
        if isinstance(count, int) and count == 1:
            continue
        size = block[axis] if block else length // (count if count != 0 else 1)
        is_fixed = isinstance(size * count * length, int)
        if is_fixed and not 0 <= size * count - length < (size if block else 1):
            raise Error(problem, at=user_line())
        grid = repeat(grid, size, axis=axis)
        grid = grid[..., :length] if axis == -1 else grid[..., :length, :]
    return grid


def _scaled(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    return (values * _spread(scales, values, block)).mT


@weight_format(name="fp8")
class FP8(_Untyped):
    weight = (_e4m3 | _e5m2)["N", "K"]
    scales = (floats | u8)["N/128", "K/128"]
    """A byte is an exponent, and stands for `2 ** (byte - 127)`."""

    def decode(self, *, block: Block = None) -> Tensor:
        scales = 2 * halved_e8m0(self.scales) if self.scales.dtype == U8 else self.scales
        return _scaled(self.weight.astype(F32), scales.astype(F32), block)


@weight_format(name="int8")
class INT8(_Untyped):
    weight = i8["N", "K"]
    scales = floats["N", "groups"]
    zeros = i8["N", "groups"] | None

    def decode(self, *, block: Block = None) -> Tensor:
        codes = self.weight.astype(I32)
        if self.zeros is not None:
            codes = codes - _spread(self.zeros.astype(I32), codes, block)
        return _scaled(codes.astype(F32), self.scales.astype(F32), block)


@weight_format(name="mxfp4_packed")
class MXFP4_PACKED(_Untyped):
    """A byte holds two neighbours, the first in its low nibble."""

    weight = u8["N", "K/2"]
    scales = u8["N", "K/32"]

    def decode(self) -> Tensor:
        values = doubled_e2m1(merged(fields(self.weight, 4)))
        return _scaled(values, halved_e8m0(self.scales), (1, 32))


@weight_format(name="nvfp4_packed")
class NVFP4_PACKED(_Untyped):
    """A byte holds two neighbours, the first in its low nibble."""

    weight = u8["N", "K/2"]
    scales = _e4m3["N", "K/16"]
    tensor_scale = f32["N/N", "1"]

    def decode(self, *, divides: bool = False) -> Tensor:
        """With `divides`, the tensor's scale is stored as its inverse."""
        values = doubled_e2m1(merged(fields(self.weight, 4)))
        whole = 0.5 / self.tensor_scale if divides else 0.5 * self.tensor_scale
        scales = self.scales.astype(F32)
        return _scaled(values, scales * _spread(whole, scales, None), (1, 16))


def _define_bitsandbytes(name: str, levels: tuple[float, ...]) -> None:
    @weight_format(name=name)
    class Levels(_Untyped):
        """A byte holds two neighbours, the first in its high nibble."""

        weight = u8["N", "K/2"]
        absmax = f32["N", "K/64"]

        def decode(self) -> Tensor:
            nibbles = merged(fields(self.weight, 4)[..., ::-1])
            return _scaled(take(np.array(levels, F32), nibbles), self.absmax, None)


_define_bitsandbytes("nf4", NORMAL_FLOATS)
_define_bitsandbytes("bnb_fp4", BNB_FLOATS)
