"""Running a format's encoder on arrays."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from fusewright.driver.compile import compile
from fusewright.driver.executable import Executable
from fusewright.errors import Error
from fusewright.formats.define import Format, format_named
from fusewright.ir.arrays import is_contiguous
from fusewright.ir.dtypes import is_float
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import Spec, spec_of, trace


def quantize(weight: Any, format: str | Format, /, *, target: str = "cpu") -> tuple[Any, ...]:
    """The arrays that hold a matrix [..., K, N] in a weight format."""
    chosen, described = format_named(format), spec_of(weight)
    if len(described.shape) < 2 or not is_float(described.dtype):
        raise Error(f"quantize takes a matrix of floats, but got {described}")
    if isinstance(weight, Tensor):
        return chosen.encode(weight)
    if isinstance(weight, Spec):
        raise Error("quantize takes an array, but got a spec")
    # A checkpoint's matrices are the transpose, and are read as they lie.
    turned = not is_contiguous(weight) and is_contiguous(weight.swapaxes(-1, -2))
    source = weight.swapaxes(-1, -2) if turned else weight
    return tuple(_encoder(chosen, spec_of(source), turned, target)(source))


@lru_cache(32)
def _encoder(format: Format, described: Spec, turned: bool, target: str) -> Executable:
    def encode(weight: Tensor) -> tuple[Tensor, ...]:
        return format.encode(weight.mT if turned else weight)

    return compile(trace(encode, described), target=target)
