"""The set-up launches that fill repacked weights.

Weights share a kernel as far as they can, because compiling one takes longer than running it. The
kernel may take the number of column blocks as a size, so that it serves a model's queries and its
keys. It may also start anywhere in its sources, so that it serves both halves of RoPE's pairs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusewright.ir import build
from fusewright.ir.dtypes import Array
from fusewright.ir.expr import Expr, find
from fusewright.ir.graph import Node
from fusewright.ir.index import ONE, Symbol, as_index, var
from fusewright.ir.ops import Op
from fusewright.ir.plan import Allocation, Launch, Operand, Storage
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.signature import Sizes
from fusewright.ir.spec import Buffer
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.fusion.reasons import Reason
from fusewright.passes.launches.plan import Planner
from fusewright.passes.weights.packing import PackedArray, Plane

BLOCKS = Symbol("column_blocks", 1, 1 << 24, 1)


class Repack(NamedTuple):
    """How to make one repacked weight. The launch's arguments are `sources`."""

    launch: Launch
    sources: tuple[Array, ...]
    result: Allocation
    sizes: Sizes


class Fills:
    """Plans the set-up launches. Layers are alike, so each kind of launch is planned once."""

    def __init__(self, data: Mapping[Node, Array]):
        self._data, self.planner = data, Planner({}, ())
        self._launches: dict[object, tuple[Launch, list[int]]] = {}
        """For each kind, its first launch, and the byte at which that starts in each source."""

    def repack(self, array: PackedArray, plane: Plane) -> Repack:
        loads = find(Op.LOAD, array.value)
        sources = list(dict.fromkeys(load.attr.key for load in loads))
        first, *others = plane.layout.words
        is_shared = array.preferences.shares_fills and array.batch.extent is ONE
        is_shared &= first.axis == "column" and 1 < first.extent <= BLOCKS.high
        is_shared &= first.stride * first.extent == array.column.extent.constant
        # With bytes, no start is less aligned than another.
        movable = {x for x in sources if is_shared and x.dtype.itemsize == 1}
        starts = {x: _start(y for y in loads if y.attr.key is x) for x in movable}
        column = var(array.column.name, BLOCKS * first.stride) if is_shared else array.column

        def numbered(e: Expr) -> Expr:
            buffer = Buffer(sources.index(e.attr.key), e.dtype)
            return build.load(buffer, [e.indices[0] - starts.get(e.attr.key, 0)])

        value = Rewriter({array.column: column}, loads=numbered)(array.value)
        layout = (tuple(others), plane.layout.fields) if is_shared else plane.layout
        kind = value, array.value.bounds, array.batch, column, array.depth, layout, plane[2:]
        if kind not in self._launches:
            fill = array.fill(plane, as_index(BLOCKS) if is_shared else None)
            kernel = Fused((fill,), {plane.node: Reason.REPACKED}, ())
            storage = {node: Storage("argument", i) for i, node in enumerate(sources)}
            storage[plane.node] = Storage("result", 0)
            moves = [starts.get(x, 0) for x in sources]
            self._launches[kind] = self.planner.launch(kernel, storage), moves
        launch, moves = self._launches[kind]

        def moved(place: Storage, offset: int) -> Operand:
            number, is_source = place.number, place.kind == "argument"
            step = starts.get(sources[number], 0) - moves[number] if is_source else 0
            return Operand(place, offset + step)

        launch = launch._replace(operands=tuple(moved(*x) for x in launch.operands))
        result = Allocation(plane.node.shape, plane.node.dtype)
        data = tuple(self._data[x] for x in sources)
        return Repack(launch, data, result, {BLOCKS: first.extent} if is_shared else {})


def _start(loads: Iterable[Expr]) -> int:
    """An element before which none of these loads reads."""
    return max(min(min(x.indices[0].low, x.indices[0].offset) for x in loads), 0)
