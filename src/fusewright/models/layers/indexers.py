"""Sparse attention, in which a small *indexer* chooses the keys that each token attends to.

The indexer has a cache of its own, with one short key for each token or for each group of tokens.
A token scores all of those as `sum(weight * relu(query . key))` over its few heads, and a sort
gives the best. Attention then gathers only the chosen keys from their pages, so its cost stops
growing once a sequence is longer than the budget.

The sort needs whole rows, so the scores are stored, as [tokens of a step, capacity]. The ReLU makes
many of them exactly 0. Of equal scores the earlier key wins, in whatever step or batch.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from fusewright.checkpoints.config import MAX_HEAD_SIZE, Settings
from fusewright.ir.dtypes import I32
from fusewright.models.context import ForwardContext
from fusewright.models.layers.attention import Attention, Chosen, cached, products
from fusewright.models.layers.latent import LatentAttention
from fusewright.models.layers.linear import linear, split_heads, up
from fusewright.models.layers.norms import LayerNorm, RmsNorm
from fusewright.models.layers.rope import Rope
from fusewright.tensor.arrange import arange, materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import minimum, relu, where
from fusewright.tensor.reductions import topk

MAX_BUDGET = 1 << 20


class Indexer(NamedTuple):
    heads: int
    size: int
    budget: int
    """How many entries of its cache a token chooses."""
    rope: Rope
    rate: int = 1
    """The tokens in an entry. A token sees only the entries that are complete."""

    @staticmethod
    def read(config: Settings, rope: Rope, rate: int = 1) -> Indexer:
        size = config.count("index_head_dim", limit=MAX_HEAD_SIZE)
        if size < (rotated := 2 * len(rope.frequencies)):
            raise config.error("index_head_dim", f"must hold the {rotated} values that RoPE turns")
        budget = config.count("index_topk", limit=MAX_BUDGET)
        return Indexer(config.count("index_n_heads"), size, budget, rope, rate)

    def queries(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """[tokens, heads, size], before RoPE."""
        return split_heads(ctx, linear(ctx, x, name, self.heads * self.size), self.size)

    def head_weights(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """[tokens, heads]. A constant factor would not change the choice, and is left out."""
        return ctx.exact_matmul(x, f"{name}.weight", self.heads)

    def __call__(
        self, ctx: ForwardContext, q: Tensor, key: Tensor, weights: Tensor | None = None
    ) -> Chosen:
        """Caches `key`, which is [tokens, 1, size], and gives each token's best entries."""
        keys = cached(ctx, key, beside=q, rate=self.rate)
        complete = (ctx.positions + 1) // self.rate
        is_seen = arange(keys.shape[2]) < complete[:, None]
        # With the mask inside the sum too, its kernel skips the keys that lie ahead.
        terms = where(is_seen[:, None], relu(products(ctx, q, keys)[:, :, 0]), 0)
        terms = terms if weights is None else terms * weights[..., None]
        scores = materialize(where(is_seen, terms.sum(axis=1), -math.inf))
        best = topk(scores, scores[:, : self.budget].shape[1])[1].astype(I32)
        # A capacity below the budget repeats the last, so that the list has a fixed length.
        entries = best[Trusted((slice(None), arange(self.budget)))]
        return Chosen(materialize(entries), minimum(complete, self.budget))


class SparseLatentAttention(NamedTuple):
    """DeepSeek sparse attention (DSA): MLA over the tokens that a lightning indexer chooses."""

    attention: LatentAttention
    indexer: Indexer
    choice: Hashable
    """Layers with the same label share one choice, which only the first of them makes."""

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return self.attention.sharded_sizes

    @property
    def rope(self) -> Rope:
        return self.attention.rope

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        source, own = self.attention.query_input(ctx, x, name), f"{name}.indexer"
        for part in "wq_b", "wk", "k_norm", "weights_proj":  # Some files repeat a shared indexer.
            ctx.stored.skip(f"{own}.{part}")
        chosen = ctx.shared((self.choice, "chosen"), lambda: self._chosen(ctx, x, source, own))
        return self.attention.attended(ctx, x, source, name, chosen)

    def _chosen(self, ctx: ForwardContext, x: Tensor, source: Tensor, name: str) -> Chosen:
        indexer = self.indexer
        q = indexer.rope(ctx, indexer.queries(ctx, source, f"{name}.wq_b"))
        key = LayerNorm(1e-6)(ctx, linear(ctx, x, f"{name}.wk", indexer.size), f"{name}.k_norm")
        key = indexer.rope(ctx, split_heads(ctx, key, indexer.size))
        return indexer(ctx, q, key, indexer.head_weights(ctx, x, f"{name}.weights_proj"))


class BlockSparseAttention(NamedTuple):
    """Qwen sparse attention (QSA): the indexer chooses groups of tokens, by their mean keys.

    A token also sees the group that is not complete yet. With groups of 4 and a budget of 2 groups,
    token 17 may see the tokens 8 to 11, 0 to 3, and 16 and 17.
    """

    attention: Attention
    indexer: Indexer
    norm: RmsNorm

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return self.attention.sharded_sizes

    @property
    def rope(self) -> Rope:
        return self.indexer.rope

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        rate, groups = self.indexer.rate, self._groups(ctx, x, f"{name}.indexer")
        slots, length = arange((self.indexer.budget + 1) * rate, dtype=I32), ctx.positions + 1
        chosen = groups.entries[Trusted((slice(None), slots // rate))]
        group = where(slots // rate < groups.used[:, None], chosen, length[:, None] // rate)
        tokens = Chosen(
            materialize(group * rate + slots % rate), groups.used * rate + length % rate
        )
        return self.attention(ctx, x, name, tokens)

    def _groups(self, ctx: ForwardContext, x: Tensor, name: str) -> Chosen:
        heads, size, _, rope, rate = self.indexer
        module = f"{name}.index_qk_proj"
        layers = {f"{module}.q": heads * size, f"{module}.k": size}
        ctx.stored.split(module, layers)
        q, key = up(ctx, x, layers, role="")
        q = rope(ctx, self.norm(ctx, split_heads(ctx, q, size), f"{name}.q_layernorm"))
        sums = ctx.states.scan(_add_to_group, [(size,)], (key, ctx.positions % rate))
        key = self.norm(ctx, sums[:, None] / rate, f"{name}.k_layernorm")
        return self.indexer(ctx, q, rope(ctx, key, lag=rate - 1))


def _add_to_group(carry: tuple[Tensor], row: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor], Tensor]:
    key, place = row
    total = where(place == 0, key, carry[0] + key)
    return (total,), total
