"""The small floats that several formats share: 4-bit values, and scales of one byte."""

from __future__ import annotations

import numpy as np

from fusewright.ir.dtypes import F32, I32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import take
from fusewright.tensor.core import Tensor

_DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def doubled_e2m1(nibbles: Tensor) -> Tensor:
    """Twice the value of each 4-bit float, which is a whole number."""
    return take(np.array(_DOUBLED_E2M1, F32), nibbles)


def halved_e8m0(exponent: Tensor) -> Tensor:
    """`2 ** (exponent - 128)`, built as bits. The two least are subnormal."""
    exponent = exponent.astype(I32)
    return fn.bitcast(fn.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23), F32)


def halved_ue4m3(byte: Tensor) -> Tensor:
    """Half of a float8 that has no sign. As in ggml, the pattern of a NaN is 0."""
    bits = byte.astype(I32) & 127
    normal = fn.bitcast((bits << 20) + (119 << 23), F32)
    return fn.where(byte == 127, 0, fn.where(bits < 8, bits.astype(F32) / 1024, normal))
