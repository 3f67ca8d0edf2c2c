"""The set-up launches that fill repacked weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fusewright.ir import build
from fusewright.ir.dtypes import Array
from fusewright.ir.expr import Expr, find
from fusewright.ir.graph import Node
from fusewright.ir.ops import Op
from fusewright.ir.plan import Allocation, Launch, Storage
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Buffer
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.fusion.reasons import Reason
from fusewright.passes.launches.plan import Planner
from fusewright.passes.weights.packing import PackedArray, Plane


class Repack(NamedTuple):
    """How to make one repacked weight. The launch's arguments are `sources`."""

    launch: Launch
    sources: tuple[Array, ...]
    result: Allocation


class Fills:
    """Plans the set-up launches. Layers are alike, so each kind of launch is planned once."""

    def __init__(self, data: Mapping[Node, Array]):
        self._data, self.planner = data, Planner({}, ())
        self._launches: dict[object, Launch] = {}
        self._numbered: dict[Expr, Expr] = {}

    def repack(self, array: PackedArray, plane: Plane) -> Repack:
        sources = list(dict.fromkeys(load.attr.key for load in find(Op.LOAD, array.value)))

        def numbered(e: Expr) -> Expr:
            return build.load(Buffer(sources.index(e.attr.key), e.dtype), e.indices)

        loops = array.batch, array.column, array.depth
        if array.value not in self._numbered:
            self._numbered[array.value] = Rewriter(loads=numbered)(array.value)
        kind = self._numbered[array.value], loops, plane[1:]  # All but the plane's node.
        if kind not in self._launches:
            kernel = Fused((array.fill(plane),), {plane.node: Reason.REPACKED}, ())
            storage = {node: Storage("argument", i) for i, node in enumerate(sources)}
            storage[plane.node] = Storage("result", 0)
            self._launches[kind] = self.planner.launch(kernel, storage)
        result = Allocation(plane.node.shape, plane.node.dtype)
        return Repack(self._launches[kind], tuple(self._data[x] for x in sources), result)
