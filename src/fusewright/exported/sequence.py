"""Questions about tensor code that is a function of one whole sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fusewright.errors import Error
from fusewright.ir import build, dtypes
from fusewright.ir.expr import Expr, postorder, walk
from fusewright.ir.graph import Compute, Constant, Input, Node, is_map
from fusewright.ir.index import Index, Symbol, Var, as_index
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter


@dataclass
class Sequence:
    length: Symbol
    ids: Input
    """int64 [1, length]."""
    _first: dict[object, Node] = field(default_factory=dict)
    _varies: dict[Node, bool] = field(default_factory=dict)
    _reads_tokens: dict[Node, bool] = field(default_factory=dict)

    @property
    def token(self) -> Var:
        """Stands for any one position."""
        return Var("t", as_index(self.length))

    def is_long(self, size: Index) -> bool:
        """Whether a size or an index has the length in it."""
        return self.length in size.every_atom

    def has_length(self, *exprs: Expr) -> bool:
        return any(self.is_long(x) for e in walk(*exprs) for x in e.indices)

    def positions_read(self, load: Expr) -> set[Var]:
        """The variables that choose which tokens a load reads."""
        pairs = zip(load.indices, load.attr.shape, strict=True)
        return {x for at, size in pairs if self.is_long(size) for x in at.free}

    def varies(self, node: Node) -> bool:
        """Whether a node depends on the sequence at all. Weights and tables do not."""
        self._mark(node)
        return self._varies[node]

    def reads_tokens(self, node: Node) -> bool:
        """Whether it depends on the tokens themselves. Masks and RoPE's angles do not."""
        self._mark(node)
        return self._reads_tokens[node]

    def unique(self, node: Node) -> Node:
        """The first node that was given here with this shape and these formulas."""
        return self._first.setdefault((node.shape, node.exprs), node)

    def _mark(self, root: Node) -> None:
        known = self._varies
        for node in postorder([root], lambda x: () if x in known else x.inputs):
            if node not in known:
                is_long = any(map(self.is_long, node.shape)) or self.has_length(*node.exprs)
                known[node] = is_long or any(known[x] for x in node.inputs)
                reads = (self._reads_tokens[x] for x in node.inputs)
                self._reads_tokens[node] = node is self.ids or any(reads)


def inlined(e: Expr, inlines: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """`e`, with the formula of a map in place of each load from it that passes `inlines`."""

    def expand(load: Expr) -> Expr:
        if isinstance(load.attr, Constant) and load.attr.held.size == 1:
            return build.const(load.attr.held.item(), load.dtype)
        if (known := _constant_fold(load.attr)) is not None:
            return known
        return load.attr.at(load.indices) if is_map(load.attr) and inlines(load) else load

    while (new := Rewriter(loads=expand)(e)) is not e:
        e = new
    return e


def _constant_fold(node: Node) -> Expr | None:
    """The result of a reduction of equal integers, such as a count of padding where none is."""
    if not isinstance(node, Compute) or not node.reduces or dtypes.is_float(node.dtype):
        return None
    if node.body.var.extent.constant is not None or node.body.attr is Fold.ARGMAX:
        return None
    term = inlined(node.body.args[0])
    is_unchanged = node.body.attr in (Fold.MAX, Fold.MIN) or term.value == 0
    return term if term.op is Op.CONST and is_unchanged else None


def in_order(variables: Iterable[Var]) -> list[Var]:
    return sorted(variables, key=lambda x: x.name)


class NotStepwise(Error):
    """A node cannot be computed a token at a time."""

    def __init__(self, node: Node, problem: str):
        super().__init__(f"`{node.origin.op}` cannot compile, because {problem}", at=node.origin.at)
