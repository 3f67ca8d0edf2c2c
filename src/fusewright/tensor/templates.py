"""Trace a function once, and apply it to many tensors of the same types.

Dequantizing a weight takes dozens of maps, and a model has hundreds of weights in a few layouts. A
template composes the maps into one formula, as fusion would later. Each use is then one node, which
is that formula over other arrays, so neither tracing nor the passes repeat the steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.ir.expr import Expr
from fusewright.ir.graph import Compute, Input, Node, is_map, ordered
from fusewright.ir.rewrite import Rewriter
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import TracedOp

MAX_OPERATIONS = 256
"""A longer formula keeps its steps, since fusion can cut a formula only between two nodes."""


class Template:
    """`function`, for arguments with the shapes and types of `examples`."""

    def __init__(self, name: str, function: Callable[..., Tensor], examples: Sequence[Tensor]):
        self._name, self._function = name, function
        types = ((x.node.shape, x.dtype) for x in examples)
        self._inputs = [Input(shape=x, dtype=y, position=i) for i, (x, y) in enumerate(types)]
        self._node = _composed(function(*map(Tensor, self._inputs)).node)

    def __call__(self, *args: Tensor) -> Tensor:
        if self._node is None:
            return self._function(*args)
        given = dict[Node, Node](zip(self._inputs, (x.node for x in args), strict=True))
        body = Rewriter(loads=lambda e: given.get(e.attr, e.attr)[e.indices])(self._node.body)
        return Tensor(replace(self._node, body=body, origins=(TracedOp(self._name).origin,)))


def _composed(result: Node) -> Compute | None:
    """One map that equals `result`, if only maps lead to it."""
    bodies: dict[Node, Expr] = {}

    def inlined(load: Expr) -> Expr:
        return load.attr.at(load.indices, bodies[load.attr]) if load.attr in bodies else load

    inline = Rewriter(loads=inlined)
    for node in (x for x in ordered([result]) if x.exprs):
        if not is_map(node) or node.checks:
            return None
        bodies[node] = inline(node.body)
        if bodies[node].tree_size > MAX_OPERATIONS:
            return None
    return replace(result, body=bodies[result]) if is_map(result) else None
