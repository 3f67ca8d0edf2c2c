"""How exactly each value must follow the program's 16-bit types, judged by what it is used for.

This is the analysis behind `rounding`. The graph is walked from its results back, and a value's
`Need` is the strictest of its uses up to the next matmul. In `argmax((a * b + c) @ w)`, the
matmul's result is `EXACT`, because a rounding can change which element is greatest. The sum is an
`OPERAND`, and the product is `FEEDING`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from fusewright.ir import dtypes
from fusewright.ir.expr import Expr, is_narrowing, loaded_atoms, walk
from fusewright.ir.graph import Node, Scanned, Update, is_map, ordered
from fusewright.ir.minifloats import byte_behind
from fusewright.ir.ops import Op
from fusewright.passes.graph.structure import table_key


class Need(IntEnum):
    """Which of a value's roundings must be carried out. A greater need includes the lesser ones."""

    OPERAND = 0
    """Only matmuls and attentions read the value. Nothing rounds."""
    FEEDING = 1
    """Smooth arithmetic leads from it to such operands. A cast to 16 bits rounds."""
    SMOOTH = 2
    """Smooth arithmetic leads from it to a result. It also rounds before a cast out of 16 bits."""
    EXACT = 3
    """A comparison, a `floor`, an arg-max or an integer depends on it. Every operation rounds."""


_DISCONTINUOUS = frozenset({Op.FLOOR, Op.RINT, Op.REM, Op.BITCAST})
"""Operations whose float result can jump when an operand moves a little."""
MAX_CODE = 512
"""The greatest magnitude of a weight's code: 8 bits, less a zero point."""


class Needs:
    """The `Need` of every node of a graph, in `of`."""

    def __init__(self, results: Sequence[Node]):
        nodes = ordered(results)
        self._dequantized: set[Node] = set()
        """The maps that turn a weight's codes into floats, and the maps that follow those."""
        for node in filter(is_map, nodes):
            follows_one = not self._dequantized.isdisjoint(node.inputs)
            if follows_one or any(map(_dequantizes, walk(*node.exprs))):
                self._dequantized.add(node)
        self.of = self._propagated(nodes, results, look_ups=True)
        self.without_look_ups = self._propagated(nodes, results, look_ups=False)
        """The same, but ignoring an embedding's gathers from a weight that a matmul shares."""

    def _propagated(
        self, nodes: Sequence[Node], results: Sequence[Node], look_ups: bool
    ) -> dict[Node, Need]:
        needs = dict.fromkeys(nodes, Need.OPERAND) | dict.fromkeys(results, Need.SMOOTH)
        for node in reversed(nodes):
            inside = self.of_exprs(node, node, needs[node])
            for load in node.loads:
                if look_ups or load.attr not in self._dequantized or not loaded_atoms(load.indices):
                    needs[load.attr] = max(needs[load.attr], inside[load])
            if isinstance(node, Update):
                needs[node.base] = max(needs[node.base], needs[node])
        return needs

    def of_exprs(self, old: Node, node: Node, need: Need) -> dict[Expr, Need]:
        """The need of each expression in `node`, which is `old` or has been rebuilt from it."""
        if isinstance(node, Scanned):  # A skipped rounding would be carried from step to step.
            need = Need.EXACT
        exprs, needs = walk(*node.exprs), dict.fromkeys(node.exprs, need)
        if _is_attention(node):  # Using a score both rounded and unrounded shows the difference.
            uses = Counter(x for e in exprs for x in set(e.args))
            needs |= {e: Need.EXACT for e in exprs if is_narrowing(e) and uses[e.args[0]] > 1}
        for e in reversed(exprs):
            passed = self.of_operands(old, e, needs[e])
            for child in e.children:
                needs[child] = max(needs.get(child, passed), passed)
        return needs

    def of_operands(self, node: Node, e: Expr, need: Need) -> Need:
        """The need that `e`, an expression of `node`, passes on to its operands."""
        if e.op in (Op.DOT, Op.ATTEND):
            return Need.OPERAND
        if not dtypes.is_float(e.dtype) or e.op in _DISCONTINUOUS:
            return Need.EXACT
        # A weight's scales cancel nothing, so they cannot bring a skipped rounding to light.
        scales = e.op in (Op.MUL, Op.DIV, Op.NEG) and node in self._dequantized
        if e.op in (Op.CAST, Op.SELECT) or scales or _is_attention(node):
            return need
        return max(need, Need.SMOOTH if e.op is Op.ROUND else Need.FEEDING)


def _is_attention(node: Node) -> bool:
    return bool(node.exprs) and node.exprs[0].op is Op.ATTEND


def _dequantizes(e: Expr) -> bool:
    """Whether `e` makes a float of a small integer, by a cast, a look-up table or its bits."""
    if not dtypes.is_float(e.dtype):
        return False
    if e.op is Op.CAST and dtypes.is_integer((code := e.args[0]).dtype):
        return code.op is not Op.INDEX and max(map(abs, code.bounds)) <= MAX_CODE
    return bool(table_key(e) or byte_behind(e))
