"""From a module's trace to tensor code for one whole sequence, over the checkpoint's weights."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from fusewright.exported import matrices
from fusewright.exported.capture import Capture
from fusewright.exported.matrices import PRODUCTS
from fusewright.exported.sequence import Sequence, inlined
from fusewright.exported.weights import Weights
from fusewright.frontends.aten.importer import Importer, example, is_number, line_of, lines_of
from fusewright.frontends.aten.table import Unsupported, dtype_of
from fusewright.ir import build, dtypes, graph
from fusewright.ir.dtypes import F32, I64, Array, DType
from fusewright.ir.expr import postorder
from fusewright.ir.graph import Input
from fusewright.ir.index import Symbol, Var, as_index
from fusewright.ir.ops import Fold, Op
from fusewright.ir.signature import Shape
from fusewright.models.context import ForwardContext
from fusewright.tensor.arrange import arange, asarray, broadcast_to, concat
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import TracedOp, any_position, replace_axis, written_at
from fusewright.tensor.reductions import matmul

aten = torch.ops.aten
MIN_BAND = 16
"""A smaller square buffer is no table of positions."""


def lower(ctx: ForwardContext, captured: Capture, weights: Weights) -> tuple[Sequence, graph.Node]:
    """The sequence that the code is a function of, and its logits: [1, length, vocabulary]."""
    return _Lowering(ctx, captured, weights).run()


class _Lowering:
    def __init__(self, ctx: ForwardContext, captured: Capture, weights: Weights):
        self._ctx, self._module, self._weights = ctx, captured.module, weights
        self._importer, fx = Importer(captured.graph), captured.graph.graph
        ids, *inputs = fx.find_nodes(op="placeholder")
        self._names = dict(zip(inputs, captured.names, strict=True))
        self._results = fx.output_node().args[0]
        needed = set(postorder(self._results, lambda node: node.all_input_nodes))
        self._nodes = [node for node in fx.nodes if node in needed and node is not ids]
        length = Symbol("length", 2, max(captured.max_positions, 3), 1)
        self._importer.sizes.name(example(ids).shape[1], length)
        shape = as_index(1), as_index(length)
        self._sequence = Sequence(length, Input(shape=shape, dtype=I64, position=0))
        self._values: dict[Node, Any] = {ids: Tensor(self._sequence.ids)}
        self._stored_types: dict[Node, DType] = {}
        """The trace is in float32, but a matmul may take a weight in the type that it came in."""
        self._buffers = dict(self._module.named_buffers(remove_duplicate=False))
        parameters = {node for node, name in self._names.items() if name not in self._buffers}
        products = (node for node in self._nodes if node.target in PRODUCTS)
        self._matrices = {x: y for x in products if (y := matrices.matrix_of(x, parameters))}

    def run(self) -> tuple[Sequence, graph.Node]:
        for node in self._nodes:
            try:
                with written_at(*lines_of(node)):
                    self._values[node] = self._value(node)
            except Unsupported as error:
                name = getattr(node.target, "overloadpacket", node.target)
                problem = f"`{getattr(name, '__name__', name)}` cannot compile, because "
                raise Unsupported(problem + error.problem, at=line_of(node)) from None
        for node in self._results[1:]:
            if not self._counts_tokens(self._values[node].node):
                problem = "`max` cannot compile, because it is taken over the whole sequence"
                raise Unsupported(problem, at=line_of(node))
        self._weights.skip_others()
        return self._sequence, self._values[self._results[0]].node

    def _counts_tokens(self, node: graph.Node) -> bool:
        """Whether it holds the positions from 0 to `length - 1`, perhaps several times."""
        axes = graph.axes_of(node.shape)
        counters = (x for x in axes if x.extent.atom is self._sequence.length)
        return inlined(node[axes]) in map(build.index, counters)

    def _value(self, node: Node) -> Any:
        if node in self._names:
            return self._stored(node, self._names[node])
        if is_number(node):
            if (size := self._importer.size(node)) is None:
                raise Unsupported("it gives a number that depends on data or on the length")
            return size
        if node.target in PRODUCTS and node.kwargs.get("beta", 1) and node.kwargs.get("alpha", 1):
            return self._product(node)
        if node.target is aten.cumsum.default:
            return self._running_sum(node)
        made = example(node)
        for each in made if isinstance(made, list | tuple) else [made]:
            sizes = (x for x in getattr(each, "shape", ()) if not isinstance(x, int))
            if not all(x.node.has_hint() for x in sizes):
                raise Unsupported("the shape of its result depends on data")
        return self._importer.lower(node, self._values)

    def _stored(self, node: Node, name: str) -> Tensor:
        """A parameter or a buffer, in the type that the trace has for it."""
        dtype = dtype_of(example(node).dtype)
        if name in self._buffers:
            is_saved = self._weights.has(name)
            values = self._weights.values(name) if is_saved else self._buffers[name].numpy()
            return _band(values.astype(dtype, copy=False))
        if not dtypes.is_float(dtype) and self._weights.has(name):
            return asarray(self._weights.values(name).astype(dtype))
        vocabulary = example(self._results[0]).shape[-1]
        is_looked_up = any(x.target is aten.embedding.default for x in node.users)
        if is_looked_up and example(node).shape[0] >= vocabulary:
            table = self._weights.tensor(name, role="embedding")
            self._stored_types[node] = table.dtype
            return table.astype(dtype)
        if not (products := [x for x, y in self._matrices.items() if y.parameter is node]):
            return self._weights.tensor(name, is_exact=True).astype(dtype)
        role = "head" if products[0] is next(reversed(self._matrices)) else ""
        axis, is_router = self._matrices[products[0]].depth_axis, matrices.is_router(products[0])
        weight = self._weights.tensor(name, axis, role, is_exact=is_router)
        self._stored_types[node] = F32 if is_router else weight.dtype
        return weight.astype(dtype)

    def _product(self, node: Node) -> Tensor:
        """A matmul. One with a weight follows the context's rules for types."""
        first = PRODUCTS[node.target]
        a, b = (self._values[x] for x in node.args[first : first + 2])
        if matrix := self._matrices.get(node):
            x, weight = (b.mT, a) if matrix.is_left else (a, b.mT)
            weight = weight.astype(self._stored_types.get(matrix.parameter, weight.dtype))
            # A weight that is stored in sections gets a matmul for each, so that each stays packed.
            sections = self._weights.sections.get(self._names[matrix.parameter], [])
            is_whole = sum(sections) == weight.shape[-2]
            ends = pairwise(accumulate(sections, initial=0)) if is_whole else [(0, None)]
            parts = [self._ctx.matmul(x.astype(F32), weight[..., i:j, :]) for i, j in ends]
            y = concat(parts, axis=-1) if parts[1:] else parts[0]
            y = y.mT if matrix.is_left else y
        else:
            y = matmul(a, b, dtype=dtype_of(example(node).dtype))
        if (alpha := node.kwargs.get("alpha", 1)) != 1:
            y = y * alpha
        if first:
            bias, beta = self._values[node.args[0]], node.kwargs.get("beta", 1)
            y = y + (bias if beta == 1 else bias * beta)
        return y.astype(dtype_of(example(node).dtype))

    def _running_sum(self, node: Node) -> Tensor:
        """A sum of the terms up to each place. That of a constant, as of a mask of ones, counts."""
        x = self._values[node.args[0]].astype(dtype_of(example(node).dtype)).node
        axis = node.args[1] % len(x.shape)
        term, over = inlined(x[any_position(x.shape)]), Var("r", x.shape[axis])

        def define(at: Shape) -> Any:
            if term.op is Op.CONST:
                return build.op(Op.MUL, build.cast(build.index(at[axis] + 1), x.dtype), term)
            counts = build.op(Op.LE, build.index(over), build.index(at[axis]))
            zero = build.const(0, x.dtype)
            return build.fold(
                Fold.SUM, over, build.select(counts, x[replace_axis(at, axis, over)], zero)
            )

        return Tensor(TracedOp("cumsum").compute(x.shape, define))


def _band(values: Array) -> Tensor:
    """A buffer as a tensor. Older models keep their mask in one, which becomes a formula again.

    That mask has ones on the diagonal and on some of the diagonals below it, and zeros elsewhere.
    """
    size = values.shape[-1] if values.ndim > 1 else 0
    if size >= MIN_BAND and values.size == size * size:
        width = int(np.count_nonzero(values.reshape(size, size)[-1]))
        band = np.tri(size, dtype=bool) & ~np.tri(size, k=-width, dtype=bool)
        if np.array_equal(values.reshape(size, size), band):
            rows, columns = arange(size)[:, None], arange(size)
            inside = (columns <= rows) & (columns > rows - width)
            return broadcast_to(inside.astype(values.dtype), values.shape)
    return asarray(values)
