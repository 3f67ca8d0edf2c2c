"""Proves which keys a score hides, however the model spells its mask.

A score is a formula of the query's position `t` and the key's position `j`. To learn what it is for
all later keys, `t + 1 + gap` takes the place of `j`, for a new variable `gap`. The index algebra
then decides each comparison of positions, and the formula collapses:

    dot * 0.125 + where((j <= t) & (j > t - 8), 0, -3.4e38)     becomes     dot * 0.125 + -3.4e38

So the attention is causal. In the same way `t = j + 8 + gap` proves a window of 8. Among the keys
that remain, both comparisons are true, which leaves `dot * 0.125`. Whatever is not decided stays in
the score, and is computed for each key.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.ir import build
from fusewright.ir.expr import Expr, walk
from fusewright.ir.index import Div, Index, Var, as_index
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.scalar_ops import COMPARISONS

HIDDEN = -1e4
"""A term this low hides a key. Older models add just this, and newer ones the least float."""


class Mask(NamedTuple):
    score: Expr
    """The score of the keys that are left."""
    window: int | None
    is_chunked: bool
    """Whether a token sees its own run of `window` tokens, and not the last so many."""


def causal_mask(score: Expr, token: Var, key: Var) -> Mask | None:
    """The mask in a score, or None unless it hides all later keys and not the token's own."""
    gap = Var("gap", token.extent)
    if not _hides(substitute(score, {key: token + 1 + gap})):
        return None
    if _hides(substitute(score, {key: token})):
        return None
    tests = {e: x for e in walk(score) if (x := _difference(e)) is not None}
    chunk = None
    for test, difference in tests.items():
        size = next((x.by.constant for x in difference.atoms if isinstance(x, Div)), None)
        if test.op is Op.EQ and size and key // size - token // size in (difference, -difference):  # noqa: SIM102
            if not chunk and _hides(Rewriter(exact={test: build.FALSE})(score)):
                score, chunk = Rewriter(exact={test: build.TRUE})(score), size
    ends = {abs(x.offset) + i for x in tests.values() for i in (0, 1)} - {0}
    hiding = (x for x in sorted(ends) if _hides(substitute(score, {token: key + x + gap})))
    window = None if chunk else next(hiding, None)
    inside = Rewriter({token: key + (Var("gap", as_index(window)) if window else gap)})
    decided = {x: inside(x) for x in tests if inside(x).op is Op.CONST}
    return Mask(
        Rewriter(exact=decided, operations=_without_zero)(score), window or chunk, bool(chunk)
    )


def _difference(e: Expr) -> Index | None:
    """The difference of the two sides, if `e` compares positions."""
    if e.op not in COMPARISONS:
        return None
    a, b = map(build.as_known_index, e.args)
    return None if a is None or b is None else a - b


def _hides(score: Expr) -> bool:
    return _constant_part(score) <= HIDDEN


def _constant_part(e: Expr) -> float:
    """What `e` is at most, if each value that is not known, such as a dot product, is 0."""
    match e.op:
        case Op.CONST:
            return float(e.value)
        case Op.CAST:
            return _constant_part(e.args[0])
        case Op.ADD:
            return sum(map(_constant_part, e.args))
        case Op.SUB:
            return _constant_part(e.args[0]) - float(e.args[1].value or 0)
        case Op.MIN:
            return min(map(_constant_part, e.args))
        case Op.MAX | Op.SELECT:
            return max(map(_constant_part, e.args[-2:]))
        case Op.MUL | Op.DIV if (by := float(e.args[1].value or 0)) > 0:
            return _constant_part(e.args[0]) * (by if e.op is Op.MUL else 1 / by)
    return 0


def _without_zero(e: Expr) -> Expr:
    return e.args[0] if e.op is Op.ADD and e.args[1].value == 0 else e
