"""A mixture of experts (MoE): a few of many MLPs for each token, and perhaps one that all share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.lookup import ExpertLayout
from fusewright.ir.dtypes import I32, Array
from fusewright.models.context import ForwardContext
from fusewright.models.layers.activations import SILU, Activation
from fusewright.models.layers.linear import partial_sum
from fusewright.models.layers.mlp import Mlp
from fusewright.models.layers.routers import Router
from fusewright.tensor.arrange import materialize, take
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import maximum, sigmoid, where


class Experts(NamedTuple):
    total: int
    width: int
    activation: Activation = SILU
    inputs: tuple[str, ...] = "gate", "up"
    bias: bool = False
    layout: ExpertLayout = ExpertLayout()
    weighs_inputs: bool = False
    """Whether the router's weights, of at most 1, scale an expert's input and not its result."""

    def __call__(
        self, ctx: ForwardContext, x: Tensor, name: str, weights: Tensor, ids: Tensor
    ) -> Tensor:
        """The weighted sum over each token's experts. `weights` and `ids` are [tokens, top_k]."""
        # Each chosen expert multiplies one row: [tokens, top_k, 1, features].
        rows, size = ctx.ranges.same(x[..., None, None, :], x), x.shape[-1]
        ctx.uses.proportional(rows, x)
        each = [self._layer(ctx, rows, name, kind, (self.width, size), ids) for kind in self.inputs]
        if self.weighs_inputs:
            each = [ctx.ranges.derive(y * weights[..., None, None], np.asarray, y) for y in each]
        hidden = self.activation(ctx, *each)
        results = self._layer(ctx, hidden, name, "down", (size, self.width), ids)[..., 0, :]
        return (results if self.weighs_inputs else results * weights[..., None]).sum(axis=-2)

    def _layer(
        self,
        ctx: ForwardContext,
        x: Tensor,
        name: str,
        kind: str,
        shape: tuple[int, int],
        ids: Tensor,
    ) -> Tensor:
        role, outputs = "down" if kind == "down" else "up", shape[0]
        stacks = ctx.stored.experts(name, kind, (self.total, *shape), self.layout)
        biases = f"{name}.{kind}_proj.bias", self.total, outputs, 1

        def product(stack: str, indices: Tensor) -> Tensor:
            weights = ctx.weight(stack, len(stacks[stack]), outputs, x.shape[-1], role=role)
            return ctx.uses.made_from(ctx.matmul(x, weights, indices), stack)

        def bound(gains: Array) -> Array:
            """The greatest over all experts, since any may be chosen."""
            stats = ctx.ranges.stats
            each = [stats.row_norms(stack, (len(x), outputs), gains) for stack, x in stacks.items()]
            offsets = abs(stats.values(*biases)).max(axis=(0, 2)) if self.bias else 0
            return np.asarray(np.concatenate(each).max(axis=0) + offsets)

        y, bias = _by_stacks(stacks, ids, product), None
        if self.bias:
            bias = ctx.weight(*biases, role="up" * (role == "up"), is_exact=True)[ids].mT
        if role == "down":
            return partial_sum(ctx, y, bias)
        return ctx.ranges.after_matmul(y if bias is None else y + bias, x, bound)


class MixtureOfExperts(NamedTuple):
    router: Router
    experts: Experts
    shared: Mlp | None = None
    shared_name: str = "shared_experts"
    shared_is_gated: bool = False
    """Whether the sigmoid of a linear layer with one output scales the shared expert."""

    @property
    def sharded_sizes(self) -> dict[str, int]:
        shared = {"shared_intermediate_size": self.shared.width} if self.shared else {}
        return {"intermediate_size": self.experts.width} | shared

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        y = self.experts(ctx, x, f"{name}.experts", *self.router(ctx, x, name))
        if not self.shared:
            return y
        shared = self.shared(ctx, x, module := f"{name}.{self.shared_name}")
        if self.shared_is_gated:
            shared *= sigmoid(ctx.exact_matmul(x, f"{module}_gate.weight", 1))
        return y + shared


def _by_stacks(
    stacks: Mapping[str, Sequence[int]], ids: Tensor, product: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """The chosen experts' products, where experts that are stored differently lie in other stacks.

    Each stack computes every choice, with its first expert in place of those that it lacks, and
    the result is taken from the stack that has the expert.
    """
    if len(stacks) == 1:
        return product(next(iter(stacks)), ids)
    total: Tensor | float = 0.0
    for stack, members in stacks.items():
        table = np.full(sum(map(len, stacks.values())), -1, I32)
        table[list(members)] = range(len(members))
        indices = take(table, ids)
        found = product(stack, materialize(maximum(indices, 0)))
        total = where(indices[..., None, None] >= 0, found, total)
    assert isinstance(total, Tensor)
    return total
