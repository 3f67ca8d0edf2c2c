"""A model's weights on the device: rescaled, and perhaps quantized and decoded again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.checkpoints.checkpoint import StoredArray
from fusewright.eager.quantize import peak, row_chunks
from fusewright.engine.tracing import MAX_FLOAT16
from fusewright.feedback.device import Device
from fusewright.formats.define import Format
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F32, Array
from fusewright.tensor.core import Tensor


class Rescaling(NamedTuple):
    """By array, what moving scales between weights does to it."""

    rows: dict[str, Array]
    """Factors of a matrix, as [..., outputs]."""
    columns: dict[str, Array]
    """Factors of a matrix, as [..., inputs]."""
    added: dict[str, Array]
    """Terms of a vector, which may be stored less 1 and so cannot be multiplied."""


class Weights:
    def __init__(
        self, device: Device, arrays: Mapping[str, StoredArray], rescaling: Rescaling | None = None
    ):
        self._device, self.arrays = device, arrays
        self._rescaling, self._checked = rescaling or Rescaling({}, {}, {}), set[str]()

    def floats(self, name: str) -> Memory:
        return self.rescaled(name, self.arrays[name])

    def rescaled(self, name: str, stored: StoredArray) -> Memory:
        """In float32. `stored` holds the array `name` in any shape, a vector with any offset."""
        rows, columns, added = self._rescaling
        values = np.asarray(stored).reshape(self.arrays[name].shape)
        if name not in self._checked and not (largest := peak(values)) <= MAX_FLOAT16:
            raise stored.error(f"holds {largest:.3g}, which cannot be quantized")
        self._checked.add(name)
        if values.ndim < 2:
            return self._device.put(values.astype(F32) + added.get(name, F32.type(0)))
        stack = values.reshape(-1, *values.shape[-2:])
        factors = (
            np.broadcast_to(x.get(name, 1), (len(stack), size)).astype(F32, order="C")
            for x, size in [(rows, stack.shape[1]), (columns, stack.shape[2])]
        )
        return self._device(_scaled, "e n k, e n, e k", stack, *factors).reshape(*values.shape)

    def is_rescaled(self, name: str) -> bool:
        return any(name in x for x in self._rescaling)

    def decoded(self, name: str, format: Format, blocks: Array) -> Memory:
        rows, shapes = blocks.reshape(-1, blocks.shape[-1]), f"n bytes*{format.block_bytes}"
        return self._device(_decoded, shapes, rows, format=format).reshape(*self.arrays[name].shape)

    def encoded(self, name: str, format: Format) -> Array:
        """The blocks that the format's encoder gives, with no calibration."""
        shape, shapes = self.arrays[name].shape, f"n k*{format.values_per_block}"
        rows = self.floats(name).reshape(math.prod(shape[:-1]), shape[-1])
        each = (self._device(_encoded, shapes, rows[x], format=format) for x in self.chunks(rows))
        return np.concatenate([*map(to_numpy, each)]).reshape(*shape[:-1], -1)

    def chunks(self, matrix: Memory) -> Iterator[slice]:
        """Ranges of rows of about one size, which bound the memory that encoding takes."""
        return row_chunks(matrix.shape, self._device.chunk)


def _scaled(stack: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return stack.astype(F32) * rows[..., None] * columns[:, None]


def _decoded(rows: Tensor, format: Format) -> Tensor:
    return format.decode(rows).T.astype(F32)


def _encoded(rows: Tensor, format: Format) -> Tensor:
    return format.encode(rows.T)[0]
