"""The gated delta net, a linear attention whose state is one matrix for each head.

The matrix maps keys to values. Each token first lets it decay. It then looks its own key up, and
moves what it finds a share `beta` of the way to its own value. Its query reads the result.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.config import MAX_HEAD_SIZE, Settings
from fusewright.ir.dtypes import F32
from fusewright.models.context import ForwardContext
from fusewright.models.layers.activations import SILU, Activation, softplus
from fusewright.models.layers.convolution import MAX_TAPS, causal_convolution
from fusewright.models.layers.linear import down, merge_heads, split_heads, up
from fusewright.models.layers.norms import RmsNorm
from fusewright.tensor.arrange import repeat, tile
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import exp, rsqrt, sigmoid


class GatedDeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float
    activation: Activation = SILU
    gate: Activation = SILU
    is_tiled: bool = False
    """Whether value head i has the key head i % key_heads. Otherwise neighbours share one."""

    @staticmethod
    def read(config: Settings) -> GatedDeltaNet:
        heads = [config.count(f"linear_num_{x}_heads") for x in ("key", "value")]
        if heads[1] % heads[0]:
            raise config.error("linear_num_key_heads", "must divide linear_num_value_heads")
        sizes = (config.count(f"linear_{x}_head_dim", 128, MAX_HEAD_SIZE) for x in ("key", "value"))
        return GatedDeltaNet(
            *(heads[0], heads[1], next(sizes), next(sizes)),
            taps=config.count("linear_conv_kernel_dim", 4, MAX_TAPS),
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=Activation.read(config, "hidden_act", "silu"),
            is_tiled=config.flag("linear_value_heads_are_tiled"),
        )

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        sharing = self.value_heads // self.key_heads
        # A rank's share of tiled value heads would need the keys of every rank.
        ctx = ctx.sharded_if(1 if self.is_tiled and sharing > 1 else self.key_heads)
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        widths = {"q": keys, "k": keys, "v": values}
        *qkv, z, b, a = up(ctx, x, self._projections(ctx, name, widths))
        q, k, v = causal_convolution(
            ctx, qkv, f"{name}.conv1d", self.taps, False, self.activation.function
        )
        q, k = (_unit_length(split_heads(ctx, y, self.key_size)) for y in (q, k))
        q, k = (
            tile(y, (1, sharing, 1)) if self.is_tiled else repeat(y, sharing, 1) for y in (q, k)
        )
        rate, offset = (
            ctx.weight(f"{name}.{x}", self.value_heads, role="up").astype(F32)
            for x in ("A_log", "dt_bias")
        )
        decay, v = exp(-exp(rate) * softplus(a + offset)), split_heads(ctx, v, self.value_size)
        state = v.shape[1], self.key_size, self.value_size
        y = ctx.states.scan(
            _delta_rule, [state], (q * self.key_size**-0.5, k, v, decay, sigmoid(b))
        )
        y = RmsNorm(self.epsilon)(ctx, y, f"{name}.norm")
        y = self.gate(ctx, split_heads(ctx, z, self.value_size), y)
        return down(ctx, merge_heads(ctx, y), f"{name}.out_proj", x.shape[-1])

    def _projections(
        self, ctx: ForwardContext, name: str, widths: dict[str, int]
    ) -> dict[str, int]:
        """The modules for q, k, v, z, b and a, which checkpoints join in several ways."""
        prefix, groups = f"{name}.in_proj_", self.key_heads
        qkv = {prefix + part: width for part, width in widths.items()}
        qkvz, ba = qkv | {f"{prefix}z": widths["v"]}, {prefix + x: self.value_heads for x in "ba"}
        ctx.stored.join(f"{prefix}qkvz", qkvz, groups)
        ctx.stored.join(f"{prefix}qkv_z", qkvz)
        ctx.stored.join(f"{prefix}ba", ba, groups)
        ctx.stored.join(f"{prefix}b_a", ba)
        ctx.stored.join(f"{prefix}qkv", qkv)
        if not ctx.stored.has(f"{prefix}q.weight"):
            ctx.stored.split(f"{prefix}qkv", qkv)  # An error then names the usual tensor.
        if self.is_tiled:
            heads = np.arange(self.value_heads).reshape(self.key_heads, -1).T.ravel()
            values = (heads[:, None] * self.value_size + np.arange(self.value_size)).ravel()
            for part, order in zip("vzba", (values, values, heads, heads), strict=True):
                ctx.stored.reordered(prefix + part, order)
            ctx.stored.reordered(f"{name}.out_proj", values, of_inputs=True)
        return qkvz | ba


def _unit_length(x: Tensor) -> Tensor:
    return x * rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


def _delta_rule(carry: tuple[Tensor], row: tuple[Tensor, ...]) -> tuple[tuple[Tensor], Tensor]:
    q, k, v, decay, beta = row
    [state] = carry  # [heads, key_size, value_size]
    change = (v - (state * k[..., None]).sum(axis=-2) * decay[:, None]) * beta[:, None]
    state = state * decay[:, None, None] + k[..., None] * change[:, None]
    return (state,), (state * q[..., None]).sum(axis=-2)
