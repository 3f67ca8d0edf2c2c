"""An item: the weights that one thread dequantizes in one step of a matmul's main loop.

A thread has a few *strands*, each one column of one weight. Two strands are the rows g and g + 8 of
an MMA's left operand. An item is some chunks of depth of every strand, and a chunk is whole words.
An MMA adds up its depth in any order, so the four threads of a quad take four different chunks,
and each reads the activations of its own. No weight ever changes threads.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from fusewright.backends.cuda.kernels.builder import MMA_ROWS, QUAD
from fusewright.backends.cuda.kernels.dequant import Codes, Pair, pair_at
from fusewright.backends.cuda.kernels.pieces import WORD, pieces_for
from fusewright.ir.expr import find
from fusewright.ir.index import Index, Var, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Buffer, Contraction, Section, Weight, exprs_in


class Item:
    """It is worked out once, at variables that stand for the thread's columns and its chunks."""

    def __init__(
        self,
        part: Contraction,
        section: Section,
        columns: int,
        chunk: int,
        chunks: int,
        bound: Collection[Buffer],
    ):
        self._part, self.section, self.columns, self.chunk = part, section, columns, chunk
        self.width, extent = MMA_ROWS * columns, section.column.extent
        """The columns of a tile, which is what a warp covers."""
        self.tiles = -(-extent.offset // self.width)
        run = math.gcd(columns, extent.offset)
        self.runs = [var(f"item_run{i}", extent // run) for i in range(columns // run)]
        """Each stands for neighbouring columns. Past the last column, a thread repeats that run."""
        self.chunks = [var(f"item_chunk{i}", part.depth.extent // chunk) for i in range(chunks)]
        self.depth = QUAD * chunks * chunk
        """The steps of depth that a warp covers."""
        own = [x * run + i for x in self.runs for i in range(run)]
        self.pairs = [
            [self._pairs(weight, column, each) for each in self.chunks]
            for weight in section.weights
            for column in own
        ]
        """By strand, by chunk, and along the chunk."""
        exprs = exprs_in(tuple(x for strand in self.pairs for chunk in strand for x in chunk))
        direct = (x for x in find(Op.LOAD, *exprs) if not x.children and x.attr in bound)
        self.loads = [x for x in direct if x.dtype.itemsize <= WORD]
        """Those that can be copied ahead."""
        self.pieces = pieces_for(x for x in self.loads if not x.free.isdisjoint(self.chunks))
        """What is copied ahead. Other loads, such as look-ups, read global memory."""
        self.size = sum(piece.size for piece in self.pieces)

    @property
    def is_paired(self) -> bool:
        return all(isinstance(x, Codes) for strand in self.pairs for chunk in strand for x in chunk)

    @property
    def group(self) -> int:
        """The steps of a chunk that share their scales."""
        return math.gcd(self.chunk, *(x.affine.group for x in self.section.weights if x.affine))

    def operand(self, strand: int, chunk: int, first: int) -> list[Pair]:
        """An MMA's left operand: two pairs from `first` on, of two strands from `strand` on."""
        return [self.pairs[strand + i][chunk][first + side] for side in (0, 1) for i in (0, 1)]

    def _pairs(self, weight: Weight, column: Index, chunk: Var) -> list[Pair]:
        steps = (chunk * self.chunk + step for step in range(self.chunk))
        places = [Rewriter({self.section.column: column, self._part.depth: x}) for x in steps]
        dtype = self._part.operands
        return [pair_at(weight, places[i], places[i + 1], dtype) for i in range(0, self.chunk, 2)]
