"""The multi-stage pipeline that brings weights into shared memory, by asynchronous copies.

Each thread copies its own items, and reads back only what it copied, so the pipeline needs no
barrier, and warps drift apart freely. With three stages, a thread requests items 0, 1 and 2 at the
start. It then waits until at most two requests are pending, reads item 0 from stage 0, and requests
item 3 into that stage.

The first requests go out before the previous launch has ended (PDL). Memory is therefore busy while
that launch finishes, and while this one reads its activations. They go out about as fast as memory
serves them, because a longer queue would delay the small loads that the running launch waits for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusewright.backends.cuda.kernels.builder import MMA_ROWS, QUAD, CudaBuilder
from fusewright.backends.cuda.kernels.configs import MatmulConfig
from fusewright.backends.cuda.kernels.dequant import element_of
from fusewright.backends.cuda.kernels.items import Item
from fusewright.backends.cuda.kernels.pieces import WORD
from fusewright.backends.simt.builder import Tile
from fusewright.backends.simt.vectors import lane
from fusewright.ir import build
from fusewright.ir.dtypes import BOOL, U32
from fusewright.ir.expr import Expr
from fusewright.ir.index import ZERO, Index, Var, clamp
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Contraction

BYTES_PER_CYCLE = 24
"""A little over one SM's share of an H200's memory, which is 18."""


class Place(NamedTuple):
    """Where a thread stands in its block, and the block in the launch."""

    batch: Index
    k_split: Index
    warp: Index
    quad: Index
    quad_lane: Index


class Pipeline:
    def __init__(
        self,
        k: CudaBuilder,
        part: Contraction,
        config: MatmulConfig,
        item: Item,
        place: Place,
        block: Index,
        ring: Tile,
    ):
        """`block` numbers the block among those of the item's section."""
        self._k, self._part, self._config, self._place, self._ring = k, part, config, place, ring
        self.item, self._spans = item, -(-part.depth.extent.offset // item.depth)
        self.block, self.first_tile = block, block * config.tiles
        count = clamp(item.tiles - self.first_tile, config.tiles)
        self.tiles = count if count.constant else k.let("tiles", count, config.tiles + 1)

    def start(self) -> None:
        k, config = self._k, self._config
        is_paced = config.budget.is_slotted and config.stages > 1
        began = k.variable("began", U32, "clock()") if is_paced else ""
        with k.loop("stage", config.stages, sealed=True) as stage:
            if is_paced:
                due = k.index(stage * (config.stage_bytes // BYTES_PER_CYCLE))
                k.line(f"if ({k.index(stage)}) pause({due}, {began});")
            self._request(stage, stage)

    @contextmanager
    def take(self, tile: Index, step: Index, stage: str) -> Iterator[tuple[Rewriter, Index]]:
        """The body gets what turns the item's formulas into those of the next stage, and its span.

        It does not run for a warp that lies past the end of the depth. `stage` is a variable.
        """
        k, config = self._k, self._config
        k.line(f"cp_async_wait<{config.stages - 1}>();")
        with k.block():
            current, exact = k.let("current", stage, config.stages), dict[Expr, Expr]()
            for piece, first in zip(self.item.pieces, self._starts(current), strict=True):
                count = piece.size // WORD
                words = k.components(build.load(self._ring.buffer, [first + lane(count)]), count)
                named = [k.named(x, U32) for x in words]
                for load, byte in piece.loads.items():
                    shift = build.index(byte % WORD * 8, U32)
                    exact[load] = element_of(named[(byte // WORD).offset], shift, load.dtype)
            self._request(tile * config.steps + step + config.stages, current)
            k.assign(stage, f"{stage} == {config.stages - 1} ? 0 : {stage} + 1")
            span, bounds = self._span(step)
            with k.below(*bounds):
                span = k.let("span", span, self._spans)
                atoms = Rewriter(at := self._at(tile, span))
                yield Rewriter(at, exact={x: atoms(y) for x, y in exact.items()}), span

    def _request(self, number: Index, stage: Index) -> None:
        """A request that lies past the end is empty, so that waits can count the same way.

        The copies are predicated. A branch would keep the compiler from overlapping two items.
        """
        k, (tile, step) = self._k, (number // self._config.steps, number % self._config.steps)
        if tile.low < self.tiles.high:
            span, bounds = self._span(step)
            is_due = k.variable("is_due", BOOL, k.all_below((tile, self.tiles), *bounds) or "1")
            at = Rewriter(self._at(tile, k.let("span", span, self._spans)))
            for piece, first in zip(self.item.pieces, self._starts(stage), strict=True):
                source = k.address(build.load(piece.array, [at.index(piece.start)]))
                k.copy_async(self._ring, first, source, piece.size, is_due, piece.is_alone)
        k.line("cp_async_commit();")

    def _starts(self, stage: Index) -> Iterator[Index]:
        """The word at which each piece lies. The same piece of all threads lies together."""
        first = stage * self._ring.shape[1]
        for piece in self.item.pieces:
            yield first + self._k.thread * (piece.size // WORD)
            first += self._k.threads * (piece.size // WORD)

    def _span(self, step: Index) -> tuple[Index, list[tuple[Index, int]]]:
        """The warp's span of the depth in a step, and the limits past which it has none."""
        own = step * self._config.warps + self._place.warp
        span = self._place.k_split * self._config.spans + own
        return span, [(own, self._config.spans), (span, self._spans)]

    def _at(self, tile: Index, span: Index) -> dict[Var, Index]:
        k, item, place = self._k, self.item, self._place
        whole = k.let("col_tile", self.first_tile + tile, item.tiles)
        first = (whole * MMA_ROWS + place.quad) * len(item.runs)
        at = {x: first + i for i, x in enumerate(item.runs)}
        at |= dict(zip(item.chunks, chunks_of(item, span, place), strict=True))
        at = {x: clamp(y, x.extent - 1) for x, y in at.items()}
        return {self._part.batch: place.batch, self._part.row: ZERO, **at}


def chunks_of(item: Item, span: Index, place: Place) -> list[Index]:
    """The numbers of a thread's chunks in a span. The last span's may lie past the end."""
    count = len(item.chunks)
    return [(span * count + i) * QUAD + place.quad_lane for i in range(count)]
