"""`fw.quantize`: running a weight format's encoder on arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusewright.driver.compile import compile
from fusewright.driver.executable import Executable
from fusewright.errors import Error
from fusewright.feedback.device import Device
from fusewright.feedback.matrix import calibrated
from fusewright.formats.define import BUILT_IN, Format, format_named
from fusewright.ir.arrays import MASKED_ARRAY_HINT, is_contiguous, is_masked, like, to_numpy
from fusewright.ir.dtypes import F32, U8, Array, is_float
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line
from fusewright.tensor.trace import Spec, dim, spec, spec_of, trace

CHUNK = 1 << 22
USUAL_PEAKS = 2.0**-10, 2.0**12
"""If a matrix's largest magnitude lies between these, float16 can hold its scales."""


class OutOfRange(Error):
    """A weight holds values that its format cannot represent."""

    def __init__(self, problem: str, advice: str):
        super().__init__(problem, at=user_line(), hint=advice)
        self.advice = advice


def quantize(
    weight: Any, format: str | Format, /, *, inputs: Any = None, target: str = "cpu"
) -> tuple[Any, ...]:
    """Quantizes a float matrix [..., K, N], and returns the arrays that hold it in `format`.

        parts = fw.quantize(weight, "q4f16_1")

    Pass the parts to `fw.dequantize` in a traced function, or to `fw.Quantized` for `fw.gemm`. The
    encoder is compiled for `target`. It is an error if the array holds a NaN, an infinity, or
    values outside the format's range.

    `inputs` are samples [..., K] of what a matrix [K, N] will be multiplied by. With them, error
    feedback (GPTQ) chooses the codes, in any format whose weights are `code * scale + offset`.
    """
    chosen, described = format_named(format), spec_of(weight)
    if len(described.shape) < 2 or not is_float(described.dtype):
        raise Error(f"quantize takes a matrix of floats, but got {described}")
    if isinstance(weight, Tensor) and inputs is None:
        return chosen.encode(weight)
    if isinstance(weight, Spec | Tensor):
        raise Error(f"quantize takes an array, but got a {type(weight).__name__.lower()}")
    if is_masked(weight) or is_masked(inputs):
        raise Error("quantize cannot take a masked array", at=user_line(), hint=MASKED_ARRAY_HINT)
    values = to_numpy(weight)
    if inputs is not None:
        _require_range(values, chosen, target)
        parts = calibrated(Device(target), chosen, values, inputs)
        return tuple(like(x, [weight]) for x in parts)
    if chosen.values_per_block and chosen in BUILT_IN.values() and 0 not in weight.shape:
        _require_range(values, chosen, target)
        return (like(_in_chunks(values, chosen, target), [weight]),)
    # Checkpoints store [N, K], so a transposed view is common. It is read without a copy.
    transposed = is_transposed(weight)
    source = weight.swapaxes(-1, -2) if transposed else weight
    encoder = _encoder(chosen, spec_of(source), transposed, target)
    _require_range(values, chosen, target)
    return tuple(encoder(source))


def _in_chunks(weight: Array, format: Format, target: str) -> Array:
    """One kernel serves all shapes, and a search's temporaries stay small."""
    block, (*outer, depth, columns) = format.values_per_block or 1, weight.shape
    described = spec(("n", depth if depth % block else dim("k", multiple_of=block)), weight.dtype)
    encoder, rows = _encoder(format, described, True, target), weight.swapaxes(-1, -2)
    blocks = np.empty((*outer, columns, -(-depth // block) * format.block_bytes), U8)
    for index in np.ndindex(*outer):
        for some in row_chunks((columns, depth), CHUNK):
            encoder(np.ascontiguousarray(rows[index][some]), out=blocks[index][some])
    return blocks


def row_chunks(shape: Sequence[int], most: int) -> Iterator[slice]:
    """Ranges of a matrix's rows that are about equal, and have about `most` elements or fewer."""
    step = math.ceil(shape[0] / math.ceil(math.prod(shape) / most))
    return (slice(x, min(x + step, shape[0])) for x in range(0, shape[0], step))


def is_transposed(matrix: Any) -> bool:
    """Whether the array is contiguous only once its last two axes are exchanged."""
    return not is_contiguous(matrix) and is_contiguous(matrix.swapaxes(-1, -2))


@lru_cache(32)
def _encoder(format: Format, described: Spec, transposed: bool, target: str) -> Executable:
    def encode(weight: Tensor) -> tuple[Tensor, ...]:
        return format.encode(weight.mT if transposed else weight)

    return compile(trace(encode, described), target=target)


def _require_range(weight: Array, format: Format, target: str) -> None:
    """Refuses a matrix whose scales overflow or underflow.

    Only its encoder knows a format's range. So a matrix with unusually large or small values is
    encoded and decoded twice: as it is, and scaled by a power of two to values near 1. Within the
    range, both have the same relative error.
    """
    for index in np.ndindex(weight.shape[:-2]):
        largest = peak(matrix := weight[index])
        if not math.isfinite(largest):
            place = np.unravel_index(np.isfinite(matrix).argmin(), matrix.shape)
            problem = f"the weight holds {matrix[place]} at {[*map(int, (*index, *place))]}"
            raise OutOfRange(problem, "only finite values can be quantized")
        if largest == 0 or USUAL_PEAKS[0] <= largest <= USUAL_PEAKS[1]:
            continue
        factor = 2.0 ** -max(math.frexp(largest)[1], -1000)
        near_one = (matrix.astype(np.float64) * factor).astype(F32)
        with np.errstate(all="ignore"):
            own = _round_trip(matrix.astype(F32), format, target).astype(np.float64) * factor
            usual = np.linalg.norm(_round_trip(near_one, format, target) - near_one)
            is_held = np.linalg.norm(own - near_one) <= 2 * usual + np.linalg.norm(near_one) / 50
        if not is_held:
            size = "large" if largest > 1 else "small"
            problem = f"the weight's values, of up to {largest:.3g}, are too {size}"
            advice = "choose a format with a wider range, such as q4bf16_1"
            raise OutOfRange(f"{problem} for {format.name}", advice)


def peak(matrix: Array) -> float:
    """The largest absolute value, or NaN. It compares bits, which order floats of one sign."""
    signed, unsigned = (matrix.view(f"{kind}{matrix.itemsize}") for kind in "iu")
    sign = 1 << 8 * matrix.itemsize - 1
    bits = max(int(signed.max(initial=0)), int(unsigned.max(initial=0)) % sign)
    return float(np.array(bits, unsigned.dtype).view(matrix.dtype))


def _round_trip(matrix: Array, format: Format, target: str) -> Array:
    matrix = np.ascontiguousarray(matrix)
    parts = _encoder(format, spec_of(matrix), False, target)(matrix)
    decode = trace(lambda *parts: format.decode(parts, depth=len(matrix)), *parts)
    return to_numpy(compile(decode, target=target)(*parts)).astype(F32)
