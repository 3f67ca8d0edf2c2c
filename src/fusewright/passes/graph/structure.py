"""Questions about the graph that the recognizers and the fuser share.

A *read* is a load expression: `read.attr` is the node, and `read.indices` the element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias, TypeGuard

from fusewright.ir import build
from fusewright.ir.expr import Expr, find, loaded_atoms, postorder
from fusewright.ir.graph import Compute, Node, is_map
from fusewright.ir.index import Index, IndexLike, Var
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import substitute

Role: TypeAlias = Literal["batch", "row", "column"]
"""What an axis of a matmul is: row is M, column is N, and the depth that it sums over is K."""
MAX_NEAR_MAPS = 64
MAX_TABLE = 256


def is_anchor(node: Node) -> TypeGuard[Compute]:
    """Whether a node is a contraction or an attention, which a kernel is built around."""
    return isinstance(node, Compute) and node.body.op in (Op.DOT, Op.ATTEND)


def is_fold(node: Node, kind: Fold | None = None) -> TypeGuard[Compute]:
    return isinstance(node, Compute) and node.body.op is Op.FOLD and kind in (None, node.body.attr)


def is_dot(node: Node) -> TypeGuard[Compute]:
    """Whether a node is a recognized contraction."""
    return isinstance(node, Compute) and node.body.op is Op.DOT


def is_statistic(node: Node) -> bool:
    """Whether a node is the greatest score or the total of each row of an attention."""
    return is_anchor(node) and node.body.op is Op.ATTEND and node.body.attr.kind.is_statistic


def is_pinned(node: Node) -> bool:
    """Whether the program asks for a node to be stored."""
    return isinstance(node, Compute) and node.pinned


def readers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For any node, those of `nodes` that read it."""
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            found[source].append(node)
    return found


def sources(*exprs: Expr) -> list[Node]:
    """The nodes that the expressions load from, for values or for positions."""
    return list(dict.fromkeys(load.attr for load in find(Op.LOAD, *exprs)))


def upstream(nodes: Iterable[Node], through: Callable[[Node], bool] = is_map) -> list[Node]:
    """`nodes` and their inputs, going on through each node that passes `through`. Inputs first."""
    return list(postorder(nodes, lambda node: node.inputs if through(node) else ()))


def terms_at(read: Expr, step: IndexLike) -> list[Expr]:
    """The operands of the reduction that `read` loads from, at one step of its loop.

    For the read `y[m, n]` of `y = x @ w` they are `x[m, step]` and `w[step, n]`.
    """
    node = read.attr
    at: dict[Var, IndexLike] = dict(zip(node.axes, read.indices, strict=True))
    return [substitute(arg, {**at, node.body.var: step}) for arg in node.body.args]


def weight_index_at(read: Expr) -> Expr | None:
    """The loaded index that picks the expert's weight, for a read of a contraction that has one."""
    indices = read.attr.body.indices
    return read.attr.at(read.indices, build.index(indices[1])) if indices[1:] else None


def value_reads(e: Expr) -> list[Expr]:
    """The loads whose values make `e`, through maps. Loads that give positions are left out."""

    def inner(x: Expr) -> Sequence[Expr]:
        return [x.attr.at(x.indices)] if x.op is Op.LOAD and is_map(x.attr) else x.args

    return [x for x in postorder([e], inner) if x.op is Op.LOAD]


def near_reads(e: Expr) -> list[Expr]:
    """Like `value_reads`, but breadth first and through at most `MAX_NEAR_MAPS` maps.

    A residual stream is a chain of maps as long as the network, so following it to the end for each
    matmul would take quadratic time.
    """
    reached, seen, maps = [e], {e}, 0
    for x in reached:
        inner = x.args
        if x.op is Op.LOAD and is_map(x.attr) and (maps := maps + 1) <= MAX_NEAR_MAPS:
            inner = (x.attr.at(x.indices),)
        reached += (y for y in dict.fromkeys(inner) if y not in seen)
        seen.update(inner)
    return [x for x in reached if x.op is Op.LOAD]


def value_loads(*exprs: Expr) -> list[Expr]:
    """The loads in the expressions themselves, without those that only give positions."""
    return [x for x in postorder(exprs, lambda e: e.args) if x.op is Op.LOAD]


def value_sources(*exprs: Expr) -> list[Node]:
    """Like `sources`, without the nodes that only give positions."""
    return list(dict.fromkeys(load.attr for load in value_loads(*exprs)))


def table_key(code: Expr) -> Expr | None:
    """The integer that looks `code` up in a small table, if `code` is such a look-up."""
    keys = loaded_atoms(code.indices) if code.op is Op.LOAD else []
    small = len(keys) == 1 and keys[0].limit.high <= MAX_TABLE and keys[0].free == code.free
    return keys[0].value if small else None


def looked_up(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that `nodes` read at positions which come from data."""
    loads = (load for node in nodes for load in node.loads if load.children)
    return list(dict.fromkeys(load.attr for load in loads))


def attention_operands(attend: Expr) -> tuple[Expr, Expr, Expr]:
    """The query, the keys and the values."""
    (dot,) = find(Op.DOT, attend.args[0])
    return dot.args[0], dot.args[1], attend.args[1]


def roles(anchor: Compute) -> list[Role]:
    """The role of each axis of a contraction or an attention, by which operands depend on it.

    An axis is a row if the weight ignores it, a column if only the weight depends on it, and a
    batch axis if both operands do. The index of an expert counts as part of the activation. For an
    attention, the keys and the values take the weight's place.
    """
    left, right = (arg.free for arg in anchor.body.args)
    left = left.union(*(choice.free for choice in anchor.body.indices[1:]))
    if anchor.body.op is Op.ATTEND:
        right |= attention_operands(anchor.body)[1].free
    return [
        "row" if axis not in right else "batch" if axis in left else "column"
        for axis in anchor.axes
    ]


def roles_along(loop: Var, *reads: Expr) -> set[Role]:
    """The roles of the axes along which reads of anchors move as `loop` runs."""
    pairs = (pair for read in reads for pair in zip(roles(read.attr), read.indices, strict=True))
    return {role for role, x in pairs if loop in x.free}


def row_extents(anchor: Compute) -> list[Index]:
    return [size for size, role in zip(anchor.shape, roles(anchor), strict=True) if role == "row"]
