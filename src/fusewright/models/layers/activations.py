"""Activation functions, alone or as the gate of a GLU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.config import Settings
from fusewright.ir.dtypes import Array
from fusewright.models.context import ForwardContext
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import (
    clip,
    exp,
    gelu,
    log1p,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    square,
    tanh,
)


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    growth: Callable[[Array], Array] = np.asarray
    """From a bound on its argument to one on its result. By default, no magnitude grows."""
    limit: float = math.inf
    """In a GLU, the gate is clamped from above to this, and the other factor from both sides."""
    offset: float = 0
    """In a GLU, it is then added to the other factor."""

    @staticmethod
    def read(config: Settings, name: str, default: str) -> Activation:
        return ACTIVATIONS[config.choice(name, [*ACTIVATIONS], default)]

    def __call__(self, ctx: ForwardContext, x: Tensor, other: Tensor | None = None) -> Tensor:
        """`function(x)`, or as a GLU, `function(x) * other`."""
        if other is None:
            return ctx.ranges.derive(self.function(x), self.growth, x)
        gate, factor = x, other
        if self.limit < math.inf:
            gate, factor = minimum(x, self.limit), clip(other, -self.limit, self.limit)

        def bound(of_gate: Array, of_other: Array) -> Array:
            return np.asarray(
                self.growth(of_gate) * (np.minimum(of_other, self.limit) + self.offset)
            )

        y = self.function(gate) * (factor + self.offset if self.offset else factor)
        if factor is other and not self.offset:
            ctx.uses.proportional(y, other)
        return ctx.ranges.derive(y, bound, x, other)


def softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def soft_capped(x: Tensor, cap: float) -> Tensor:
    """A cap of 0 is none."""
    return tanh(x / cap) * cap if cap else x


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


SILU = Activation(silu)
ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], SILU),
    "gelu": Activation(gelu),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], Activation(_tanh_gelu)),
    "relu": Activation(relu),
    "relu2": Activation(lambda x: square(relu(x)), np.square),
    "sigmoid": Activation(sigmoid, np.ones_like),
}
