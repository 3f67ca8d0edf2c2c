"""Element types. They are NumPy's, plus bfloat16 and two kinds of float8."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fusewright.errors import unknown

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT8 = frozenset({E4M3, E5M2})
"""Only programs have these types. Passes and kernels hold their bytes, as uint8."""

SHORT_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in (I8, I16, I32, I64)},
    **{dtype: f"u{8 * dtype.itemsize}" for dtype in (U8, U16, U32, U64)},
    **{dtype: f"f{8 * dtype.itemsize}" for dtype in (F16, F32, F64)},
    BF16: "bf16",
    E4M3: "e4m3",
    E5M2: "e5m2",
}
_BY_NAME = {dtype.name: dtype for dtype in SHORT_NAMES}
_BY_SHORT_NAME = {name: dtype for dtype, name in SHORT_NAMES.items()}
_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64"}


def as_dtype(value: Any) -> DType:
    """A dtype from its name, or from a NumPy, torch or Python type."""
    if isinstance(value, np.dtype) and value in SHORT_NAMES:
        return value
    if isinstance(value, type):
        value = _PYTHON_TYPES.get(value, value.__name__)
    name = str(value).strip().lower().removeprefix("torch.")
    found = _BY_NAME.get(name, _BY_SHORT_NAME.get(name))
    if found is None:
        raise unknown("dtype", str(value), _BY_NAME)
    return found


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "iub"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def bits(dtype: DType) -> int:
    return 8 * dtype.itemsize


@cache
def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean type."""
    if dtype.kind == "b":
        return 0, 1
    span = 1 << bits(dtype)
    return (0, span - 1) if dtype.kind == "u" else (-span // 2, span // 2 - 1)


def widened(dtype: DType) -> DType:
    """The type that holds `dtype` in registers and accumulators: at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return F32 if is_float(dtype) else U32 if dtype.kind == "u" else I32


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer never widens a float."""
    if a == b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if is_float(a):
        return F64 if F64 in (a, b) else F32
    return np.promote_types(a, b)
