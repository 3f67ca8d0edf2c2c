"""Substitute nodes into their readers, down to the tensors that lie in memory.

A tensor is a function of its indices, so fusing two maps is composing them. With
`a[i] = x[i] * 2` and `b[i, j] = a[j] + y[i]`, the inlined body of `b` is `x[j] * 2 + y[i]`. Where a
body would pass the `Limits`, its largest inlined input is stored instead.

A node that is read at several places is computed at each. In a chain of butterflies, as in an FFT,
the copies double at every stage, so every third stage or so is stored. A weight is exempt, because
the promise is that it is never stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from fusewright.ir import build
from fusewright.ir.expr import Expr, postorder, walk
from fusewright.ir.graph import Compute, Constant, Node
from fusewright.ir.index import TooIntricate, Var, linearize
from fusewright.ir.limits import Limits
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Buffer
from fusewright.passes.fusion.reasons import Reason
from fusewright.passes.graph.rebuild import is_tangled
from fusewright.passes.graph.structure import sources, upstream

MAX_COPIED = 32
"""A formula of up to this size may be copied any number of times."""


class MustStore(Exception):
    """A kernel can be built only if `node` is in memory first, and any `others`."""

    def __init__(self, node: Node, reason: Reason, others: Sequence[Node] = ()):
        self.node, self.reason, self.others = node, reason, others


class _Tally:
    """A set of subexpressions, with the counts that `Limits` bounds."""

    def __init__(self) -> None:
        self.exprs, self._folds, self._arrays = set[Expr](), set[Expr](), set[Node]()

    def add(self, exprs: Sequence[Expr]) -> None:
        self.exprs.update(exprs)
        self._folds.update(e for e in exprs if e.op is Op.FOLD)
        self._arrays.update(e.attr for e in exprs if e.op is Op.LOAD)

    def fits(self, limits: Limits) -> bool:
        operations, folds, arrays = len(self.exprs), len(self._folds), len(self._arrays)
        return limits.fits(operations=operations, folds=folds, arrays=arrays)


class Inliner:
    """Called on an expression, it inlines every node that this reads, up to those it `stops_at`."""

    def __init__(self, stops_at: Callable[[Node], bool], limits: Limits):
        self._stops_at, self._limits = stops_at, limits
        self.bodies: dict[Node, Expr] = {}
        """Each node that has been inlined, and its body with its own inputs inlined."""
        self._rewrite = Rewriter(loads=self._read)
        self._seen = _Tally()
        """A superset of the latest body's subexpressions. While it fits, that body does too."""
        self.fold_nodes: dict[str, Node] = {}
        """The node that each inlined fold came from, by the name of the fold's variable."""
        self._copies: dict[Node, int] = {}
        """For each body, at most how many copies of one other node it holds."""
        self._is_weight = False

    def __call__(self, e: Expr, is_weight: bool = False) -> Expr:
        self._is_weight = is_weight
        self._prepare(sources(e))
        return self._rewrite(e)

    def define(self, node: Compute) -> Expr:
        """The body of a node, even of one that its readers find in memory."""
        self._is_weight = False
        self._prepare(node.inputs)
        if node in self.bodies:
            return self.bodies[node]
        if isinstance(found := self._body_or_cut(node), Node):
            raise MustStore(found, Reason.TOO_LONG)
        return found

    def _prepare(self, nodes: Iterable[Node]) -> None:
        """Inline `nodes`. All cuts of a long chain are found at once: one by one is quadratic."""
        cuts: list[Node] = []
        for node in [*filter(self._is_pending, upstream(nodes, self._is_pending))]:
            assert isinstance(node, Compute)
            while isinstance(found := self._body_or_cut(node), Node):
                cuts.append(found)
                del self.bodies[found]
                self._rewrite, self._seen = Rewriter(loads=self._read), _Tally()
            self.bodies[node] = found
        if cuts:
            raise MustStore(cuts[0], Reason.TOO_LONG, cuts[1:])

    def _is_pending(self, node: Node) -> bool:
        return node not in self.bodies and not self._stops_at(node)

    def _expand(self, node: Compute) -> Expr:
        body = node.body
        if node.reduces:
            assert body.op is Op.FOLD, "anchors are never inlined"
            # A name of its own keeps a fold from capturing the variable of one around it.
            over = Var(f"r{len(self.fold_nodes)}", body.var.extent)
            self.fold_nodes[over.name] = node
            body = build.fold(body.attr, over, substitute(body.args[0], {body.var: over}))
        return self._rewrite(body)

    def _body_or_cut(self, node: Compute) -> Expr | Node:
        """The node's inlined body or, if that would be too long, the input to store instead."""
        inlined = (x for x in node.inputs if x in self.bodies)
        largest = max(inlined, key=lambda x: self.bodies[x].tree_size, default=None)
        if largest is None:
            self._copies[node] = 1
            return self._expand(node)
        reads = Counter[Node](load.attr for load in node.loads if load.attr in self.bodies)
        copies = {x: count * self._copies[x] for x, count in reads.items()}
        self._copies[node] = copies[most := max(copies, key=copies.__getitem__)]
        is_long = self.bodies[most].tree_size > MAX_COPIED
        if is_long and not self._is_weight and not self._limits.fits(copies=copies[most]):
            return most
        try:
            body = self._expand(node)
        except TooIntricate:
            return largest
        return largest if self._is_too_long(body) else body

    def _is_too_long(self, body: Expr) -> bool:
        seen = self._seen.exprs
        new = list(postorder([body], lambda e: [x for x in e.children if x not in seen]))
        if any(map(is_tangled, new)):
            return True
        self._seen.add(new)
        most, limits = body.tree_size, self._limits
        if self._seen.fits(limits) or limits.fits(operations=most, folds=most, arrays=most):
            return False
        self._seen = _Tally()
        self._seen.add(walk(body))
        return not self._seen.fits(limits)

    def _read(self, e: Expr) -> Expr:
        if isinstance(node := e.attr, Compute) and node in self.bodies:
            return node.at(e.indices, self.bodies[node])
        return e


def in_memory(e: Expr) -> Expr:
    """A load of a node as a load of its flat buffer."""
    if isinstance(e.attr, Constant) and e.attr.is_splat:
        return build.load(Buffer(e.attr, e.dtype), [0])
    if isinstance(e.attr, Node):
        return build.load(Buffer(e.attr, e.dtype), [linearize(e.indices, e.attr.shape)])
    return e
