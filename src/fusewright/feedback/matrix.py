"""Error feedback for one matrix of any size, from samples of its inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.errors import Error
from fusewright.feedback.codes import array_codes, block_codes
from fusewright.feedback.device import Device
from fusewright.feedback.hessian import BLOCK, energies, factored, products
from fusewright.feedback.rounding import with_feedback
from fusewright.formats.define import Format
from fusewright.ir.arrays import has_data, to_numpy
from fusewright.ir.dtypes import F32, Array, is_float
from fusewright.tensor.nodes import user_line
from fusewright.tensor.trace import spec_of, trace


def calibrated(device: Device, format: Format, weight: Array, inputs: Any) -> list[Array]:
    """The format's arrays for `weight`, which is [K, N]. `inputs` is [..., K]."""
    if weight.ndim != 2 or not weight.size:
        problem = f"with inputs, quantize takes one matrix [K, N], but got {spec_of(weight)}"
        raise Error(problem, at=user_line())
    (depth, columns), given = weight.shape, spec_of(inputs)
    if not has_data(inputs) or tuple(inputs.shape[-1:]) != (depth,) or not is_float(given.dtype):
        problem = f"inputs must be an array of floats, as [..., {depth}], but got {given}"
        raise Error(problem, at=user_line())
    # An input that is always zero takes no part in the feedback.
    held = trace(lambda x: format.decode(format.encode(x)), weight).results[0].shape[0].offset
    weight = np.pad(weight.astype(F32), [(0, held - depth), (0, 0)])
    padding = (0, 0), (0, held - depth + -held % BLOCK)
    x = device.put(np.pad(to_numpy(inputs).reshape(-1, depth).astype(F32), padding))
    hessian = products(device, x, x, np.arange(x.shape[0]))
    if not np.isfinite(own := energies(device, hessian)).all() or not own.any():
        raise Error("inputs must be finite, and not all zero", at=user_line())
    if format.values_per_block:
        codes = block_codes(format)
    else:
        codes = array_codes(device, format, held, columns)
    matrix, factor = device.put(weight.T), factored(device, hessian, x.shape[0])
    return [*map(to_numpy, with_feedback(device, codes, matrix, factor))]
