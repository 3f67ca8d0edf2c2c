"""Takes a sum over a sequence's tokens apart into causal attention, or refuses it.

The compiler's own recognizer finds `sum(softmax(score) * value)`. The score must be a formula of
one dot product of a query and a key, and must hide all later keys. The rest of that formula is kept
as it is, so soft caps, ALiBi and other changes to scores need no rule of their own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial, reduce

from fusewright.exported.masks import Mask, causal_mask
from fusewright.exported.sequence import NotStepwise, Sequence, in_order, inlined
from fusewright.ir import build
from fusewright.ir.dtypes import F32
from fusewright.ir.expr import Expr, find
from fusewright.ir.graph import Compute, Node, look_through_maps
from fusewright.ir.index import Index, Var, as_index, delinearize, linearize, var
from fusewright.ir.ops import Attend, Fold, Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.passes.graph.structure import is_fold, terms_at, value_loads
from fusewright.passes.recognize.softmax import Softmax, weighted_sum
from fusewright.tensor.nodes import any_position

MIXES_TOKENS = "it combines tokens in another way than causal attention does"
DOT = build.hole("dot", F32)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attention(Node):
    """[length, heads, size]: causal attention, with operands of [length, heads, size] too.

    A statistic of the scores has no values, and a size of 1.
    """

    kind: Attend
    operands: tuple[Node, ...]
    """The queries, the keys, and any values."""
    score: Expr
    """A formula of `DOT`, of the sequence's `token`, and of `head` and `key`."""
    head: Var
    key: Var
    per_key: dict[Expr, Node]
    """For each load in the score that depends on the key's token, its values: [length, heads]."""
    mask: Mask
    sinks: Node | None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.operands


def as_attention(sequence: Sequence, node: Node, fold: Expr) -> Expr:
    """`fold`, which is an element of `node`, as a formula over `Attention` nodes."""
    if terms := weighted_sum(fold) if fold.attr is Fold.SUM else []:
        parts = [outer.times(_attended(sequence, node, softmax)) for softmax, outer in terms]
        return build.cast(reduce(partial(build.op, Op.ADD), parts), fold.dtype)
    # What is left may be part of a log-sum-exp of the scores.
    key = var("j", fold.var.extent)
    term, one = substitute(fold.args[0], {fold.var: key}), build.const(1, F32)
    if fold.attr is Fold.MAX and fold.dtype == F32:
        return _attended(sequence, node, Softmax(key, term, one), Attend.GREATEST)
    power = look_through_maps(term)
    if fold.attr is Fold.SUM and power.op is Op.EXP and fold.dtype == F32:
        shifted = look_through_maps(power.args[0])
        if shifted.op is Op.SUB and key not in shifted.args[1].free:
            softmax, kinds = Softmax(key, shifted.args[0], one), (Attend.GREATEST, Attend.TOTAL)
            greatest, total = (_attended(sequence, node, softmax, kind) for kind in kinds)
            rescaling = build.op(Op.EXP, build.op(Op.SUB, greatest, shifted.args[1]))
            return build.op(Op.MUL, total, rescaling)
    raise NotStepwise(node, MIXES_TOKENS)


def _attended(
    sequence: Sequence, node: Node, softmax: Softmax, kind: Attend = Attend.SOFTMAX
) -> Expr:
    token, key, value = sequence.token, softmax.key, softmax.value
    if key.extent is not token.extent or token in value.free:
        raise NotStepwise(node, MIXES_TOKENS)
    score = inlined(
        softmax.score, lambda x: {token, key} <= x.free or not sequence.reads_tokens(x.attr)
    )
    pairs = [x for x in find(Op.LOAD, score) if {token, key} <= sequence.positions_read(x)]
    if len(pairs) != 1 or not (found := _operands(pairs[0], token, key)):
        others = [x.attr for x in pairs if not _operands(x, token, key)]
        problem = "its scores are not made from one dot product of a query and a key"
        raise NotStepwise([*others, node][0], problem if pairs else MIXES_TOKENS)
    depth, q, k = found
    with_dot = Rewriter(exact={pairs[0]: build.cast(DOT, pairs[0].dtype)})
    if (mask := causal_mask(with_dot(score), token, key)) is None:
        raise NotStepwise(node, "a token may attend to later ones")

    # The loops that the score varies with are the heads. The value's other loops are its columns.
    heads = in_order(score.free - {token, key})
    columns = in_order(value.free - {key, *heads})
    head, column = _joined("head", heads), _joined("column", columns)
    flat = Rewriter(_split(head, heads) | _split(column, columns))
    q, k, value = (flat(inlined(x, _is_view)) for x in (q, k, value))
    group = _group_size(head, k, value)

    def table(e: Expr, *axes: Var, step: int = 1) -> Node:
        """The values of a formula along these axes, for every `step`-th head."""
        shape = tuple(x.extent // step if x is head else x.extent for x in axes)
        pairs = zip(axes, any_position(shape), strict=True)
        body = substitute(e, {x: i * step if x is head else i for x, i in pairs})
        return sequence.unique(Compute(shape=shape, dtype=e.dtype, body=body, origins=node.origins))

    score = flat(_without_length(sequence, mask.score, key))
    loads = [x for x in value_loads(score) if key in sequence.positions_read(x)]
    if sequence.has_length(score) or any(x.dtype != F32 for x in loads):
        raise NotStepwise(node, "its scores depend on the sequence's length or on its token ids")
    sinks = None
    if softmax.others:
        sink = flat(inlined(softmax.others.score, lambda x: sequence.varies(x.attr)))
        if softmax.others.key or sink.free - {head} or sequence.varies(sinks := table(sink, head)):
            raise NotStepwise(
                node, "its softmax covers more than the keys and a sink for each head"
            )
    operands = [table(q, token, head, depth), table(k, key, head, depth, step=group)]
    operands += [table(value, key, head, column, step=group)] * (kind is Attend.SOFTMAX)
    attention = Attention(
        shape=(token.extent, head.extent, column.extent),
        dtype=F32,
        origins=node.origins,
        kind=kind,
        operands=tuple(operands),
        score=build.cast(score, F32),
        head=head,
        key=key,
        per_key={x: table(x, key, head) for x in loads},
        mask=mask,
        sinks=sinks,
    )
    places = (linearize(each, [x.extent for x in each]) for each in (heads, columns))
    return attention[(token, *places)]


def _operands(load: Expr, token: Var, key: Var) -> tuple[Var, Expr, Expr] | None:
    """`(depth, query, key)`, if the load is a dot product of the two."""
    if not is_fold(load.attr, Fold.SUM) or load.attr.body.var.extent.constant is None:
        return None
    depth = Var("depth", load.attr.body.var.extent)
    (product,) = terms_at(load, depth)
    for q, k in (product.args, product.args[::-1]) if product.op is Op.MUL else ():
        if key not in q.free and token not in k.free:
            return depth, q, k
    return None


def _is_view(load: Expr) -> bool:
    return isinstance(load.attr, Compute) and load.attr.body.op is Op.LOAD


def _joined(name: str, loops: list[Var]) -> Var:
    return var(name, math.prod(x.extent.offset for x in loops))


def _split(whole: Var, loops: list[Var]) -> dict[Var, Index]:
    return dict(zip(loops, delinearize(whole, [x.extent for x in loops]), strict=True))


def _group_size(head: Var, *operands: Expr) -> int:
    """For GQA: the most heads in a row that read the same keys and values."""
    count = head.extent.offset
    for size in (x for x in range(count, 1, -1) if count % x == 0):
        group, member = var("group", count // size), var("member", size)
        if all(member not in substitute(x, {head: group * size + member}).free for x in operands):
            return size
    return 1


def _without_length(sequence: Sequence, score: Expr, key: Var) -> Expr:
    """Counts a bias from the query, where a model counts it from the sequence's end.

    ALiBi may be `slope * (j - length + 1)`. All keys share `slope * length`, so softmax cancels it.
    """
    if score.op is Op.ADD:
        return build.op(Op.ADD, *(_without_length(sequence, x, key) for x in score.args))
    for a, b in (score.args, score.args[::-1]) if score.op is Op.MUL else ():
        distance = build.as_known_index(a.args[0]) if a.op is Op.CAST else None
        if distance is None or key in b.free or DOT in find(Op.HOLE, b):
            continue
        stride = distance.terms.get((sequence.length,), 0)
        moved = distance + (sequence.token + 1 - as_index(sequence.length)) * stride
        return build.op(Op.MUL, build.cast(build.index(moved), a.dtype), b)
    return score
