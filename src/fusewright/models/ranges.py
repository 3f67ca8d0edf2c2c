"""Bounds on activations, proved from the weights, which say where float16 is safe.

A model that was trained in bfloat16 may make values of any size, and float16 ends at 65504. But
each branch starts with a norm, whose result is `gains * v` for a vector v of length at most 1,
where `gains` is the norm's weight times the root of the width. By Cauchy-Schwarz, an output of the
next matrix cannot exceed the length of `row * gains`, whatever the tokens.

With a width of 4096, norm weights of 1 and matrix weights of 0.02, the gains are 64 and no key or
value can exceed 64 * 0.02 * 64 = 82. Attention averages values, so it keeps their bound, and a
gated MLP's hidden values stay below 82 * 82. All of these fit float16.

An adapter adds a second matrix, and the lengths of its rows are added to the bound. The bound then
has a leading axis, with an entry for no adapter and one for each. All of them must fit.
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

MIN_BOUND = 2.0**-6
"""Under a smaller bound, usual values are subnormal in float16."""
MAX_BOUND = 2.0**15
"""Half of float16's range. The rest is for RoPE, which needs the root of 2, and quantization."""


class WeightStats(Protocol):
    """Statistics of the weights' values, which are known while tracing."""

    def values(self, name: str, *shape: int) -> Array:
        """A small weight that is stored in floats."""

    def row_norms(self, name: str, rows: Shape, gains: Array) -> Array:
        """The length of each row of a matrix, once its columns are multiplied by `gains`."""

    def adapter_row_norms(self, module: str, gains: Array) -> list[Array]:
        """The same for the matrix that each adapter adds to a module."""


class Ranges:
    """For traced tensors, arrays that bound the magnitudes along their last axes.

    A bound covers the columns of all ranks. It is computed on first use, so a model that never
    narrows an activation reads no weight for it. A tensor with no bound may hold anything.
    """

    def __init__(self, stats: WeightStats):
        self.stats = stats
        self._bounds: dict[Node, Callable[[], Array]] = {}
        self._normed: set[Node] = set()
        """The tensors whose bounds are gains, which say more than the peak of each column."""

    def __getitem__(self, x: Tensor) -> Array:
        with np.errstate(all="ignore"):
            return self._bounds[x.node]()

    def derive(self, y: Tensor, rule: Callable[..., Array], *sources: Tensor) -> Tensor:
        """Records that the bound of `y` is `rule` of the bounds of `sources`, and gives `y`."""
        is_source = any(y.node is x.node for x in sources)
        if not is_source and all(x.node in self._bounds for x in sources):
            self._bounds[y.node] = cache(lambda: rule(*(self[x] for x in sources)))
        return y

    def same(self, y: Tensor, x: Tensor) -> Tensor:
        """Records that `y` has the rows of `x`."""
        if x.node in self._normed:
            self._normed.add(y.node)
        return self.derive(y, np.asarray, x)

    def after_norm(self, y: Tensor, weights: Callable[[], Array], length: int) -> Tensor:
        """Records the gains of a norm's result, whose rows have so many values."""
        self._normed.add(y.node)
        return self.derive(y, lambda: weights() * math.sqrt(length))

    def after_matmul(self, y: Tensor, x: Tensor, rule: Callable[[Array], Array]) -> Tensor:
        """Records the bound of a matmul of `x` as `rule` of its gains, if it is a norm's result."""
        return self.derive(y, rule, x) if x.node in self._normed else y

    def after_linear(self, y: Tensor, x: Tensor, name: str, outputs: int, bias: bool) -> Tensor:
        def bound(gains: Array) -> Array:
            found = self.stats.row_norms(f"{name}.weight", (outputs,), gains)
            found = found + abs(self.stats.values(f"{name}.bias", outputs)) if bias else found
            return np.stack(
                [found, *(found + x for x in self.stats.adapter_row_norms(name, gains))]
            )

        return self.after_matmul(y, x, bound)

    def fits_float16(self, x: Tensor, headroom: float = 1) -> bool:
        """Whether each head of `x`, or the whole of it, fits float16's range times `headroom`."""
        if x.node not in self._bounds:
            return False
        peaks = self[x].max(axis=-1)
        return bool(((peaks >= MIN_BOUND) & (peaks <= MAX_BOUND * headroom)).all())
