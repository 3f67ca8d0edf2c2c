"""The measures of a checkpoint's weights that bound activations, taken while a model is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint, Shape, Weight
from fusewright.driver.compile import compile
from fusewright.errors import Error
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.evaluate import evaluate
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import spec_of, trace

MOST_INTERPRETED = 1 << 16
"""So many weights take the interpreter less time than the C compiler takes to start."""


class Measures:
    """Of whole weights as they are stored, so that every rank finds the same."""

    def __init__(
        self, checkpoint: Checkpoint, decoded: Callable[[Weight, Mapping[str, Tensor]], Tensor]
    ):
        self._checkpoint, self._decoded = checkpoint, decoded
        self._kernels: dict[str, Callable[..., Any]] = {}

    def magnitudes(self, name: str, size: int) -> Array:
        weight = self._checkpoint.weight(name, (size,))
        return _viewed(weight, abs(np.asarray(weight.parts["values"]).astype(F32)))

    def row_norms(self, name: str, rows: Shape, gains: Array) -> Array:
        weight = self._checkpoint.weight(name, (*rows, len(gains)))

        def squares(gains: Tensor, *parts: Tensor) -> Tensor:
            matrix = self._decoded(weight, dict(zip(weight.parts, parts, strict=True)))
            scaled = matrix.astype(F32) * gains
            return (scaled * scaled).sum(axis=-1, keepdims=True)

        args = gains.astype(F32), *map(np.asarray, weight.parts.values())
        key = repr((weight.format, weight.options, [*weight.parts], [*map(spec_of, args)]))
        if key not in self._kernels:
            program = trace(squares, *args)
            self._kernels[key] = partial(evaluate, program)
            if math.prod(weight.shape) > MOST_INTERPRETED:
                with suppress(Error):  # A host may have a GPU's compiler alone.
                    self._kernels[key] = compile(program, target="cpu")
        return _viewed(weight, np.sqrt(self._kernels[key](*args)))[..., 0]


def _viewed(weight: Weight, of_each_output: Array) -> Array:
    return np.asarray(evaluate(trace(weight.view, of_each_output), of_each_output))
