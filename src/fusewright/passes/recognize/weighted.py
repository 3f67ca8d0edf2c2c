"""Recognize attention with no softmax, `f(q @ k.T) @ v`, where `f` may be a sigmoid or a ReLU.

An MLP has the same formula, and is better off as two matmuls. So this takes only what would store
a matrix that grows with a length squared. Heads must be small, keys and values must be no bound
weights, and there must be many keys: a symbolic number, or else a large one under a mask or in
several heads.

A sum of scores over a few heads has this form too, as in the indexer of sparse attention:

    score[token, j] = sum(weight[token, h] * relu(dot(q[token, h], k[j])) for h)

Here the roles are swapped. The cached keys `j` are the rows, a token's heads are their keys, and
the weights are values of one column, or ones. Nothing as large as [token, h, j] is stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import dtypes
from fusewright.ir.build import cast, const
from fusewright.ir.expr import Expr, find, walk
from fusewright.ir.graph import Compute, Node, is_map, ordered
from fusewright.ir.index import Var, product, var
from fusewright.ir.ops import Attend, Attending, Fold, Op
from fusewright.ir.rewrite import substitute
from fusewright.passes.graph.rebuild import RebuildContext, Trail, rebuild
from fusewright.passes.graph.structure import (
    is_dot,
    is_fold,
    near_reads,
    sources,
    upstream,
    value_reads,
)
from fusewright.passes.recognize.attention import attention_read, half_of
from fusewright.passes.recognize.scores import as_one_dot

MAX_HEAD, MIN_KEYS, MAX_SUMMED_HEADS = 576, 256, 256


def without_softmax(
    results: Sequence[Node], is_bound: Callable[[Node], bool], trail: Trail
) -> list[Node]:
    nodes = ordered(results)
    readers = Counter([*results, *(source for node in nodes for source in node.inputs)])

    def is_private(node: Compute, dots: Sequence[Node]) -> bool:
        """Whether only `node` reads the scores. Otherwise they are stored anyway."""
        between = [*dots]
        for each in upstream(node.inputs):
            if is_map(each) and any(source in between for source in each.inputs):
                between.append(each)
        inner = Counter(source for each in (node, *between) for source in each.inputs)
        return all(inner[x] == readers[x] for x in between)

    sums = (x for x in nodes if isinstance(x, Compute) and _is_sum(x))
    matches = ((x, _match(x, is_bound) or _match_heads(x)) for x in sums)
    chosen = {x: found.side for x, found in matches if found and is_private(x, found.dots)}
    if not chosen:
        return list(results)

    def transform(node: Node, context: RebuildContext) -> Node:
        if context.old not in chosen or not isinstance(node, Compute) or not _is_sum(node):
            return node
        if not (found := _weights_on(node, chosen[context.old])):
            return node
        half = {half_of(x) for x in node.body.args}
        how = Attending(Attend.WEIGHTED, half.pop() if len(half) == 1 else None)
        read = attention_read(node, found.key, found.weight, found.value, how, context.shared)
        return replace(node, body=cast(read, node.dtype), origins=node.origins[-1:])

    return rebuild(results, transform, trail)


class _Match(NamedTuple):
    side: int
    """Which operand of the second matmul has the weights."""
    key: Var
    weight: Expr
    value: Expr
    dots: Sequence[Node]


def _is_sum(node: Compute) -> bool:
    is_plain = is_fold(node, Fold.SUM) and type(node) is Compute
    return (is_plain or (is_dot(node) and not node.body.indices[1:])) and dtypes.is_float(
        node.dtype
    )


def _match(node: Compute, is_bound: Callable[[Node], bool]) -> _Match | None:
    keys = node.body.var.extent
    if not is_dot(node) or keys.high < MIN_KEYS:
        return None
    for side in (0, 1):
        value = node.body.args[1 - side]
        columns = product(x.extent for x in value.free - node.body.args[side].free)
        if columns.high > MAX_HEAD or _is_weight(value, is_bound):
            continue
        if not (found := _weights_on(node, side)):
            continue
        (dot,) = find(Op.DOT, found.weight)
        query, each_key = dot.args
        rows = query.free - each_key.free - found.value.free - {dot.var}
        if not rows and keys.constant is not None:  # Ragged tokens each have keys of their own.
            continue
        if dot.var.extent.high > MAX_HEAD or _is_weight(each_key, is_bound):
            continue
        pairs = {found.key, *rows}
        if any(is_dot(x.attr) and pairs <= x.free for x in value_reads(found.weight)):
            continue  # A gated MLP has a second matmul of this size.
        has_mask = any(found.key in x.free and x.free & rows for x in _tests(found.weight))
        has_heads = bool(query.free & each_key.free - {dot.var})
        is_long = keys.typical >= dot.var.extent.high + columns.high
        if keys.constant is None or (is_long and (has_mask or has_heads)):
            return found
    return None


def _match_heads(node: Compute) -> _Match | None:
    """A sum over heads, whose terms would grow with two lengths: one for each operand."""
    lengths = sum(size.constant is None for size in node.shape)
    if lengths < 2 or node.body.var.extent.high > MAX_SUMMED_HEADS:
        return None
    for side in range(len(node.body.args)):
        if (found := _weights_on(node, side)) and found.value.free <= found.weight.free:
            (dot,) = find(Op.DOT, found.weight)
            query, each_key = dot.args
            rows = query.free - each_key.free - found.value.free
            grows = all(any(x.extent.constant is None for x in y) for y in (rows, each_key.free))
            if grows and dot.var.extent.high <= MAX_HEAD:
                return found
    return None


def _weights_on(node: Compute, side: int) -> _Match | None:
    key, wide = var("j", node.body.var.extent), dtypes.widened(node.dtype)
    factors = *node.body.args, const(1, wide)
    weight, value = (substitute(factors[i], {node.body.var: key}) for i in (side, 1 - side))
    if not any(is_dot(x.attr) and key in x.free for x in near_reads(weight)):
        return None
    if not (found := as_one_dot(weight, key, wide)):
        return None
    return _Match(side, key, cast(found[0], wide), cast(value, wide), [*found[1]])


def _is_weight(e: Expr, is_bound: Callable[[Node], bool]) -> bool:
    leaves = (x for x in upstream(sources(e)) if not is_map(x))
    return all(map(is_bound, leaves))


def _tests(weight: Expr) -> list[Expr]:
    """The booleans in a weight that do not depend on its score."""
    return [x for x in walk(weight) if x.dtype == dtypes.BOOL and not find(Op.DOT, x)]
