"""Finds which of a trace's parameters are matrices of matmuls, and which way they are read.

`nn.Linear` holds [outputs, inputs] and GPT-2's `Conv1D` the reverse, but a format's groups must lie
along the inputs. So the axis that a matmul sums over is followed back through views, and through
the gather of experts, to the parameter. A miss costs speed and never changes a result: such a
parameter stays in floats.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.frontends.aten.importer import example
from fusewright.ir.expr import postorder

aten = torch.ops.aten
PRODUCTS = {
    aten.mm.default: 0,
    aten.bmm.default: 0,
    aten.addmm.default: 1,
    aten.baddbmm.default: 1,
}
"""For each matmul, the position of its left operand."""
_KEEP_LAST_AXES = {"clone", "_to_copy", "detach", "alias", "expand", "slice", "split_with_sizes"}
_CHOICES = aten.topk.default, aten.argmax.default, aten.max.dim


class Matrix(NamedTuple):
    """A parameter as an operand of a matmul."""

    parameter: Node
    depth_axis: int
    """The parameter's axis that is summed over: -1 or -2."""
    is_left: bool


def matrix_of(product: Node, parameters: set[Node]) -> Matrix | None:
    """The parameter that a matmul multiplies by, if any."""
    first = PRODUCTS[product.target]
    for is_left, operand in (False, product.args[first + 1]), (True, product.args[first]):
        node, axis = operand, -1 if is_left else -2
        while axis in (-1, -2) and node.op == "call_function":
            node, axis = node.args[0], _axis_before(node, axis)
        if axis in (-1, -2) and node in parameters and example(node).ndim > 1:
            return Matrix(node, axis, is_left)
    return None


def _axis_before(node: Node, axis: int) -> int:
    """Where an axis of a view lies in its source, counted from the end, or 0 if it is lost."""
    name = getattr(node.target, "overloadpacket", node.target).__name__
    if name in _KEEP_LAST_AXES or name == "getitem":
        return axis
    if not node.args or not isinstance(source := node.args[0], Node):
        return 0
    rank = example(source).ndim if isinstance(example(source), torch.Tensor) else 0
    match name:
        case "t":
            return -3 - axis
        case "transpose":
            a, b = (int(x % rank - rank) for x in node.args[1:])
            return {a: b, b: a}.get(axis, axis)
        case "permute":
            return int(node.args[1][axis] % rank - rank)
        case "index" if len(node.args[1]) == 1 and rank > 2:
            return axis
        case "select" if node.args[1] == 0 and rank > 2:
            return axis
        case "view" | "_unsafe_view" | "unsqueeze":
            return _reshaped(example(node).shape, example(source).shape, axis)
    return 0


def _reshaped(after: Any, before: Any, axis: int) -> int:
    """The axis before a reshape that ends at the same stride."""
    if not all(isinstance(x, int) for x in (*after[-2:], *before[-2:])) or len(before) < 2:
        return 0
    stride = math.prod(after[len(after) + axis + 1 :])
    return -1 if stride == 1 else -2 if stride == before[-1] else 0


def is_router(product: Node) -> bool:
    """Whether a matmul's result goes to a top-k, with no other matmul on the way."""
    count = str(example(product).numel())

    def carries_on(node: Node) -> bool:
        made = example(node)
        is_alike = isinstance(made, torch.Tensor) and str(made.numel()) == count
        return node.target in _CHOICES or (is_alike and node.target not in PRODUCTS)

    def readers(node: Node) -> list[Node]:
        return [] if node.target in _CHOICES else [*filter(carries_on, node.users)]

    return any(x.target in _CHOICES for x in postorder([product], readers))
