"""The MLP of a layer, with or without a gate."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.models.context import ForwardContext
from fusewright.models.layers.activations import SILU, Activation
from fusewright.models.layers.linear import down, up
from fusewright.tensor.core import Tensor


class Mlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or with one input module, `down(activation(up(x)))`."""

    width: int
    activation: Activation = SILU
    bias: bool = False
    inputs: tuple[str, ...] = "gate_proj", "up_proj"
    output: str = "down_proj"
    joined: str = "gate_up_proj"
    """The module that holds both inputs, in checkpoints that have it."""

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {"intermediate_size": self.width}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        layers = {f"{name}.{each}": self.width for each in self.inputs}
        ctx.stored.join(f"{name}.{self.joined}", layers)
        hidden = self.activation(ctx, *up(ctx, x, layers, self.bias))  # [tokens, width]
        return down(ctx, hidden, f"{name}.{self.output}", x.shape[-1], self.bias)
