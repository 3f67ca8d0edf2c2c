"""Statistics of a checkpoint's weights, from which `models/ranges.py` bounds the activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredWeight
from fusewright.checkpoints.lookup import Lookup
from fusewright.checkpoints.lora import Loras
from fusewright.driver.compile import compile
from fusewright.errors import Error
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.evaluate import evaluate
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import trace

MAX_INTERPRETED = 1 << 16
"""Up to this many weights take the interpreter less time than the C compiler takes to start."""


class CheckpointStats:
    """Measures whole weights as they are stored, so that every rank finds the same bounds."""

    def __init__(self, stored: Lookup, loras: Loras):
        self._stored, self._loras = stored, loras
        self._kernels: dict[str, Callable[..., Any]] = {}

    def values(self, name: str, *shape: int) -> Array:
        weight = self._stored.weight(name, shape)
        return _through_view(weight, np.asarray(weight.parts["values"]).astype(F32))

    def row_norms(self, name: str, rows: Shape, gains: Array) -> Array:
        weight = self._stored.weight(name, (*rows, len(gains)))
        squares = self._measure(_squares, weight, gains.astype(F32))
        return _through_view(weight, np.sqrt(squares))[..., 0]

    def adapter_row_norms(self, module: str, gains: Array) -> list[Array]:
        """With `a.T = QR`, the rows of `b.T @ a` are as long as the columns of the flat `R @ b`."""
        norms = [np.zeros(1)] * len(self._loras.each)
        for i, (a, scales, b) in self._loras.changes(module).items():
            triangle = np.linalg.qr((a.astype(float) * scales[:, None] * gains).T, mode="r")
            norms[i] = np.linalg.norm(triangle @ b, axis=0)
        return norms

    def peak(self, weight: StoredWeight) -> float:
        """The largest absolute value in a matrix."""
        return float(self._measure(_peaks, weight).max())

    def _measure(self, measure: Callable[..., Tensor], weight: StoredWeight, *more: Array) -> Array:
        """Applies `measure` to the decoded matrix. Weights of one layout share a kernel."""

        def function(*args: Tensor) -> Tensor:
            matrix = weight.decode(dict(zip(weight.parts, args, strict=False)))
            return measure(matrix.astype(F32), *args[len(weight.parts) :])

        args = *map(np.asarray, weight.parts.values()), *more
        key = repr((measure, weight.shape, weight.layout))
        if key not in self._kernels:
            program = trace(function, *args)
            self._kernels[key] = partial(evaluate, program)
            if math.prod(weight.shape) > MAX_INTERPRETED:
                with suppress(Error):  # A host may have a GPU's compiler alone.
                    self._kernels[key] = compile(program, target="cpu")
        return np.asarray(self._kernels[key](*args))


def _squares(matrix: Tensor, gains: Tensor) -> Tensor:
    scaled = matrix * gains
    return (scaled * scaled).sum(axis=-1, keepdims=True)


def _peaks(matrix: Tensor) -> Tensor:
    return abs(matrix).max(axis=-1)


def _through_view(weight: StoredWeight, of_each_output: Array) -> Array:
    """Selects and orders a number for each stored output as the weight's view does its rows."""
    return np.asarray(evaluate(trace(weight.view, of_each_output), of_each_output))
