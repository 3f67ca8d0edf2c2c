"""Access patterns: how an expression moves through memory as one loop variable grows."""

from __future__ import annotations

import math
from functools import lru_cache

from fusewright.ir.expr import Expr, find, walk
from fusewright.ir.index import Div, Index, Var, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter

MAX_STEP = 8
"""The largest stride, in elements, at which the loads of a vector still share cache lines."""


@lru_cache(maxsize=1 << 14)
def index_period(x: Index, along: Var) -> int:
    """The largest `p` found such that `x` depends only on `along // p`; 0 if it ignores `along`.

    Values loaded from memory are left to `period`.

    >>> k = var("k", 256)
    >>> index_period(k // 32, k), index_period(k // 32 + k // 8 % 2, k), index_period(k % 32, k)
    (32, 8, 1)
    """
    periods = []
    for atom in x.atoms:
        if atom is along:
            return 1
        if isinstance(atom, Div) and atom.x.atom is along and atom.by.constant:
            periods.append(atom.by.constant)
        else:
            periods += [index_period(operand, along) for operand in atom.operands]
    return math.gcd(*periods)


def period(e: Expr, along: Var) -> int:
    """For how many aligned steps of `along` the value stays the same; 0 if it never changes.

    For `scales[k // 32]` along `k` that is 32, which is how a group's size is found.
    """
    if along not in e.free:
        return 0
    return math.gcd(*[index_period(x, along) for each in walk(e) for x in each.indices])


def step_along(e: Expr, along: Var) -> float:
    """The stride, in elements, of the main load of `e` along a variable; infinity if it has none.

    The main load depends on the most variables and changes most often: of a quantized weight, its
    codes and not its scales. Steps that read the same element count as one, so `words[k // 8]` has
    stride 1.
    """
    loads = [load for load in find(Op.LOAD, e) if along in load.free]
    if not loads:
        return math.inf
    main = min(loads, key=lambda load: (-len(load.free), period(load, along)))
    step = period(main, along)
    lane = var("lane", 2)
    neighbours = Rewriter({along: (var("pair", 1 << 20) * 2 + lane) * step})
    stride = neighbours.index(main.indices[-1]).stride(lane)
    return abs(stride.constant) if stride and stride.constant else math.inf


def lies_along(e: Expr, along: Var, other: Var) -> bool:
    """Whether a vector of `e` is better loaded along one variable than along the other."""
    return step_along(e, along) < min(step_along(e, other), MAX_STEP + 1)


def runs_along(e: Expr, along: Var) -> bool:
    """Whether the main load of `e` is contiguous along the variable."""
    return step_along(e, along) == 1


@lru_cache(maxsize=1 << 12)
def lane_offsets(x: Index, lane: Var) -> tuple[int, ...] | None:
    """Each lane's offset from lane 0, if all are constants: (0, 0, 1, 1) for `i + lane // 2`."""
    if (stride := x.stride(lane)) and stride.constant is not None:
        return tuple(step * stride.constant for step in range(lane.high + 1))
    first, distances = Rewriter({lane: 0}).index(x), []
    for step in range(lane.high + 1):
        if (distance := (Rewriter({lane: step}).index(x) - first).constant) is None:
            return None
        distances.append(distance)
    return tuple(distances)
