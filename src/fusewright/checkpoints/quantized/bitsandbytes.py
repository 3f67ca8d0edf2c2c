"""bitsandbytes' NF4, FP4 and LLM.int8.

At 4 bits it flattens a matrix, and gives each block of 64 values its greatest magnitude, `absmax`,
as a scale. Double quantization stores those as bytes in turn: in blocks of 256, less their mean,
and through a table. They are widened again as they are read, which costs 0.37 bits for a weight.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import as_object
from fusewright.checkpoints.quantized.matrices import ScaledMatrix
from fusewright.checkpoints.quantized.method import Find, QuantMethod
from fusewright.checkpoints.tensor_files import derived
from fusewright.formats.define import format_named
from fusewright.formats.scaled import BNB_FLOATS, NORMAL_FLOATS
from fusewright.ir.dtypes import F32, U8, Array, DType

_KINDS = {"nf4": ("nf4", NORMAL_FLOATS), "fp4": ("bnb_fp4", BNB_FLOATS)}


class BitsAndBytes(QuantMethod):
    name = "bitsandbytes"

    def __init__(self, config: Settings):
        super().__init__(config)
        config.choice("bnb_4bit_quant_type", [*_KINDS], "fp4")

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        module = name.removesuffix(".weight")
        return f"{name}.absmax" in tensors or (name != module and f"{module}.SCB" in tensors)

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        if not (greatest := find(f"{module}.SCB", False)):
            return _four_bits(f"{module}.weight" if len(shape) < 3 else module, shape, find)
        if (layout := find(f"{module}.weight_format", False)) and np.any(np.asarray(layout)):
            raise layout.error("names a GPU's own layout, which is not supported")
        scales = derived(greatest, greatest.shape, F32, lambda x: x.astype(F32) / 127)
        return ScaledMatrix(module, shape, find).of_bytes(scales)


def _four_bits(name: str, shape: Shape, find: Find) -> StoredWeight:
    def tensor(suffix: str, dtype: DType, count: int) -> StoredArray:
        stored = find(f"{name}.{suffix}", True)
        assert stored
        if (stored.dtype, stored.shape) != (dtype, (count,)):
            raise StoredWeight({suffix: stored}, (count,)).mismatch(f" of {dtype.name}")
        return stored

    kind, state = _state(name, find)
    (format, levels), total, block = _KINDS[kind], math.prod(shape), state.count("blocksize")
    codes, count = find(name, True), -(-total // block)
    assert codes
    if state.listed("shape", int) != list(shape) or 2 * codes.nbytes != total or shape[-1] % 2:
        raise StoredWeight({"weight": codes}, shape).mismatch(" at 4 bits")
    if not np.allclose(np.asarray(table := tensor("quant_map", F32, 16)), levels, 0, 1e-6):
        raise table.error(f"does not hold the levels of {kind}")
    absmax = tensor("absmax", U8 if state.has("nested_blocksize") else F32, count)
    if state.has("nested_blocksize"):
        nested, offset = state.count("nested_blocksize"), np.float32(state.number("nested_offset"))
        outer = tensor("nested_absmax", F32, -(-count // nested))
        steps = tensor("nested_quant_map", F32, 256)

        def widened(keys: Array) -> Array:
            scales = np.asarray(outer)[np.arange(count) // nested]
            return np.asarray(np.asarray(steps)[keys] * scales + offset)

        absmax = derived(absmax, absmax.shape, F32, widened)
    # A block that runs on into the next row is cut into groups that do not.
    group = math.gcd(block, shape[-1])
    rows, grid = (*shape[:-1], shape[-1] // 2), (*shape[:-1], shape[-1] // group)

    def in_groups(scales: Array) -> Array:
        return scales[np.arange(0, total, group) // block].reshape(grid)

    parts = {
        "weight": derived(codes, rows, U8, lambda x: x.reshape(-1).view(U8).reshape(rows)),
        "absmax": derived(absmax, grid, F32, in_groups),
    }
    return StoredWeight(parts, shape, format_named(format), granularity=(1, group))


def _state(name: str, find: Find) -> tuple[str, Settings]:
    """A matrix's kind and its settings, which a tensor holds as the bytes of some JSON."""
    names = {kind: f"{name}.quant_state.bitsandbytes__{kind}" for kind in _KINDS}
    kind = next((kind for kind, x in names.items() if find(x, False)), "nf4")
    stored = find(names[kind], True)
    assert stored
    values = as_object(stored.file, np.asarray(stored).tobytes())
    return kind, Settings(values, stored.file, f"{stored.name}.")
