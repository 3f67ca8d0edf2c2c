"""Bounds on activations, proved from the weights, which say where float16 is safe.

A model that was trained in bfloat16 may make values of any size, and float16 ends at 65504. But
each branch starts with a norm, whose result is some gains times a vector no longer than 1. By
Cauchy-Schwarz, an output of the next matrix cannot exceed the length of its row times those gains,
whatever the tokens. With a width of 4096, norm weights of 1 and matrix weights of 0.02, the gains
are 64 and no key or value can exceed 82. A gated MLP's hidden values then stay below 82 * 82.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Protocol

import numpy as np

from fusewright.checkpoints.checkpoint import Shape
from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Node
from fusewright.tensor.core import Tensor

LEAST_BOUND = 2.0**-6
"""Under a smaller bound, usual values are subnormal in float16."""
GREATEST_BOUND = 2.0**15
"""It leaves a factor of 2 for RoPE, which needs the root of 2, and for the errors of quantizing."""


class Measures(Protocol):
    """Facts about the weights' values, which are known while tracing."""

    def magnitudes(self, name: str, size: int) -> Array:
        """The absolute values of a vector."""

    def row_norms(self, name: str, rows: Shape, gains: Array) -> Array:
        """The length of each row of a matrix, once its columns are multiplied by `gains`."""


class Ranges:
    """A bound covers a tensor's last axes, on all ranks. No weight is read until one is needed."""

    def __init__(self, measures: Measures):
        self.measures = measures
        self._bounds: dict[Node, Callable[[], Array]] = {}

    def __getitem__(self, x: Tensor) -> Array:
        with np.errstate(all="ignore"):
            return self._bounds[x.node]()

    def derived(self, y: Tensor, rule: Callable[..., Array], *sources: Tensor) -> Tensor:
        """`y`, whose bound is `rule` of the bounds of `sources`."""
        self._bounds[y.node] = cache(lambda: rule(*(self[x] for x in sources)))
        return y

    def normed(self, y: Tensor, name: str, bias: bool) -> Tensor:
        size = y.shape[-1]

        def gains() -> Array:
            found = self.measures.magnitudes(f"{name}.weight", size)
            if bias:
                found = math.sqrt(2) * np.hypot(
                    found, self.measures.magnitudes(f"{name}.bias", size)
                )
            return found * math.sqrt(size)

        return self.derived(y, gains)

    def projected(self, y: Tensor, x: Tensor, name: str, outputs: int, bias: bool) -> Tensor:
        """`x` is the result of a norm."""

        def bound(gains: Array) -> Array:
            found = self.measures.row_norms(f"{name}.weight", (outputs,), gains)
            return found + self.measures.magnitudes(f"{name}.bias", outputs) if bias else found

        return self.derived(y, bound, x)

    def fits_float16(self, x: Tensor, room: float = 1) -> bool:
        """Whether each head of `x`, or the whole of it, lies in float16's range times `room`."""
        peaks = self[x].max(axis=-1)
        return bool(((peaks >= LEAST_BOUND) & (peaks <= GREATEST_BOUND * room)).all())
