"""Hyper-connections, which widen the residual to several streams: [tokens, streams, hidden].

A branch reads a mix of the streams, and its result is added to each with a weight. The mix and the
weights are computed from the streams, anew for each token.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

from fusewright.ir.dtypes import Array
from fusewright.models.context import ForwardContext
from fusewright.models.layers.linear import linear
from fusewright.models.layers.norms import RmsNorm
from fusewright.tensor.arrange import materialize, split, unstack
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import sigmoid, silu
from fusewright.tensor.reductions import softmax
from fusewright.tensor.scan import scan

MAX_STREAMS, MAX_ITERATIONS = 16, 1024
BranchFunction: TypeAlias = Callable[[Tensor], Tensor]
"""From [tokens, hidden] to this rank's part of a branch's result."""


class GatedStreams(NamedTuple):
    """A low-rank MLP gates each channel of each normalized stream, and a branch reads the mean."""

    rank: int
    norm: RmsNorm

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str, branch: BranchFunction) -> Tensor:
        normed, streams = self._normed(ctx, x, name), x.shape[1]
        logits = ctx.exact_matmul(normed, f"{name}.block_inject_weight.weight", streams)
        gains = ctx.kept(2 * sigmoid(logits / streams))
        y = ctx.ranks.all_reduce(branch(self._mixed(ctx, normed, name, streams)))
        return materialize(x + gains[..., None] * y[:, None])

    def merged(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """[tokens, hidden], for the head."""
        return self._mixed(ctx, self._normed(ctx, x, name), name, x.shape[1])

    def _normed(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        return self.norm.in_groups(ctx, x.reshape(x.shape[0], -1), f"{name}.hc_norm", x.shape[-1])

    def _mixed(self, ctx: ForwardContext, normed: Tensor, name: str, streams: int) -> Tensor:
        width = normed.shape[1]
        narrow = silu(linear(ctx, normed, f"{name}.input_mix_weight_down", self.rank) / streams)
        gated = sigmoid(linear(ctx, narrow, f"{name}.input_mix_weight_up", width)) * normed
        mean = reduce(add, split(gated, streams, axis=1)) / streams

        def weights() -> Array:
            """Gates are below 1, so the mean is bounded as a norm with the greatest weights is."""
            greatest: Array = ctx.ranges[normed].reshape(streams, -1).max(axis=0)
            return greatest / math.sqrt(width)

        return ctx.ranges.after_norm(mean, weights, width // streams)


class MixedStreams(NamedTuple):
    """Manifold-constrained hyper-connections (mHC), which also mix the streams with each other.

    The mixing matrix is made doubly stochastic, so that no stream grows with depth. Sinkhorn's
    algorithm does that by dividing its rows by their sums, and then its columns, again and again.
    """

    iterations: int
    epsilon: float
    norm: RmsNorm

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str, branch: BranchFunction) -> Tensor:
        n = x.shape[1]
        reads, writes, mixes = self._logits(ctx, x, f"{name}.", [n, n, n * n])
        y = ctx.ranks.all_reduce(branch(self._read(x, reads)))
        matrix = self._doubly_stochastic(mixes.reshape(-1, n, n))
        carried = (matrix[:, i, :, None] * x[:, i, None] for i in range(n))
        return materialize(reduce(add, carried, 2 * sigmoid(writes)[..., None] * y[:, None]))

    def merged(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """[tokens, hidden], for the head."""
        return self._read(x, *self._logits(ctx, x, f"{name}.hc_", [x.shape[1]]))

    def _logits(
        self, ctx: ForwardContext, x: Tensor, prefix: str, sizes: list[int]
    ) -> list[Tensor]:
        """A linear layer, whose result is cut into parts that each have a scale."""
        flat, ends = x.reshape(x.shape[0], -1), [sum(sizes[:i]) for i in range(1, len(sizes))]
        y = ctx.kept(ctx.exact_matmul(self.norm(ctx, flat, None), f"{prefix}fn", sum(sizes)))
        scales = ctx.weight(f"{prefix}scale", len(sizes))
        biases = split(ctx.weight(f"{prefix}base", sum(sizes)), ends)
        return [x * scales[i] + biases[i] for i, x in enumerate(split(y, ends, axis=1))]

    def _read(self, x: Tensor, logits: Tensor) -> Tensor:
        weighted = (sigmoid(logits) + self.epsilon)[..., None] * x
        return reduce(add, unstack(weighted, axis=1))

    def _doubly_stochastic(self, logits: Tensor) -> Tensor:
        def divided(x: Tensor, axis: int) -> Tensor:
            return x / (x.sum(axis=axis, keepdims=True) + self.epsilon)

        def step(x: Tensor, _: None) -> tuple[Tensor, None]:
            return divided(divided(x, -1), -2), None

        first = divided(softmax(logits) + self.epsilon, -2)
        return materialize(scan(step, first, length=self.iterations - 1)[0])
