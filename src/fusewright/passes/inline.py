"""Substituting nodes into their readers, down to what lies in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fusewright.ir import build
from fusewright.ir.expr import Expr, walk
from fusewright.ir.graph import Compute, Constant, Node
from fusewright.ir.index import Var, linearize
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Buffer
from fusewright.passes.structure import sources, upstream

MOST_OPERATIONS = 4096
MOST_FOLDS = 80
"""Compilers take too long on one kernel beyond these."""


class MustStore(Exception):
    """A kernel can be built only if `node` is in memory first."""

    def __init__(self, node: Node, reason: str):
        self.node, self.reason = node, reason


class Inliner:
    def __init__(self, stops_at: Callable[[Node], bool]):
        self._stops_at = stops_at
        self._bodies: dict[Node, Expr] = {}
        self._rewrite = Rewriter(loads=self._read)
        self.fold_nodes: dict[str, Node] = {}
        """By the name of the fold's variable."""

    @property
    def inlined(self) -> list[Node]:
        return list(self._bodies)

    def __call__(self, e: Expr) -> Expr:
        self._prepare(sources(e))
        return self._rewrite(e)

    def define(self, node: Compute) -> Expr:
        """The body of a node, even of one that its readers find in memory."""
        self._prepare(node.inputs)
        return self._bodies.get(node) or self._expand(node)

    def _prepare(self, nodes: Iterable[Node]) -> None:
        for node in filter(self._is_pending, upstream(nodes, self._is_pending)):
            assert isinstance(node, Compute)
            self._bodies[node] = self._expand(node)

    def _is_pending(self, node: Node) -> bool:
        return node not in self._bodies and not self._stops_at(node)

    def _expand(self, node: Compute) -> Expr:
        body = node.body
        if node.reduces:
            assert body.op == "fold", "anchors are never inlined"
            # A name of its own keeps a fold from capturing the variable of one around it.
            over = Var(f"r{len(self.fold_nodes)}", body.var.extent)
            self.fold_nodes[over.name] = node
            body = build.fold(body.attr, over, substitute(body.args[0], {body.var: over}))
        body = self._rewrite(body)
        if body.tree_size > MOST_FOLDS:
            parts = list(walk(body))
            if len(parts) > MOST_OPERATIONS or sum(e.op == "fold" for e in parts) > MOST_FOLDS:
                inlined = (x for x in node.inputs if x in self._bodies)
                largest = max(inlined, key=lambda x: self._bodies[x].tree_size, default=None)
                if largest is not None:
                    raise MustStore(largest, "its formula is too long to repeat in its reader")
        return body

    def _read(self, e: Expr) -> Expr:
        if isinstance(node := e.attr, Compute) and node in self._bodies:
            return node.at(e.indices, self._bodies[node])
        return e


def in_memory(e: Expr) -> Expr:
    """A load of a node as a load of its flat buffer."""
    if isinstance(e.attr, Constant) and e.attr.is_splat:
        return build.load(Buffer(e.attr, e.dtype), [0])
    if isinstance(e.attr, Node):
        return build.load(Buffer(e.attr, e.dtype), [linearize(e.indices, e.attr.shape)])
    return e
