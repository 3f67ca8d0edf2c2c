"""MLC's q4f16_0: 4-bit codes in groups of 32 along the depth, each with an f16 scale.

`words` is uint32 [4 * groups, columns], eight codes to a word from the low bits up, and `scales`
is float16 [groups, columns]. A weight is `(code - 7) * scale`.
"""

from __future__ import annotations

from fusewright.errors import Error
from fusewright.ir.dtypes import F16, F32, I32, U32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import arange, concat, repeat, zeros
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line

GROUP, PER_WORD, MIDDLE = 32, 8, 7


def _shifts() -> Tensor:
    return arange(0, 32, 4, dtype=U32)[:, None]


def decode(words: Tensor, scales: Tensor) -> Tensor:
    if (words.ndim, scales.ndim, scales.dtype) != (2, 2, F16) or words.dtype not in (U32, I32):
        wanted = "q4f16_0 takes uint32[depth / 8, columns] and float16[depth / 32, columns]"
        raise Error(f"{wanted}, but got {words} and {scales}", at=user_line())
    codes = (fn.bitcast(words, U32)[:, None] >> _shifts()) & 15
    codes = codes.reshape(words.shape[0] * PER_WORD, words.shape[1])
    return (codes.astype(F16) - MIDDLE) * repeat(scales, GROUP, axis=0)


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Every step rounds to f16, as MLC's does, so that the two agree bit for bit."""

    def half(x: Tensor) -> Tensor:
        return fn.round_to(x, F16).astype(F32)

    depth, columns = weight.shape
    groups = (depth + GROUP - 1) // GROUP
    padding = zeros((groups * GROUP - depth, columns))
    values = concat([half(weight), padding]).reshape(groups, GROUP, columns)
    scales = half(abs(values).max(axis=1, keepdims=True) / MIDDLE)
    codes = fn.clip(fn.round(half(half(values / scales) + MIDDLE)), 0, 2 * MIDDLE)
    real = (arange(groups * GROUP) < depth).reshape(groups, GROUP, 1) & (scales > 0)
    codes = fn.where(real, codes, 0).astype(I32).astype(U32).reshape(-1, PER_WORD, columns)
    return (codes << _shifts()).sum(axis=1, dtype=U32), scales[:, 0].astype(F16)
