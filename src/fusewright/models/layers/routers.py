"""Routers, which choose a few experts for each token and weigh them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.checkpoints.checkpoint import StoredWeight, changed
from fusewright.checkpoints.config import Settings
from fusewright.ir.dtypes import F32, I32, Array
from fusewright.models.context import ForwardContext
from fusewright.tensor.arrange import arange, materialize, take_along_axis
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import clip, where
from fusewright.tensor.ranking import MAX_PASSES
from fusewright.tensor.reductions import softmax, topk

MAX_EXPERTS = 4096
_COUNT_NAMES = "num_experts", "num_local_experts", "n_routed_experts"


class Router(NamedTuple):
    experts: int
    top_k: int
    scoring: Callable[[Tensor], Tensor] = softmax
    """From all logits to scores, by a function that keeps their order."""
    normalizes: bool = True
    """Whether the chosen scores are divided by their sum."""
    gain: float = 1
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from the groups whose two best scores have the greatest sums."""
    choice_bias: str = ""
    """The tensor, if any, that is added to the scores for the choice, but not for the weights."""
    bias: bool = False
    module: str = "gate"
    hashed_tokens: int = 0
    """With hash routing, a table lists the experts for each of so many token ids."""

    @staticmethod
    def read(config: Settings, **others: Any) -> Router:
        """With the number of experts, under any of its names, and how many a token gets."""
        name = next(filter(config.has, _COUNT_NAMES), _COUNT_NAMES[1])
        experts = config.count(name, limit=MAX_EXPERTS)
        top_k = config.count("num_experts_per_tok", limit=min(experts, MAX_PASSES))
        return Router(experts, top_k, **others)

    def grouped(self, config: Settings) -> Router:
        """With the settings that DeepSeek's routers brought in."""
        groups = config.optional_count("n_group", self.experts) or 1
        top_groups = config.optional_count("topk_group", min(groups, MAX_PASSES)) or 1
        if self.experts % groups or (groups > 1 and self.experts < 2 * groups):
            raise config.error("n_group", "must divide the experts into groups of at least 2")
        if self.experts // groups * top_groups < self.top_k:
            raise config.error("topk_group", "leaves fewer experts than num_experts_per_tok")
        gain, normalizes = config.number("routed_scaling_factor", 1), config.flag("norm_topk_prob")
        return self._replace(groups=groups, top_groups=top_groups, gain=gain, normalizes=normalizes)

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """The weights and the ids of each token's experts, both [tokens, top_k]."""
        logits = self.logits(ctx, x, name)
        if self.hashed_tokens:
            ids = self._hashed(ctx, name)
        elif not self.choice_bias and self.top_groups == self.groups:
            best, ids = topk(logits, self.top_k)
            if self.scoring is softmax and self.normalizes:
                return softmax(best) * self.gain, ids
        else:
            ids = topk(self._for_choice(ctx, self.scoring(logits), name), self.top_k)[1]
        return self.weights(logits, ids), ids

    def logits(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        module = f"{name}.{self.module}"
        logits = ctx.exact_matmul(x, f"{module}.weight", self.experts)
        return logits + ctx.weight(f"{module}.bias", self.experts) if self.bias else logits

    def weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        chosen = take_along_axis(self.scoring(logits), ids, axis=-1)
        total = chosen.sum(axis=-1, keepdims=True) + 1e-20 if self.normalizes else 1
        return chosen / total * self.gain

    def _hashed(self, ctx: ForwardContext, name: str) -> Tensor:
        table, shape = f"{name}.{self.module}.tid2eid", (self.hashed_tokens, self.top_k)
        stored = ctx.stored.weight(table, shape)

        def checked(ids: Array) -> Array:
            if not np.isin(ids, range(self.experts)).all():
                raise stored.parts["values"].error(f"must name experts below {self.experts}")
            return ids

        floats = replace(changed(stored, shape, checked).parts["values"], dtype=F32)
        ctx.stored.define(table, StoredWeight({"values": floats}, shape))
        ctx.stored.skip(f"{name}.{self.choice_bias}")
        ids = ctx.weight(table, *shape, is_exact=True)[Trusted(ctx.tokens)].astype(I32)
        return materialize(clip(ids, 0, self.experts - 1))  # Its readers then need no check.

    def _for_choice(self, ctx: ForwardContext, scores: Tensor, name: str) -> Tensor:
        if self.choice_bias:
            scores += ctx.weight(f"{name}.{self.choice_bias}", self.experts)
        if self.top_groups == self.groups:
            return scores
        by_group = scores.reshape(scores.shape[0], self.groups, -1)
        best = topk(topk(by_group, 2)[0].sum(axis=-1), self.top_groups)[1]
        is_open = (best[:, None] == arange(self.groups)[:, None]).any(axis=-1, keepdims=True)
        return where(is_open, by_group, -math.inf).reshape(scores.shape)
