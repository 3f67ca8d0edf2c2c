"""RMSNorm and LayerNorm, along the last axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fusewright.ir.dtypes import Array
from fusewright.models.context import ForwardContext
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import rsqrt


class RmsNorm(NamedTuple):
    epsilon: float
    offset: float = 0
    """It is added to the stored weights. Some families store them less 1."""

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str | None) -> Tensor:
        """With no `name`, it has no weights."""
        y, size = self._unit(x), x.shape[-1]
        if name is None:
            return ctx.ranges.after_norm(y, lambda: np.ones(size), size)
        return self._weighted(ctx, y, name, size)

    def in_groups(
        self, ctx: ForwardContext, x: Tensor, name: str, size: int, role: str = ""
    ) -> Tensor:
        """Normalizes each run of `size` values alone. With the role "up", ranks share the runs."""
        y = self._unit(x.reshape(x.shape[0], x.shape[1] // size, size)).reshape(x.shape)
        parts = ctx.ranks.total if ctx.role(role) else 1
        return self._weighted(ctx, y, name, x.shape[1] * parts, role)

    def across_ranks(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        """For the result of an "up" layer, of which each rank has some columns."""
        x, size = ctx.kept(x), x.shape[-1] * ctx.ranks.total
        squares = ctx.ranks.all_reduce((x * x).sum(axis=-1, keepdims=True))
        return self._weighted(ctx, x * rsqrt(squares / size + self.epsilon), name, size, "up")

    def _unit(self, x: Tensor) -> Tensor:
        return x * rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)

    def _weighted(
        self, ctx: ForwardContext, x: Tensor, name: str, size: int, role: str = ""
    ) -> Tensor:
        weight = ctx.weight(f"{name}.weight", size, role=role)
        y = x * (weight.astype(x.dtype) + self.offset if self.offset else weight)
        ctx.uses.made_from(y, f"{name}.weight", offset=self.offset)
        return ctx.ranges.after_norm(
            y, lambda: abs(ctx.ranges.stats.values(f"{name}.weight", size) + self.offset), size
        )


class LayerNorm(NamedTuple):
    epsilon: float

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        size = x.shape[-1]
        centered = RmsNorm(self.epsilon)(ctx, x - x.mean(axis=-1, keepdims=True), name)

        def weights() -> Array:
            """The bias counts as a second vector beside the normalized one."""
            each = (ctx.ranges.stats.values(f"{name}.{x}", size) for x in ("weight", "bias"))
            return np.asarray(math.sqrt(2) * np.hypot(*each))

        y = centered + ctx.weight(f"{name}.bias", size)
        ctx.uses.made_from(y, f"{name}.weight", f"{name}.bias")
        return ctx.ranges.after_norm(y, weights, size)
