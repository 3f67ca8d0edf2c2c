"""Multi-head latent attention (MLA), which caches one short vector for each token.

A head's key is `up_k @ latent` beside a rotated part that all heads share, and its value is
`up_v @ latent`. Neither is ever computed. As `q . (up_k @ latent) = (q @ up_k) . latent`, the query
absorbs `up_k`, and attends to the latents themselves, as in multi-query attention. `up_v` is linear
too, so it is applied once to their weighted sum. DeepSeek V3 so caches 512 + 64 values for a token,
where its 128 heads would take 40,960.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.config import MAX_HEAD_SIZE, Settings
from fusewright.ir.dtypes import Array
from fusewright.models.context import ForwardContext
from fusewright.models.layers.attention import Chosen, Temperature, attend, cached
from fusewright.models.layers.linear import down, linear, merge_heads, split_heads, up
from fusewright.models.layers.norms import RmsNorm
from fusewright.models.layers.rope import Rope, kind_of, rope_section, yarn_gain
from fusewright.tensor.arrange import concat
from fusewright.tensor.core import Tensor

NORM = RmsNorm(1e-6)
"""The norms of the latents do not follow `rms_norm_eps`."""


class LatentAttention(NamedTuple):
    heads: int
    latent_size: int
    query_rank: int
    """The size of the queries' own latent, or 0 if they come straight from the input."""
    plain_size: int
    """The part of a query or a key that RoPE leaves alone."""
    value_size: int
    scale: float
    rope: Rope
    bias: bool = False
    temperature: Temperature | None = None

    @staticmethod
    def read(config: Settings) -> LatentAttention:
        names = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        latent, plain, rotated, value = (config.count(x, limit=MAX_HEAD_SIZE) for x in names)
        scaling, scale = rope_section(config), (plain + rotated) ** -0.5
        if kind_of(scaling) != "default" and (strength := scaling.number("mscale_all_dim", 0)):
            scale *= yarn_gain(scaling.number("factor"), strength) ** 2
        whole = scaling.with_values({"partial_rotary_factor": 1})
        rope = Rope.read(config, rotated, own=whole).interleaved(
            config.flag("rope_interleave", "rope_interleave" not in config.values)
        )
        sizes = config.count("num_attention_heads"), latent, config.optional_count("q_lora_rank")
        return LatentAttention(*sizes, plain, value, scale, rope, config.flag("attention_bias"))

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.heads}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        return self.attended(ctx, x, self.query_input(ctx, x, name), name)

    def query_input(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        if not self.query_rank:
            return x
        narrow = linear(ctx, x, f"{name}.q_a_proj", self.query_rank, self.bias)
        return NORM(ctx, narrow, f"{name}.q_a_layernorm")

    def attended(
        self,
        ctx: ForwardContext,
        x: Tensor,
        source: Tensor,
        name: str,
        chosen: Chosen | None = None,
    ) -> Tensor:
        """The layer, with its queries made from `source`."""
        q, entry, latent = self._queries(ctx, source, name), *self._entry(ctx, x, name)
        keys = cached(ctx, entry, beside=q)  # [tokens, 1, capacity, latent + rotated]
        values = ctx.ranges.derive(keys[..., : self.latent_size], np.asarray, latent)
        scale = self.scale * self.temperature(ctx) if self.temperature else self.scale
        mixed = attend(ctx, q, keys, values, scale, chosen=chosen)
        module, outputs = f"{name}.v_b_proj", self.heads * self.value_size
        up_v = ctx.weight(f"{module}.weight", outputs, self.latent_size, role="up")
        y = _each_head(ctx, mixed, up_v.reshape(-1, self.value_size, self.latent_size))
        # An average of a norm's results is no longer than they are.
        y = ctx.ranges.after_linear(merge_heads(ctx, y), latent, module, outputs, False)
        return down(ctx, y, f"{name}.o_proj", x.shape[-1], self.bias)

    def _queries(self, ctx: ForwardContext, source: Tensor, name: str) -> Tensor:
        """[tokens, heads, latent + rotated]."""
        module, heads = f"{name}.q_b_proj" if self.query_rank else f"{name}.q_proj", self.heads
        sizes = {f"{module}.plain": self.plain_size, f"{module}.rotated": self._rotated_size}
        layers = {part: heads * size for part, size in sizes.items()}
        ctx.stored.split(module, layers, heads)
        each = zip(up(ctx, source, layers), sizes.values(), strict=True)
        plain, rotated = (split_heads(ctx, y, size) for y, size in each)
        rotated = self.rope(ctx, rotated)
        if ctx.stored.has(transposed := f"{name}.k_b_transposed.weight"):
            stored = ctx.weight(transposed, heads * self.latent_size, self.plain_size, role="up")
            up_k = stored.reshape(-1, self.latent_size, self.plain_size)
        else:
            halves = {f"{name}.k_b_proj": self.plain_size, f"{name}.v_b_proj": self.value_size}
            ctx.stored.split(f"{name}.kv_b_proj", {x: heads * n for x, n in halves.items()}, heads)
            shape = heads * self.plain_size, self.latent_size
            stored = ctx.weight(f"{name}.k_b_proj.weight", *shape, role="up")
            up_k = stored.reshape(-1, self.plain_size, self.latent_size).mT

        def bound(of_plain: Array, of_rotated: Array) -> Array:
            """The length of a head, times the length of a row that is all at the peak."""
            ones = np.ones(stored.shape[-1])
            own = transposed if ctx.stored.has(transposed) else f"{name}.k_b_proj.weight"
            rows = heads * self.latent_size * self.plain_size // len(ones)
            norms = ctx.ranges.stats.row_norms(own, (rows,), ones).reshape(heads, -1)
            longest = np.linalg.norm(of_plain, axis=-1).max() * np.linalg.norm(norms, axis=-1).max()
            return np.array([max(longest, of_rotated.max())])

        q = concat([_each_head(ctx, plain, up_k), rotated], axis=-1)
        return ctx.ranges.derive(q, bound, plain, rotated)

    def _entry(self, ctx: ForwardContext, x: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """What the cache gets, as [tokens, 1, latent + rotated], and the latent alone."""
        module = f"{name}.kv_a_proj_with_mqa"
        layers = {f"{module}.latent": self.latent_size, f"{module}.rotated": self._rotated_size}
        ctx.stored.split(module, layers)
        latent, shared = up(ctx, x, layers, self.bias, role="")
        latent = NORM(ctx, latent, f"{name}.kv_a_layernorm")
        shared = self.rope(ctx, split_heads(ctx, shared, self._rotated_size))
        entry = concat([latent[:, None], shared], axis=-1)
        return ctx.ranges.derive(
            entry, lambda *x: np.array([*map(np.max, x)]), latent, shared
        ), latent

    @property
    def _rotated_size(self) -> int:
        return 2 * len(self.rope.frequencies)


def _each_head(ctx: ForwardContext, x: Tensor, weights: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, outputs, inputs]."""
    by_head = ctx.ranges.derive(x.swapaxes(0, 1), np.asarray, x)
    return ctx.matmul(by_head, weights).swapaxes(0, 1)
