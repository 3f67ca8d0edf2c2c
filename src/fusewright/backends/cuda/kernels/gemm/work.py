"""What producers and consumers share: the ring, and the loops over a block's tiles and steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusewright.backends.codegen.span import Span
from fusewright.backends.cuda.kernels.builder import CudaBuilder
from fusewright.backends.cuda.kernels.gemm.configs import LINE, Gemm
from fusewright.backends.cuda.kernels.gemm.staging import CHUNKS, QUADS, StagedWeights
from fusewright.backends.cuda.kernels.pieces import WORD
from fusewright.backends.simt.builder import Tile
from fusewright.ir.dtypes import U32, U64
from fusewright.ir.index import ZERO, Index, ceil_div
from fusewright.ir.spec import Contraction

PRODUCERS, CONSUMERS = 128, 256
THREADS = PRODUCERS + CONSUMERS
BAND = 16
"""Tiles go through so many tiles of rows before the next columns, so that L2 holds those rows."""


class Place(NamedTuple):
    """Where a tile lies in the result."""

    batch: Index
    rows: Span
    col_tile: Index


class Work:
    def __init__(self, k: CudaBuilder, part: Contraction, config: Gemm):
        self._k, self._part, self._config = k, part, config
        self.rows = k.tile("x_ring", U32, config.stages, config.lines, config.height, LINE // WORD)
        self.weights = k.tile("w_ring", U32, config.stages, config.weight_bytes // WORD)
        barriers = k.tile("barriers", U64, 2 * config.stages)
        k.line(f"Ring<{config.stages}> ring({k.array(barriers.buffer)});")
        for tile in self.rows, self.weights:
            k.line(f"const u32 {self.start_of(tile)} = in_smem({k.array(tile.buffer)});")

    def start_of(self, tile: Tile) -> str:
        return f"{self._k.array(tile.buffer)}_at"

    def address(self, tile: Tile, word: Index, ring: str = "ring") -> str:
        """Of a word in one stage. Its constant becomes the instruction's offset."""
        stage = f"{self.start_of(tile)} + {ring}.stage*{WORD * math.prod(tile.shape[1:])}"
        return (
            f"{stage} + (u32)({self._k.index(WORD * (word - word.offset))}) + {WORD * word.offset}"
        )

    def swizzled(self, chunk: Index, quad: Index) -> Index:
        k = self._k
        return k.let("slot", f"({k.index(chunk)}) ^ ({k.index(quad // 2 % CHUNKS)})", CHUNKS)

    @contextmanager
    def each_tile(self) -> Iterator[Place]:
        k, part, columns = self._k, self._part, self._config.col_tiles
        row_tiles = ceil_div(part.row.extent, self._config.height)
        with k.block("while (work.next())"):
            each = k.index(row_tiles * columns)
            batch = k.let("batch", f"DIVIDE(work.tile, {each})", part.batch.extent)
            own = k.index_variable("own_tile", f"work.tile - {k.index(batch)} * ({each})")
            above = k.index_variable("above", f"{own} / {BAND * columns} * {BAND}")
            tall = k.index_variable("band", f"CLAMP({k.index(row_tiles)} - {above}, {BAND})")
            both = f"{own} % {BAND * columns}, {tall}"
            row_tile = k.let("row_tile", f"{above} + MODULO({both})", row_tiles)
            rows = Span.block(part.row, row_tile, self._config.height)
            yield Place(batch, rows, k.let("col_tile", f"DIVIDE({both})", columns))

    def sections(self, place: Place) -> Iterator[tuple[StagedWeights, Index]]:
        """A branch for each section, with the first of the tile's runs of columns."""
        weights = self._config.weights
        numbers = self._k.cases("section_tile", place.col_tile, [ZERO + x.tiles for x in weights])
        return ((x, number * QUADS) for number, x in zip(numbers, weights, strict=True))

    @contextmanager
    def each_step(self) -> Iterator[Index]:
        k = self._k
        with k.block('_Pragma("unroll 1") for (int at = work.start; at < work.stop; at++)'):
            yield k.let("step", "at", self._config.steps)
            k.line("ring = ring.next();")
