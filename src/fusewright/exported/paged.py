"""An `Attention` of a whole sequence, as attention of a step's tokens over the paged KV cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from fusewright.exported.attention import DOT, Attention
from fusewright.ir.dtypes import F32
from fusewright.ir.expr import Expr
from fusewright.ir.graph import Node
from fusewright.ir.index import clamp
from fusewright.ir.ops import Attend, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.models.context import ForwardContext
from fusewright.models.layers.attention import attend, cached, products, visible_scores
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import TracedOp, any_position
from fusewright.tensor.pointwise import exp


def paged(
    ctx: ForwardContext,
    node: Attention,
    rows_of: Callable[[Node], Tensor],
    formula: Expr,
    per_key: Mapping[Expr, Node],
) -> Tensor:
    """[tokens, heads, size]. `formula` is the score, with a hole for each of `per_key`."""
    _, window, is_chunked = node.mask
    q, *others = node.operands
    # Layers that read the same keys and values, as some of Gemma's do, share a cache.
    keys, *values = (
        ctx.shared((x, window), partial(cached, ctx, rows_of(x), window)) for x in others
    )

    def score(dots: Tensor, *_: Tensor) -> Tensor:
        row, head, _one, key = at = any_position(dots.node.shape)
        filled = {DOT: dots.node[at]}
        for hole, x in per_key.items():
            append = partial(ctx.states.append, rows_of(x)[..., None], F32, window)
            filled[hole] = ctx.shared((x, window), append).node[row, head, key, 0]
        # The cache may have room past the last position, where tables of positions end.
        moved = {node.head: head, node.key: clamp(key, node.key.high)}
        body = Rewriter(exact=filled)(substitute(formula, moved))
        return Tensor(TracedOp("score").compute(dots.node.shape, lambda _: body))

    is_scaled = formula.op is Op.MUL and formula.args[0] is DOT
    factor = formula.args[1].value if is_scaled else formula is DOT
    scale, change = (float(factor), None) if factor else (1.0, score)
    if node.kind is Attend.SOFTMAX:
        sinks = Tensor(node.sinks) if node.sinks else None
        operands = rows_of(q), keys, values[0], scale, window
        return attend(ctx, *operands, is_chunked=is_chunked, score=change, sinks=sinks)
    dots = products(ctx, rows_of(q), keys)
    scores = visible_scores(dots, ctx.positions, scale, window, is_chunked, change)
    greatest = scores.max(axis=-1, keepdims=True)
    return exp(scores - greatest).sum(axis=-1) if node.kind is Attend.TOTAL else greatest[..., 0]
