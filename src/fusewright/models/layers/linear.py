"""Linear layers with their adapters, the embedding, the head and the residual."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from operator import add

from fusewright.ir.dtypes import F32
from fusewright.models.context import ForwardContext
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted


def linear(ctx: ForwardContext, x: Tensor, name: str, outputs: int, bias: bool = False) -> Tensor:
    """A linear layer that every rank has whole."""
    return up(ctx, x, {name: outputs}, bias, role="")[0]


def up(
    ctx: ForwardContext, x: Tensor, layers: Mapping[str, int], bias: bool = False, role: str = "up"
) -> list[Tensor]:
    """Linear layers into heads or hidden columns. `layers` gives the outputs of each module."""
    weights = {y: ctx.weight(f"{y}.weight", n, x.shape[-1], role=role) for y, n in layers.items()}
    results = []
    for name, y in _products(ctx, x, weights, layers, role).items():
        whole = y + ctx.weight(f"{name}.bias", layers[name], role=role) if bias else y
        ctx.uses.made_from(whole, f"{name}.weight", *[f"{name}.bias"] * bias)
        results.append(ctx.ranges.after_linear(whole, x, name, layers[name], bias))
    return results


def down(ctx: ForwardContext, x: Tensor, name: str, outputs: int, bias: bool = False) -> Tensor:
    """A linear layer back to the residual's width.

    On one of several ranks it gives a partial sum, which may only be scaled before `residual`.
    """
    weight = ctx.weight(f"{name}.weight", outputs, x.shape[-1], role="down")
    y = _products(ctx, x, {name: weight}, {name: outputs}, "down")[name]
    return partial_sum(ctx, y, ctx.weight(f"{name}.bias", outputs) if bias else None)


def partial_sum(ctx: ForwardContext, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """This rank's part of a "down" product plus its bias, which all ranks together add once."""
    part = y / ctx.ranks.total if ctx.is_replicated else y
    return part + bias if bias is not None and ctx.ranks.is_first else part


def residual(ctx: ForwardContext, x: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    """`x` plus its branches. Under tensor parallelism, this is the all-reduce."""
    y = ctx.ranks.all_reduce(reduce(add, others, x + first if ctx.ranks.is_first else first))
    ctx.residuals.append(y)
    return y


def embed(ctx: ForwardContext, name: str, vocabulary: int, width: int, gain: float = 1) -> Tensor:
    table = ctx.weight(f"{name}.weight", vocabulary, width, role="embedding")
    x = table[Trusted(ctx.tokens)].astype(F32)
    if lora := ctx.adapters({name: width}, vocabulary, "embedding", table.dtype):
        chosen = lora.picked(ctx.states.of_each_token("adapters"))
        narrow = lora.a[Trusted((chosen, slice(None), ctx.tokens))]
        x += lora.changes(narrow[:, None].astype(F32), chosen)[name]
    # With this and RoPE's tables materialized, every layer has the same kernels.
    return materialize(x * gain)


def head(ctx: ForwardContext, x: Tensor, name: str, vocabulary: int, tied_to: str = "") -> Tensor:
    """The logits of [n, hidden]. A stored head is used, even if it is tied to the embedding."""
    owner = tied_to if tied_to and not ctx.stored.has(f"{name}.weight") else name
    weight = ctx.weight(f"{owner}.weight", vocabulary, x.shape[-1], role="head")
    return _products(ctx, x, {name: weight}, {name: vocabulary}, "head")[name]


def _products(
    ctx: ForwardContext,
    x: Tensor,
    weights: Mapping[str, Tensor],
    outputs: Mapping[str, int],
    role: str,
) -> dict[str, Tensor]:
    """The products of `x` with some weights, plus what each row's adapter adds to them."""
    plain = {name: ctx.matmul(x, weight) for name, weight in weights.items()}
    beside = next(iter(weights.values())).dtype
    if not (lora := ctx.adapters(outputs, x.shape[-1], ctx.role(role), beside)):
        return plain
    numbers = ctx.states.of_each_token("adapters")
    chosen = lora.picked(ctx.select_for_logits(numbers) if role == "head" else numbers)
    narrow = ctx.matmul(ctx.ranges.same(x[:, None], x), lora.a[chosen])
    return plain | {name: y + plain[name] for name, y in lora.changes(narrow, chosen).items()}


def split_heads(ctx: ForwardContext, x: Tensor, size: int) -> Tensor:
    """[..., heads * size] -> [..., heads, size]."""
    y = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    return ctx.ranges.derive(y, lambda bound: bound.reshape(-1, size), x)


def merge_heads(ctx: ForwardContext, x: Tensor) -> Tensor:
    """[tokens, heads, size] -> [tokens, heads * size]. The bound still has a row for each head."""
    y = x.reshape(x.shape[0], x.shape[1] * x.shape[2])
    return ctx.ranges.derive(y, lambda bound: bound, x)
