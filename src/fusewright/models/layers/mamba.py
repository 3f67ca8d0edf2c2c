"""Mamba-2, a selective state space whose state is one matrix for each head.

Each token takes a step `dt` of its own: the state decays by `exp(-rate * dt)`, and gains the outer
product of `b` and `dt * x`. `c` then reads it. A group of heads shares its `b` and its `c`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fusewright.checkpoints.config import Settings
from fusewright.ir.dtypes import F32
from fusewright.models.context import ForwardContext
from fusewright.models.layers.activations import SILU, Activation, softplus
from fusewright.models.layers.convolution import causal_convolution
from fusewright.models.layers.linear import down, split_heads, up
from fusewright.models.layers.norms import RmsNorm
from fusewright.tensor.arrange import repeat
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import clip, exp, silu


class Mamba2(NamedTuple):
    heads: int
    size: int
    groups: int
    state_size: int
    taps: int
    epsilon: float
    activation: Activation = SILU
    bias: bool = False
    convolution_bias: bool = True
    step_limits: tuple[float, float] = 0, math.inf

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        ctx, hidden_size = ctx.sharded_if(self.groups), x.shape[-1]
        inner, shared = self.heads * self.size, self.groups * self.state_size
        widths = {"x": inner, "b": shared, "c": shared}
        layers = {
            f"{name}.in_proj.{x}": n for x, n in {"z": inner, **widths, "dt": self.heads}.items()
        }
        ctx.stored.split(f"{name}.in_proj", layers)
        z, *xbc, dt = up(ctx, x, layers, self.bias)
        x, b, c = causal_convolution(
            ctx, xbc, f"{name}.conv1d", self.taps, self.convolution_bias, self.activation.function
        )
        x, sharing = split_heads(ctx, x, self.size), self.heads // self.groups
        b, c = (repeat(split_heads(ctx, y, self.state_size), sharing, axis=1) for y in (b, c))
        rate, offset, skip = (
            ctx.weight(f"{name}.{x}", self.heads, role="up").astype(F32)
            for x in ("A_log", "dt_bias", "D")
        )
        dt = clip(softplus(dt + offset), *self.step_limits)
        rows = x * dt[..., None], b, c, exp(-exp(rate) * dt)
        y = ctx.states.scan(_step, [(x.shape[1], self.state_size, self.size)], rows)
        y = (y + x * skip[:, None]).reshape(z.shape) * silu(z)
        y = RmsNorm(self.epsilon).in_groups(ctx, y, f"{name}.norm", inner // self.groups, "up")
        return down(ctx, y, f"{name}.out_proj", hidden_size, self.bias)


def step_limits(config: Settings, name: str) -> tuple[float, float]:
    """transformers writes an infinity as `{"__float__": "Infinity"}`."""
    limits = config.values.get(name) or [0, math.inf]
    if isinstance(limits, list) and limits[1:] in ([math.inf], [{"__float__": "Infinity"}]):
        return config.with_values({name: limits[:1]}).numbers(name, 1)[0], math.inf
    low, high = config.numbers(name, 2)
    return low, high


def _step(carry: tuple[Tensor], row: tuple[Tensor, ...]) -> tuple[tuple[Tensor], Tensor]:
    x, b, c, decay = row
    state = carry[0] * decay[:, None, None] + b[..., None] * x[:, None]  # [heads, state_size, size]
    return (state,), (state * c[..., None]).sum(axis=-2)
