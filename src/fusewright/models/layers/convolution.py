"""Short causal convolutions over time, whose state is a sequence's last few inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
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
    widths: Mapping[str, int],
    taps: int,
    bias: bool,
) -> list[Tensor]:
    """Convolves each channel of some "up" layers' results with taps of its own.

    The module `name` holds the taps of all of `xs`, whose channels over all ranks are `widths`.
    """
    parts = {f"{name}.{part}": width for part, width in widths.items()}
    ctx.stored.split(name, parts)

    def weight(suffix: str, *shape: int) -> Tensor:
        each = [
            ctx.weight(f"{x}.{suffix}", n, *shape, role="up", is_exact=True)
            for x, n in parts.items()
        ]
        return concat(each, axis=0)

    x, kernel = concat(xs, axis=1), weight("weight", taps)

    def step(earlier: tuple[Tensor, ...], row: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        seen = *earlier, row
        return seen[1:], reduce(add, (each * kernel[:, i] for i, each in enumerate(seen)))

    y = ctx.states.scan(step, [x.shape[1:]] * (taps - 1), x) if taps > 1 else x * kernel[:, 0]
    ends = [sum(each.shape[1] for each in xs[:i]) for i in range(1, len(xs))]
    return [*split(y + weight("bias") if bias else y, ends, axis=1)]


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
        [y] = causal_convolution(
            ctx, [b * x], f"{name}.conv", {"x": self.width}, self.taps, self.bias
        )
        return down(ctx, c * y, f"{name}.out_proj", self.width, self.bias)
