"""Causal attention over a paged KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.config import MAX_HEAD_SIZE, Settings
from fusewright.ir.dtypes import F16, F32, DType
from fusewright.models.context import ForwardContext
from fusewright.models.layers.activations import soft_capped
from fusewright.models.layers.linear import down, merge_heads, split_heads, up
from fusewright.models.layers.norms import RmsNorm
from fusewright.models.layers.rope import Rope
from fusewright.tensor.arrange import arange, broadcast_to, concat, repeat
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import log1p, sigmoid, where
from fusewright.tensor.reductions import matmul, softmax

Score = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From [tokens, heads, 1, capacity] scores, their queries' positions and their keys', to others."""


class Chosen(NamedTuple):
    """The entries of a cache that each token attends to, in sparse attention."""

    entries: Tensor
    """int32 [tokens, budget]."""
    used: Tensor
    """int32 [tokens]. Only so many of a row count, and the others may point at garbage."""

    def of(self, ctx: ForwardContext, held: Tensor) -> Tensor:
        """[tokens, heads, capacity, size] -> [tokens, heads, budget, size]."""
        places = arange(held.shape[0])[:, None], slice(None), self.entries
        return ctx.ranges.derive(held[Trusted(places)].swapaxes(1, 2), np.asarray, held)


def cached(
    ctx: ForwardContext,
    new: Tensor,
    window: int | None = None,
    beside: Tensor | None = None,
    rate: int = 1,
) -> Tensor:
    """Adds [tokens, KV heads, size] to a new cache, and reads [tokens, KV heads, capacity, size].

    It holds float16 under 16-bit or quantized weights, if the values are proved to fit that.
    bfloat16 would have the range with no proof, but it has three bits fewer, which keys need.
    Keys come with their queries `beside` them, which must fit too where matmuls take float16.
    With a `rate`, it keeps only what the last of each so many tokens gives.
    """
    alike = [new] if beside is None or not ctx.prefers_fp16 else [new, beside]
    dtype: DType = F16 if ctx.is_narrow and all(map(ctx.ranges.fits_float16, alike)) else F32
    if ctx.cache_format:
        decoded = ctx.cache_format(new, partial(ctx.states.append, window=window, rate=rate))
        held = decoded.astype(dtype if ctx.prefers_fp16 else F32)
    else:
        held = ctx.states.append(new, dtype, window, rate)
    return ctx.ranges.derive(held, np.asarray, new)


def attend(
    ctx: ForwardContext,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | Tensor,
    window: int | None = None,
    *,
    is_chunked: bool = False,
    score: Score | None = None,
    sinks: Tensor | None = None,
    chosen: Chosen | None = None,
) -> Tensor:
    """Causal attention with GQA, from [tokens, heads, size] to [tokens, heads, size of a value].

    `keys` and `values` come from `cached`, with the same `window`. A token sees that many, itself
    included, or if it `is_chunked`, those in its own run of that many. A tensor for `scale` is
    [tokens]. `sinks` is [heads], the score of one more key whose value is zero.
    With `chosen`, a token reads those keys and no others.
    """
    (tokens, heads, _), last = q.shape, ctx.positions
    if chosen:
        keys, values, last = chosen.of(ctx, keys), chosen.of(ctx, values), chosen.used - 1
    scores = visible_scores(products(ctx, q, keys), last, scale, window, is_chunked, score)
    if sinks is None:
        weights = softmax(scores)
    else:
        sink = broadcast_to(sinks.astype(F32)[:, None, None], (tokens, heads, 1, 1))
        weights = softmax(concat([scores, sink], axis=-1))[..., :-1]
    return ctx.ranges.derive(weighted_sum(weights, values), np.asarray, values)


def visible_scores(
    dots: Tensor,
    last: Tensor,
    scale: float | Tensor,
    window: int | None,
    is_chunked: bool,
    score: Score | None,
) -> Tensor:
    """From `products` to scores, which are minus infinity for the keys that a token cannot see.

    `last` is [tokens], the last key of each. Flash attention never stores the scores.
    """
    scores = dots * (scale[:, None, None, None] if isinstance(scale, Tensor) else scale)
    key_at, query_at = arange(dots.shape[3]), last[:, None, None, None]
    visible = key_at <= query_at
    if window is not None:
        visible &= key_at > (query_at // window * window - 1 if is_chunked else query_at - window)
    return where(visible, score(scores, query_at, key_at) if score else scores, -math.inf)


def products(ctx: ForwardContext, q: Tensor, keys: Tensor) -> Tensor:
    """Of [tokens, heads, size] with cached keys, as [tokens, heads, 1, capacity]."""
    is_narrow = ctx.prefers_fp16 and keys.dtype == F16 and ctx.ranges.fits_float16(q)
    keys = repeat(keys, q.shape[1] // keys.shape[1], axis=1)
    return matmul(q[:, :, None].astype(F16 if is_narrow else F32), keys.mT, dtype=F32)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Of cached values by [tokens, heads, 1, capacity], as [tokens, heads, size]."""
    values = repeat(values, weights.shape[1] // values.shape[1], axis=1)
    return matmul(weights.astype(values.dtype), values, dtype=F32)[:, :, 0]


class Temperature(NamedTuple):
    """Scores grow with the logarithm of the number of whole periods before their query."""

    strength: float
    period: int
    offset: int = 0

    def __call__(self, ctx: ForwardContext) -> Tensor:
        periods = (ctx.positions + self.offset) // self.period
        return 1 + self.strength * log1p(periods.astype(F32))


class Attention(NamedTuple):
    """An attention layer, with its projections."""

    heads: int
    kv_heads: int
    size: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    is_chunked: bool = False
    bias: bool = False
    output_bias: bool = False
    soft_cap: float = 0
    temperature: Temperature | None = None
    has_sinks: bool = False
    is_gated: bool = False
    """Whether each head of `q_proj` has a second half, whose sigmoid scales the head's result."""
    norm: RmsNorm | None = None
    """For queries and keys."""
    norm_names: tuple[str | None, str | None] = "q_norm", "k_norm"
    norms_all_heads: bool = False
    """Whether the norm takes all of a token's heads together, and not one at a time."""
    norms_values: bool = False
    values_are_keys: bool = False
    """Whether `k_proj` also gives the values, which then get no RoPE."""
    cache: Hashable | None = None
    """Layers with the same label share one KV cache, which only the first of them writes."""
    output: str = "o_proj"

    @staticmethod
    def read(config: Settings) -> Attention:
        """With the sizes and biases that the settings give, and no RoPE."""
        heads, bias = config.count("num_attention_heads"), config.flag("attention_bias")
        size = config.count("head_dim", config.count("hidden_size") // heads, MAX_HEAD_SIZE)
        if heads % (kv_heads := config.count("num_key_value_heads", heads)):
            raise config.error("num_key_value_heads", "must divide num_attention_heads")
        return Attention(heads, kv_heads, size, size**-0.5, bias=bias, output_bias=bias)

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}

    def __call__(
        self, ctx: ForwardContext, x: Tensor, name: str, chosen: Chosen | None = None
    ) -> Tensor:
        label = (self.cache, "kv") if self.cache else name
        is_writer = ctx.shared((label, "writer"), lambda: name) == name
        found = self._projected(ctx, x, name, is_writer)
        q = self._positioned(ctx, found["q"], name, self.norm_names[0])

        def write() -> tuple[Tensor, Tensor]:
            k = self._positioned(ctx, found["k"], name, self.norm_names[1])
            v = split_heads(ctx, found.get("v", found["k"]), self.size)
            v = self.norm(ctx, v, None) if self.norm and self.norms_values else v
            return cached(ctx, k, self.window, q), cached(ctx, v, self.window)

        keys, values = ctx.shared(label, write)
        scale = self.scale * self.temperature(ctx) if self.temperature else self.scale
        sinks = ctx.weight(f"{name}.sinks", self.heads, role="up") if self.has_sinks else None
        score = self._capped if self.soft_cap else None
        options = {"is_chunked": self.is_chunked, "score": score, "sinks": sinks, "chosen": chosen}
        y = attend(ctx, q, keys, values, scale, self.window, **options)  # type: ignore[arg-type]
        if self.is_gated:
            gate = sigmoid(split_heads(ctx, found["gate"], self.size))
            y = ctx.ranges.derive(y * gate, np.asarray, y)
        y = merge_heads(ctx, y)
        if "v" in found and not self.norms_values:
            of_heads = np.arange(self.kv_heads * self.size).reshape(self.kv_heads, -1)
            ctx.uses.proportional(
                y, found["v"], of_heads.repeat(self.heads // self.kv_heads, 0).ravel()
            )
        return down(ctx, y, f"{name}.{self.output}", x.shape[-1], self.output_bias)

    def _projected(
        self, ctx: ForwardContext, x: Tensor, name: str, is_writer: bool
    ) -> dict[str, Tensor]:
        """Those of "q", "gate", "k" and "v" that the layer has, as [tokens, heads * size]."""
        roles = "q" if not is_writer else "qk" if self.values_are_keys else "qkv"
        for unused in () if is_writer else ("k_proj", "v_proj", "k_norm"):
            ctx.stored.skip(f"{name}.{unused}")
        heads = {"q": self.heads * (1 + self.is_gated), "k": self.kv_heads, "v": self.kv_heads}
        layers = {f"{name}.{role}_proj": heads[role] * self.size for role in roles}
        ctx.stored.join(f"{name}.qkv_proj", layers)
        if self.is_gated:
            half = layers.pop(whole := f"{name}.q_proj") // 2
            ctx.stored.split(
                whole, halves := {f"{whole}.q": half, f"{whole}.gate": half}, self.heads
            )
            layers = halves | layers
        modules = "q", *["gate"] * self.is_gated, *roles[1:]
        return dict(zip(modules, up(ctx, x, layers, self.bias), strict=True))

    def _positioned(self, ctx: ForwardContext, x: Tensor, name: str, norm: str | None) -> Tensor:
        """Queries or keys as [tokens, heads, size], after their norm and RoPE."""
        if self.norm and self.norms_all_heads:
            x = self.norm.across_ranks(ctx, x, f"{name}.{norm}")
        x = split_heads(ctx, x, self.size)
        if self.norm and not self.norms_all_heads:
            x = self.norm(ctx, x, norm and f"{name}.{norm}")
        return self.rope(ctx, x) if self.rope else x

    def _capped(self, scores: Tensor, *_: Tensor) -> Tensor:
        return soft_capped(scores, self.soft_cap)
