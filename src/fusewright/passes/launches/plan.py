"""Turn fused kernels into launches: number their buffers, and share equal specs.

Once buffers are numbered in order of use, and each constant offset has moved into the launch's
operand, every layer of a model has the same specs. So their code is generated only once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import build
from fusewright.ir.expr import Expr, find
from fusewright.ir.graph import Node
from fusewright.ir.index import Var
from fusewright.ir.ops import Op
from fusewright.ir.plan import Allocation, Launch, Operand, Storage
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Buffer, Contraction, KernelSpec, Part, exprs_in, rewritten
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.launches.describe import Describer
from fusewright.passes.weights.dequant import analyse

ALIGNMENT = 64
"""Base offsets keep this alignment in bytes, so that vector loads stay as they were."""


class _Numbering(NamedTuple):
    """How the formulas `exprs` become those of a spec."""

    exprs: list[Expr]
    bases: dict[Node, int]
    """For each operand, the element at which its buffer starts."""
    buffers: dict[Node, Buffer]
    rewriter: Rewriter


class Planner:
    """Makes launches. A node with no storage yet becomes a temporary."""

    def __init__(
        self, aliases: Mapping[Node, Node], repacked: Collection[Node], invariant: bool = False
    ):
        self._invariant = invariant
        self._aliases, self._describer = aliases, Describer(aliases, repacked)
        self._numbers: dict[tuple[tuple[Part, ...], frozenset[Buffer]], int] = {}
        self._last: _Numbering | None = None
        """A matmul's variants follow each other, and mostly have the same formulas."""
        self.specs: list[KernelSpec] = []
        self.temporaries: list[Allocation] = []

    def launch(self, kernel: Fused, storage: dict[Node, Storage]) -> Launch:
        exprs = exprs_in(kernel.parts)
        if not self._last or self._last.exprs != exprs:
            self._last = self._numbering(exprs)
        bases = self._last.bases
        for node in bases:
            if node not in storage:
                storage[node] = Storage("temporary", len(self.temporaries))
                self.temporaries.append(Allocation(node.shape, node.dtype))
        bound = [node for node in bases if storage[node].kind == "weight"]
        number = self._number(kernel.parts, self._last, bound)
        operands = tuple(Operand(storage[x], base * x.dtype.itemsize) for x, base in bases.items())
        about = self._describer.describe(kernel, self.specs[number], list(bases))
        return Launch(number, operands, kernel.when, about)

    def _memory(self, load: Expr) -> Node:
        node: Node = load.attr.key
        return self._aliases.get(node, node)

    def _numbering(self, exprs: list[Expr]) -> _Numbering:
        bases: dict[Node, int] = {}
        for load in find(Op.LOAD, *exprs):
            node, step = self._memory(load), ALIGNMENT // load.dtype.itemsize
            start = max(min(load.indices[0].low, load.indices[0].offset), 0) // step * step
            bases[node] = min(bases.get(node, start), start)
        buffers = {node: Buffer(i, node.dtype) for i, node in enumerate(bases)}

        def numbered(e: Expr) -> Expr:
            return build.load(buffers[self._memory(e)], [e.indices[0] - bases[self._memory(e)]])

        folded = dict.fromkeys(fold.var for fold in find(Op.FOLD, *exprs))
        names = {old: Var(f"r{i}", old.extent) for i, old in enumerate(folded)}
        return _Numbering(exprs, bases, buffers, Rewriter(names, loads=numbered))

    def _number(self, parts: tuple[Part, ...], numbering: _Numbering, bound: list[Node]) -> int:
        """The number of the spec with these parts, which is added if it is new."""
        parts, buffers = rewritten(parts, numbering.rewriter), numbering.buffers
        if (key := (parts, frozenset(buffers[node] for node in bound))) not in self._numbers:
            self._numbers[key] = len(self.specs)
            parts = tuple(_analysed(x) if isinstance(x, Contraction) else x for x in parts)
            self.specs.append(KernelSpec(parts, tuple(buffers.values()), key[1], self._invariant))
        return self._numbers[key]


def _analysed(part: Contraction) -> Contraction:
    """Find how each weight is dequantized. This runs last, once for each distinct spec."""
    return part.with_weights(
        lambda x, _: replace(analyse(x.value, part.depth), int8=x.int8, fp8_unit=x.fp8_unit)
    )
