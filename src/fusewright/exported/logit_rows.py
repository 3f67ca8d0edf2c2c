"""Computes the end of a network only for the tokens that need logits.

The end starts at the first tensor after the last layer's matmuls through which all else flows. That
is the residual stream, so the final norm and the head come after the selection.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fusewright.ir.expr import Expr, find
from fusewright.ir.graph import Compute, Node, axes_of, ordered
from fusewright.ir.index import ONE
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter
from fusewright.models.context import ForwardContext
from fusewright.passes.graph.structure import is_fold
from fusewright.tensor.core import Tensor

T = TypeVar("T")


def for_logits(ctx: ForwardContext, logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [n, vocabulary]."""
    (row,) = axes_of(ctx.tokens.node.shape)
    nodes = [x for x in ordered([logits.node]) if x.shape[:1] == (row.extent,)]
    products = [i for i, node in enumerate(nodes) if _is_product(node)]
    start = _first_cut(nodes, products[-2] if products[1:] else 0)

    # With no axes of size 1 left, the head's own result is the logits, and needs no copy.
    def squeezed(values: Sequence[T], like: Node) -> list[T]:
        return [x for x, size in zip(values, like.shape, strict=True) if size is not ONE]

    def read(load: Expr) -> Expr:
        node: Node = load.attr
        return moved[node][squeezed(load.indices, node)] if node in moved else load

    first = ctx.select_for_logits(
        Tensor(nodes[start]).reshape(squeezed(nodes[start].shape, nodes[start]))
    )
    moved = {nodes[start]: first.node}
    for node in nodes[start + 1 :]:
        if not isinstance(node, Compute) or not _reads_own_row(node, moved):
            return ctx.select_for_logits(logits)
        shape = first.node.shape[0], *squeezed(node.shape, node)[1:]
        axes = dict(zip(squeezed(node.axes, node), axes_of(shape), strict=True))
        moved[node] = replace(node, shape=shape, body=Rewriter(axes, loads=read)(node.body))
    return Tensor(moved[logits.node])


def _is_product(node: Node) -> bool:
    """Whether it is a matmul. A norm's sum of squares is none."""
    if not is_fold(node, Fold.SUM) or (term := node.body.args[0]).op is not Op.MUL:
        return False
    return term.args[0].free != term.args[1].free


def _first_cut(nodes: list[Node], earliest: int) -> int:
    """The first position from `earliest` on, such that no later node reads an earlier one."""
    positions = {node: i for i, node in enumerate(nodes)}
    cut = reach = len(nodes) - 1
    for i in range(len(nodes) - 1, earliest - 1, -1):
        cut = i if reach >= i else cut
        reach = min([reach, *(positions[x] for x in nodes[i].inputs if x in positions)])
    return cut


def _reads_own_row(node: Compute, moved: dict[Node, Node]) -> bool:
    row = node.axes[0]
    by_row = (x for x in find(Op.LOAD, node.body) if x.attr in moved or row in x.free)
    return all(x.attr in moved and x.indices[0].atom is row for x in by_row)
