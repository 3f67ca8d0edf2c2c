"""Carry out the roundings to 16 bits that a program can observe.

Kernels hold float16 and bfloat16 values in float32 registers, and round them only on a store or at
a `round`. Left at that, `x - x.astype(f16).astype(f32)` would be 0, and `isfinite(x * x)` would
miss an overflow. So the graph is walked from its results back, to find the `Need` of each value:
the strictest use that it has before it reaches a matmul. Then `round` is put where that use would
show the difference. The reader rounds, and not the node: a weight that an embedding looks up too
stays plain arithmetic for its matmul.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum

import ml_dtypes

from fusewright.ir import build, dtypes
from fusewright.ir.expr import Expr, walk
from fusewright.ir.graph import Compute, Node, Update, is_map, ordered
from fusewright.ir.rewrite import Rewriter
from fusewright.passes.rebuild import Context, Trail, rebuild, rewritten_node
from fusewright.passes.structure import is_dot


class Need(IntEnum):
    OPERAND = 0
    """Only a matmul or an attention takes it. Nothing rounds."""
    FEEDING = 1
    """Smooth arithmetic makes such operands of it. A conversion to 16 bits rounds."""
    SMOOTH = 2
    """Smooth arithmetic makes a result of it. A value also rounds before it leaves 16 bits."""
    EXACT = 3
    """A comparison, a `floor`, an arg-max or an integer depends on it. Every operation rounds."""


_STEPS = frozenset({"floor", "rint", "rem", "bitcast"})
"""Floats that jump when their operand moves a little."""
_CHOICES = frozenset({"select", "neg", "abs", "min", "max", "floor", "rint"})
"""These give a 16-bit float whenever they are given such."""


def keep_roundings(results: Sequence[Node], trail: Trail) -> list[Node]:
    nodes = ordered(results)
    if not any(e.args and dtypes.is_half(e.dtype) for x in nodes for e in walk(*x.exprs)):
        return list(results)
    needs = dict.fromkeys(nodes, Need.OPERAND) | dict.fromkeys(results, Need.SMOOTH)
    for node in reversed(nodes):
        inside = _needs_inside(node, needs[node])
        reads = [(load.attr, inside[load]) for load in node.loads]
        for source, need in reads + (
            [(node.base, needs[node])] if isinstance(node, Update) else []
        ):
            needs[source] = max(needs[source], need)
    return rebuild(results, _Rounder(needs).transform, trail)


def _needs_inside(node: Node, need: Need) -> dict[Expr, Need]:
    needs = dict.fromkeys(node.exprs, need)
    for e in reversed([*walk(*node.exprs)]):
        passed = _passed(node, e, needs[e])
        for child in e.children:
            needs[child] = max(needs.get(child, passed), passed)
    return needs


def _passed(node: Node, e: Expr, need: Need) -> Need:
    """What `e` needs of its operands."""
    if e.op in ("dot", "attend"):
        return Need.OPERAND
    if not dtypes.is_float(e.dtype) or e.op in _STEPS:
        return Need.EXACT
    if e.op in ("cast", "select") or node.exprs[0].op == "attend":
        return need
    return max(need, Need.SMOOTH if e.op == "round" else Need.FEEDING)


class _Rounder:
    def __init__(self, needs: dict[Node, Need]):
        self._needs = needs
        self._compared: set[Node] = set()
        """All readers of these see the rounded value, so that `x - floor(x)` is never negative."""
        self._whole: dict[Expr, float] = {}
        """The greatest magnitude of each value that is a whole number, as a weight's code is."""
        self._unrounded: set[Expr] = set()
        """Values whose register may hold more than their type does."""
        self._plain: dict[Node, Node] = {}
        """Conversions without the rounding that another reader needs, for use as weights."""
        self._as_written = Rewriter(loads=lambda e: self._plain.get(e.attr, e.attr)[e.indices])

    def transform(self, node: Node, context: Context) -> Node:
        need = self._needs[context.old]
        if is_dot(node) and not self._plain.keys().isdisjoint(node.inputs):
            weight = node.exprs[0].args[1]
            node = rewritten_node(node, Rewriter(exact={weight: self._as_written(weight)}))
        written = node
        needs, new = _needs_inside(node, need), dict[Expr, Expr]()
        for e in walk(*node.exprs):
            children = {x: new[x] for x in e.children}
            if (passed := _passed(node, e, needs[e])) > Need.OPERAND:
                leaves_type = e.op == "cast" and passed >= Need.SMOOTH
                for x in (x for x in e.args if new[x] in self._unrounded):
                    if leaves_type or needs[x] is Need.EXACT or self._always_rounds(new[x]):
                        children[x] = build.rounded(new[x], x.dtype)
            changed = any(old is not x for old, x in children.items())
            new[e] = Rewriter(exact=children)(e) if changed else e
            self._learn(new[e])
        if any(new[e] is not e for e in node.exprs):
            node = rewritten_node(node, Rewriter(exact=new))
        node = context.shared(node)
        if need is Need.EXACT:
            self._compared.add(node)
        if is_map(node) and written.exprs[0].op == "cast":
            plain = context.shared(rewritten_node(written, self._as_written))
            if plain is not node:
                self._plain[node] = plain
                for e in walk(*plain.exprs):
                    self._learn(e)
        return node

    def _always_rounds(self, e: Expr) -> bool:
        while e.op == "load" and e.attr not in self._compared:
            e = e.attr.body
        return e.op in ("load", "cast")

    def _learn(self, e: Expr) -> None:
        if not dtypes.is_float(e.dtype):
            self._whole[e] = max(map(abs, e.bounds))
            return
        # What a kernel does not compute itself, it finds in memory.
        inlined = e.op == "load" and isinstance(e.attr, Compute) and not e.attr.pinned
        operands = [e.attr.body] if inlined else e.args
        sizes = [self._whole.get(x, math.inf) for x in operands]
        if e.op == "const" and float(e.value).is_integer():
            self._whole[e] = abs(e.value)
        elif inlined or e.op in ("cast", "add", "sub", "neg"):
            self._whole[e] = sum(sizes)
        elif e.op == "select":
            self._whole[e] = max(sizes)
        if not dtypes.is_half(e.dtype):
            return
        if self._whole.get(e, math.inf) <= 2 << ml_dtypes.finfo(e.dtype).nmant:
            return
        if inlined or e.op in _CHOICES:
            exact = self._unrounded.isdisjoint(operands)
        else:
            exact = e.op in ("const", "load", "round", "bitcast")
        if not exact:
            self._unrounded.add(e)
