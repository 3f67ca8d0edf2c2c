"""One variant of a kernel for each row regime that its sizes allow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright.ir import build
from fusewright.ir.expr import find
from fusewright.ir.graph import Node
from fusewright.ir.index import linearize
from fusewright.ir.plan import When
from fusewright.ir.spec import Buffer, Contraction, Loop, Regime, Store
from fusewright.passes.fuse import Fused
from fusewright.passes.loops import make_loop
from fusewright.passes.structure import is_anchor, sources, upstream


def variants(kernel: Fused, few_rows: int) -> Iterator[tuple[When | None, Fused]]:
    anchor, *loops = kernel.parts
    if isinstance(anchor, Loop):
        yield None, kernel
        return
    rows = anchor.row.extent
    ranges: dict[Regime, When] = {"one": When(rows, 0, 1), "few": When(rows, 2, few_rows)}
    if not isinstance(anchor, Contraction):
        ranges = {"few": When(rows, 0, few_rows)}
    ranges["many"] = When(rows, few_rows + 1, math.inf)
    possible = {name: x for name, x in ranges.items() if x.low <= rows.high and rows.low <= x.high}
    for regime, limits in possible.items():
        when = limits if len(possible) > 1 else None
        part, computed = replace(anchor, regime=regime), kernel.computed
        if regime == "many" and isinstance(part, Contraction) and find("fold", part.activation):
            prologue, part = _split_prologue(kernel, part)
            computed = tuple(node for node in computed if node not in prologue.computed)
            yield when, prologue
        yield when, Fused((part, *loops), kernel.stored, computed)


def _split_prologue(kernel: Fused, part: Contraction) -> tuple[Fused, Contraction]:
    axes = part.batch, part.row, part.depth
    activation = next(filter(is_anchor, kernel.computed)).exprs[0].args[0]
    inside = set(kernel.computed)
    computed = tuple(x for x in upstream(sources(activation), inside.__contains__) if x in inside)
    shape = tuple(axis.extent for axis in axes)
    node = Node(shape=shape, dtype=part.operands, origins=computed[-1].origins)
    place = build.load(Buffer(node, node.dtype), [linearize(axes, shape)])
    loop = make_loop(axes, (Store(place, build.cast(part.activation, node.dtype)),))
    reason = "with many rows, every tile of the matmul would compute it again"
    prologue = Fused((loop,), {node: reason}, computed)
    return prologue, replace(part, activation=build.cast(place, part.accumulator))
