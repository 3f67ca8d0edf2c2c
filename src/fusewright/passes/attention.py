"""Recognize contraction, score function, softmax, contraction as one attention."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.graph import Compute, Node, axes_of, is_map, opened
from fusewright.ir.index import ONE, Index, Var, as_index, exact_quotient, var
from fusewright.ir.rewrite import replace_loads, substitute
from fusewright.passes.structure import (
    attention_operands,
    is_dot,
    is_fold,
    sources,
    terms_at,
    upstream,
)


def recognize(node: Compute, shared: Callable[[Node], Node]) -> Node | None:
    """`node` as a view of an attention, if it is a softmax's weighted sum."""
    found = _weighted_sum(node) if node.reduces else _divided_sum(node)
    if found is None:
        return None
    key, written, value = found
    score, wide = _open_dot(written, key), dtypes.widened(node.dtype)
    if score is None or key not in value.free:
        return None
    if {find("dot", score)[0].dtype, dtypes.widened(score.dtype)} != {wide}:
        return None
    args = build.cast(score, wide), build.cast(value, wide)
    kept = sources(*args)
    absorbed = upstream([node], lambda x: x not in kept)
    inner = (origin for x in absorbed if x not in kept for origin in x.origins)
    origins = (*(x for x in dict.fromkeys(inner) if x != node.origin), node.origin)
    body = Expr("attend", wide, args, (as_index(key),), None)
    shape, inward, outward = _split_shared_heads(node, body)
    attend = Compute(shape=shape, dtype=wide, body=node.at(inward, body), origins=origins)
    return replace(node, body=build.cast(shared(attend)[outward], node.dtype), origins=origins[-1:])


def _weighted_sum(node: Compute) -> tuple[Var, Expr, Expr] | None:
    """Match `sum(softmax(score) * value)`."""
    term = opened(node.body.args[0])
    if term.op != "mul":
        return None
    key = var("j", node.body.var.extent)
    factors = [substitute(x, {node.body.var: key}) for x in term.args]
    for weights, value in (factors, factors[::-1]):
        while not (score := _normalized(weights, key)) and (pair := _rescaled(weights, value)):
            weights, value = pair
        if score:
            return key, score, value
    return None


def _rescaled(weights: Expr, value: Expr) -> tuple[Expr, Expr] | None:
    """Move a factor that is the same for all rows from the weights to the values."""
    product = opened(weights)
    pairs = {"mul": [product.args, product.args[::-1]], "div": [product.args]}.get(product.op, [])
    for rest, factor in pairs:
        if factor.free <= value.free and rest.free == product.free != factor.free:
            return rest, build.op(product.op, value, build.cast(factor, value.dtype))
    return None


def _normalized(weights: Expr, key: Var) -> Expr | None:
    """The score, if `weights` is its softmax: a ratio, or the power of a logarithm's difference."""
    if ratio := _as_ratio(weights):
        return _softmax_input(*ratio, key)
    terms = _terms(power.args[0]) if (power := opened(weights)).op == "exp" else []
    for sign, term in terms:
        if sign < 0 and term.op == "log" and (summed := _summed(term.args[0], key)):
            rest = Counter(terms) - Counter([(sign, term)])
            if (inner := opened(summed)).op == "exp" and Counter(_terms(inner.args[0])) == rest:
                return _unshifted(inner.args[0], key)
    return None


def _terms(e: Expr, sign: int = 1, depth: int = 3) -> list[tuple[int, Expr]]:
    e = opened(e)
    if e.op not in ("add", "sub") or not depth:
        return [(sign, e)]
    after = sign if e.op == "add" else -sign
    return _terms(e.args[0], sign, depth - 1) + _terms(e.args[1], after, depth - 1)


def _divided_sum(node: Compute) -> tuple[Var, Expr, Expr] | None:
    """Match `sum(exp(score) * value) / sum(exp(score))`."""
    ratio = (
        _as_ratio(node.body) if build.without_float_casts(node.body).op in ("div", "mul") else None
    )
    if not ratio or (above := opened(ratio[0])).op != "load" or not is_dot(above.attr):
        return None
    key = var("j", above.attr.body.var.extent)
    a, b = terms_at(above, key)
    for weights, value in ((a, b), (b, a)):
        if score := _softmax_input(weights, ratio[1], key):
            return key, score, value
    return None


def _as_ratio(e: Expr) -> tuple[Expr, Expr] | None:
    e = opened(e)
    if e.op == "div":
        return e.args[0], e.args[1]
    for above, factor in (e.args, e.args[::-1]) if e.op == "mul" else ():
        if (inverse := opened(factor)).op == "div" and inverse.args[0].value == 1:
            return above, inverse.args[1]
    return None


def _summed(e: Expr, key: Var) -> Expr | None:
    """What `e` sums over all keys, ignoring a floor that only guards a hidden row."""
    e = opened(e)
    if e.op == "max" and (floor := e.args[1].value) is not None and floor < 1e-20:
        e = opened(e.args[0])
    if e.op != "load" or not is_fold(e.attr, "sum") or key in e.free:
        return None
    return terms_at(e, key)[0] if e.attr.body.var.extent is key.extent else None


def _softmax_input(above: Expr, below: Expr, key: Var) -> Expr | None:
    power, summed = opened(above), _summed(below, key)
    if summed is None or opened(summed) is not power:
        return None
    if power.op == "pow" and (power.args[0].value or 0) > 0:
        return build.op("mul", _unshifted(power.args[1], key), math.log(power.args[0].value))
    return _unshifted(power.args[0], key) if power.op == "exp" else None


def _unshifted(exponent: Expr, key: Var) -> Expr:
    """Whatever is the same for all keys cancels, so it need not be proved to be the maximum."""
    e = opened(exponent)
    if e.op == "sub" and key not in e.args[1].free:
        return e.args[0]
    if e.op in ("mul", "div") and key not in e.args[1].free:
        inner = _unshifted(e.args[0], key)
        return (
            exponent
            if inner is e.args[0]
            else build.op(e.op, inner, build.cast(e.args[1], inner.dtype))
        )
    return exponent


def _open_dot(score: Expr, key: Var) -> Expr | None:
    """The score as a function of `dot(query, keys)`, with the maps between them inlined."""
    reached = upstream(sources(score))
    chosen = max(filter(is_dot, reversed(reached)), key=lambda x: x.size.typical, default=None)
    if chosen is None:
        return None
    between = [chosen]
    for node in reached:
        if is_map(node) and any(source in between for source in node.inputs):
            between.append(node)
    for node in reversed(between[1:]):
        score = replace_loads(score, partial(_inlined, node))
    read, *more = (load for load in find("load", score) if load.attr is chosen)
    if more or loaded_atoms(read.indices):
        return None
    depth = var("k", read.attr.body.var.extent)
    query, keys = sorted(terms_at(read, depth), key=lambda x: key in x.free)
    if key in query.free or key not in keys.free:
        return None
    dot = Expr("dot", chosen.dtype, (query, keys), (as_index(depth),), None)
    return replace_loads(score, lambda e: dot if e is read else e)


def _inlined(node: Node, load: Expr) -> Expr:
    return node.at(load.indices) if isinstance(node, Compute) and load.attr is node else load


def _split_shared_heads(
    node: Compute, body: Expr
) -> tuple[tuple[Index, ...], list[Index], list[Index]]:
    """Give the query heads of one key head an axis of their own, so that they become rows."""
    _, keys, values = attention_operands(body)
    both = build.op("add", keys, values)
    steps = {axis: as_index(period(both, axis) or 1) for axis in node.axes}
    groups = {axis: x if exact_quotient(axis.extent, x) else ONE for axis, x in steps.items()}
    shape = tuple(size for axis, group in groups.items() for size in (axis.extent // group, group))
    new = axes_of(shape)
    inward = [new[2 * i] * group + new[2 * i + 1] for i, group in enumerate(groups.values())]
    return shape, inward, [x for axis, by in groups.items() for x in (axis // by, axis % by)]
