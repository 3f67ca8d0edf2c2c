"""Hold a bound table of 16 floats as bfloat16, if that loses nothing.

A target that looks such a table up a byte at a time then has half as many bytes to look up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.ir import build
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import BF16, F32, Array
from fusewright.ir.expr import Expr
from fusewright.ir.graph import Constant, Node, ordered
from fusewright.ir.index import as_index
from fusewright.ir.layout import Preferences
from fusewright.ir.rewrite import Rewriter
from fusewright.passes.graph.rebuild import RebuildContext, Trail, rebuild, rewritten_node
from fusewright.passes.graph.structure import looked_up, table_key

_SHAPE = (as_index(16),)


def narrow_tables(
    results: Sequence[Node],
    is_bound: Callable[[Node], bool],
    data: Callable[[Node], Array],
    preferences: Preferences,
    trail: Trail,
) -> list[Node]:
    nodes = looked_up(ordered(results)) if preferences.shuffles_bytes else ()
    tables = (x for x in nodes if x.shape == _SHAPE and x.dtype == F32)
    narrowed = {
        x: Constant(shape=x.shape, dtype=BF16, origins=x.origins, array=array)
        for x in filter(is_bound, tables)
        if (array := _narrowed(to_numpy(data(x)))) is not None
    }
    if not narrowed:
        return list(results)

    def narrow(e: Expr) -> Expr:
        is_look_up = e.attr in narrowed and table_key(e)
        return build.cast(narrowed[e.attr][e.indices], e.dtype) if is_look_up else e

    def transform(node: Node, _: RebuildContext) -> Node:
        is_reader = node.exprs and not narrowed.keys().isdisjoint(node.inputs)
        return rewritten_node(node, Rewriter(loads=narrow)) if is_reader else node

    return rebuild(results, transform, trail)


def _narrowed(table: Array) -> Array | None:
    is_exact = table.size == 16 and not np.any(table.view("uint32") & 0xFFFF)
    return table.astype(BF16) if is_exact else None
