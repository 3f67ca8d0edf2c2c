"""Replace a look-up in a table of all 256 float8 values by the few operations that decode a byte.

Such a table is too long to stay in registers, so each look-up would be a gather.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.ir import build, dtypes, minifloats
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F32, F64, U8, Array, DType
from fusewright.ir.expr import Expr
from fusewright.ir.graph import Node, ordered
from fusewright.ir.index import Loaded, as_index
from fusewright.ir.rewrite import Rewriter
from fusewright.passes.graph.rebuild import RebuildContext, Trail, rebuild, rewritten_node
from fusewright.passes.graph.structure import looked_up

_SHAPE = (as_index(256),)


def decode_tables(
    results: Sequence[Node],
    is_bound: Callable[[Node], bool],
    data: Callable[[Node], Array],
    trail: Trail,
) -> list[Node]:
    tables = (x for x in looked_up(ordered(results)) if x.shape == _SHAPE and is_bound(x))
    kinds = {x: kind for x in tables if (kind := _kind_of(to_numpy(data(x)))) is not None}
    if not kinds:
        return list(results)

    def decoded(e: Expr) -> Expr:
        key = e.indices[0].atom if e.attr in kinds else None
        if not isinstance(key, Loaded) or not key.fits:
            return e
        return build.cast(minifloats.decode(build.cast(key.value, U8), kinds[e.attr]), e.dtype)

    def transform(node: Node, _: RebuildContext) -> Node:
        is_reader = node.exprs and not kinds.keys().isdisjoint(node.inputs)
        return rewritten_node(node, Rewriter(loads=decoded)) if is_reader else node

    return rebuild(results, transform, trail)


def _kind_of(table: Array) -> DType | None:
    for dtype in dtypes.FLOAT8 if dtypes.is_float(table.dtype) and table.size == 256 else ():
        with np.errstate(invalid="ignore"):
            ours, theirs = table.astype(F64), np.arange(256, dtype=U8).view(dtype).astype(F32)
        if np.array_equal(ours, theirs, equal_nan=True) and np.signbit(ours[128]):
            return dtype
    return None
