"""Compressed attention, in which a token sees its window, and a summary of each earlier group.

All heads share one vector for each token, which is both its key and its value. A *compressor* makes
one more such vector of each group of `rate` tokens. With a rate of 4 and a window of 6, token 13
sees the tokens 8 to 13 and the groups 0-3, 4-7 and 8-11, all under one softmax with a sink. In
heavily compressed attention (HCA) it sees every group, and in compressed sparse attention (CSA)
those that an indexer chooses.

A group may span several steps, so the compressor keeps its last inputs in a sliding window. A
sequence can therefore go on from any cached token, even one inside a group.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from fusewright.ir.dtypes import F32, I32
from fusewright.models.context import ForwardContext
from fusewright.models.layers.attention import Chosen, cached, products, weighted_sum
from fusewright.models.layers.indexers import Indexer
from fusewright.models.layers.linear import down, split_heads, up
from fusewright.models.layers.norms import RmsNorm
from fusewright.models.layers.rope import Rope
from fusewright.tensor.arrange import arange, concat, materialize, split, stack
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import exp, maximum, where
from fusewright.tensor.reductions import logsumexp, softmax


class Compressor(NamedTuple):
    """Averages a group's tokens. Each channel has weights of its own, a softmax of its gates."""

    rate: int
    overlaps: bool
    """Whether an entry also takes in the group before, through a second projection."""
    norm: RmsNorm
    rope: Rope

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str, size: int) -> Tensor:
        """[tokens, 1, size]. Only the rows of the tokens that end a group have a meaning."""
        rate, groups = self.rate, 1 + self.overlaps
        layers = dict.fromkeys([f"{name}.kv_proj", f"{name}.gate_proj"], groups * size)
        values, gates = up(ctx, x, layers, role="")
        bias = ctx.weight(f"{name}.position_bias", rate, groups * size, is_exact=True)
        gates += bias[Trusted(ctx.positions % rate)]
        steps = arange(groups * rate, dtype=I32)
        at = ctx.positions[:, None] + 1 - groups * rate + steps
        places = Trusted((arange(x.shape[0])[:, None], steps // rate, maximum(at, 0)))
        values, gates = (  # [tokens, groups * rate, size]
            ctx.states.append(split_heads(ctx, y, size), F32, groups * rate)[places]
            for y in (values, gates)
        )
        gates = where(at[..., None] >= 0, gates, -math.inf)
        powers = exp(gates - gates.max(axis=1, keepdims=True))
        mean = (powers * values).sum(axis=1, keepdims=True) / powers.sum(axis=1, keepdims=True)
        # The norm and RoPE read it several times, and each would compute it again.
        entry = self.norm(ctx, materialize(mean), f"{name}.kv_norm")
        return _rotated(ctx, self.rope, entry, lag=rate - 1)


class CompressedAttention(NamedTuple):
    heads: int
    size: int
    query_rank: int
    window: int
    output_groups: int
    output_rank: int
    """Each group of heads is projected to so many values, and all those to the residual."""
    norm: RmsNorm
    rope: Rope
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        ctx, size = ctx.sharded_if(self.output_groups), self.size
        layers = {f"{name}.q_a_proj": self.query_rank, f"{name}.kv_proj": size}
        source, own = up(ctx, x, layers, role="")
        source = self.norm(ctx, source, f"{name}.q_a_norm")
        [q] = up(ctx, source, {f"{name}.q_b_proj": self.heads * size})
        q = _rotated(ctx, self.rope, self.norm(ctx, split_heads(ctx, q, size), None))
        own = _rotated(ctx, self.rope, self.norm(ctx, own[:, None], f"{name}.kv_norm"))
        after = ctx.positions + 1
        parts = [_Part(cached(ctx, own, self.window, q), after, after - self.window)]
        if self.compressor:
            entry = self.compressor(ctx, x, module := f"{name}.compressor", size)
            held = cached(ctx, entry, beside=q, rate=self.compressor.rate)
            parts.append(_Part(held, after // self.compressor.rate))
            if self.indexer:
                chosen = self._chosen(ctx, x, source, f"{module}.indexer")
                parts[-1] = _Part(chosen.of(ctx, held), chosen.used)
        y = _attend(ctx, q, parts, ctx.weight(f"{name}.sinks", self.heads, role="up"))
        y = self._by_groups(ctx, _rotated_back(ctx, self.rope, y), f"{name}.o_a_proj")
        return down(ctx, y, f"{name}.o_b_proj", x.shape[-1])

    def _chosen(self, ctx: ForwardContext, x: Tensor, source: Tensor, name: str) -> Chosen:
        assert self.indexer
        assert self.compressor
        q = _rotated(ctx, self.rope, self.indexer.queries(ctx, source, f"{name}.q_b_proj"))
        key = self.compressor(ctx, x, name, self.indexer.size)
        weights = self.indexer.head_weights(ctx, x, f"{name}.scorer.weights_proj")
        return self.indexer(ctx, q, key, weights)

    def _by_groups(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """[tokens, heads, size] -> [tokens, groups * output_rank]."""
        inputs, rank = self.heads * self.size // self.output_groups, self.output_rank
        weight = ctx.weight(f"{name}.weight", self.output_groups * rank, inputs, role="up")
        groups = x.reshape(x.shape[0], -1, inputs).swapaxes(0, 1)
        y = ctx.matmul(groups, weight.reshape(-1, rank, inputs))
        return y.swapaxes(0, 1).reshape(x.shape[0], -1)


class _Part(NamedTuple):
    """Some keys, as [tokens, 1, capacity, size], and the range of them that each token sees."""

    keys: Tensor
    stop: Tensor
    start: Tensor | None = None


def _attend(ctx: ForwardContext, q: Tensor, parts: Sequence[_Part], sinks: Tensor) -> Tensor:
    """One softmax over several caches and a sink. Each cache is a flash attention of its own.

    Its share of the result is its sum of `exp(score)`, over that of all the keys and the sink.
    """
    results, logs = [], []
    for keys, stop, start in parts:
        at, stop = arange(keys.shape[2]), stop[:, None, None]
        visible = at < stop[..., None]
        visible = visible if start is None else visible & (at >= start[:, None, None, None])
        scores = where(visible, products(ctx, q, keys) * q.shape[-1] ** -0.5, -math.inf)
        results.append(where(stop > 0, weighted_sum(softmax(scores), keys), 0))
        logs.append(where(stop > 0, logsumexp(scores, axis=-1), -math.inf))
    sink = sinks.astype(F32)[:, None]
    top = reduce(maximum, logs, sink)
    shares = [exp(x - top) for x in logs]
    total = reduce(add, shares, exp(sink - top))
    return reduce(add, (y * (share / total) for y, share in zip(results, shares, strict=True)))


def _rotated(ctx: ForwardContext, rope: Rope, x: Tensor, lag: int = 0) -> Tensor:
    """RoPE on the last values of each head."""
    plain, last = split(x, [x.shape[-1] - 2 * len(rope.frequencies)], axis=-1)
    y = concat([plain, rope(ctx, last, lag)], axis=-1)
    return ctx.ranges.derive(y, lambda bound: np.asarray(bound * max(rope.gain, 1)), x)


def _rotated_back(ctx: ForwardContext, rope: Rope, x: Tensor) -> Tensor:
    """Values are keys, and so are rotated. This leaves only their distance from the query."""
    (cosine, sine), half, size = rope.tables(ctx), len(rope.frequencies), x.shape[-1]
    plain, a, b = split(x, [size - 2 * half, size - half], axis=-1)
    pairs = stack([a * cosine + b * sine, b * cosine - a * sine], axis=-1)
    return concat([plain, pairs.reshape(*x.shape[:-1], 2 * half)], axis=-1)
