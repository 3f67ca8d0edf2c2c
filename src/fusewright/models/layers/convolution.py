"""Short causal convolutions over time, whose state is a sequence's last few inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from operator import add, mul
from typing import NamedTuple

from fusewright.models.context import ForwardContext
from fusewright.models.layers.linear import down, up
from fusewright.tensor.arrange import concat, split
from fusewright.tensor.core import Tensor

MAX_TAPS = 16


def causal_convolution(
    ctx: ForwardContext,
    xs: Sequence[Tensor],
    name: str,
    taps: int,
    bias: bool = False,
    activation: Callable[[Tensor], Tensor] = lambda y: y,
) -> list[Tensor]:
    """Convolves each channel of some "up" layers' results with taps of its own.

    The module `name` holds the taps of all of `xs`, one after another.
    """
    widths = [x.shape[1] * (ctx.ranks.total if ctx.role("up") else 1) for x in xs]
    vectors = ctx.stored.columns(f"{name}.weight", widths, taps)
    vectors += ctx.stored.columns(f"{name}.bias", widths, 1) if bias else []
    weights = [ctx.weight(each, sum(widths), role="up") for each in vectors]

    def step(earlier: tuple[Tensor, ...], row: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        seen = *earlier, row
        return seen[1:], activation(reduce(add, (*map(mul, seen, weights), *weights[taps:])))

    x = concat(xs, axis=1)
    y = ctx.states.scan(step, [x.shape[1:]] * (taps - 1), x) if taps > 1 else step((), x)[1]
    return [*split(y, [*accumulate(each.shape[1] for each in xs[:-1])], axis=1)]


class ShortConvolution(NamedTuple):
    """A gated convolution in place of attention: `out(c * convolution(b * x))`."""

    width: int
    taps: int
    bias: bool = False

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return {"hidden_size": self.width}

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        layers = {f"{name}.in_proj.{part}": self.width for part in "bcx"}
        ctx.stored.split(f"{name}.in_proj", layers)
        b, c, x = up(ctx, x, layers, self.bias)
        [y] = causal_convolution(ctx, [b * x], f"{name}.conv", self.taps, self.bias)
        return down(ctx, c * y, f"{name}.out_proj", self.width, self.bias)
