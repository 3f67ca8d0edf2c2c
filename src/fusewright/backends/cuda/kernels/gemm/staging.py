"""Where the GEMM's weights lie in a stage of shared memory, and how consumers read them there.

A stage covers 128 steps of depth, which are four chunks, for the 64 quads of consumers. A producer
copies the pieces of one `Item`: one chunk of one quad's columns. Each lane of that quad then reads
its own words from all four chunks. A quad's four chunks of a piece lie together, because copies
that scatter a sector over shared memory are several times slower. Pieces of 16 bytes are swizzled,
so that the eight quads of a warp find a chunk in different banks.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeAlias

from fusewright.backends.cuda.kernels.builder import QUAD
from fusewright.backends.cuda.kernels.dequant import Codes, element_of, pair_at
from fusewright.backends.cuda.kernels.items import Item
from fusewright.backends.cuda.kernels.pieces import MAX_PIECE, WORD, pieces_for
from fusewright.backends.triton.layouts import RUN
from fusewright.ir import build
from fusewright.ir.dtypes import U32
from fusewright.ir.expr import Expr, find
from fusewright.ir.index import Index, IndexLike, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Buffer, Contraction, Section, exprs_in, rewritten

CHUNKS, QUADS = 4, 64
DEPTH = CHUNKS * RUN
STAGE = Buffer("stage_words", U32)
OWN_QUAD, OWN_LANE = var("own_quad", QUADS), var("own_lane", QUAD)
"""Which consumer reads."""
SWIZZLED = [var(f"swizzled{i}", CHUNKS) for i in range(CHUNKS)]
"""For each chunk, `chunk ^ quad // 2 % 4`."""

Operands: TypeAlias = tuple[tuple[tuple[Codes, ...], ...], ...]
"""By strand, by MMA, and along the depth."""


class StagedWeights:
    def __init__(
        self, part: Contraction, section: Section, strands: int, bound: Collection[Buffer]
    ):
        self._part, self.section = part, section
        self.item = Item(part, section, strands // len(section.weights), RUN, 1, bound)
        self.pieces = pieces_for(self.item.loads)
        self.width = QUADS * self.item.columns
        self.tiles = -(-section.column.extent.offset // self.width)
        self.size = QUADS * CHUNKS * sum(x.size for x in self.pieces)
        """The bytes of a stage."""
        touched = find(Op.LOAD, *exprs_in(section.stores))
        self.accesses = sum({part.row, section.column} <= x.free for x in touched)
        """The epilogue's loads and stores for each result."""
        self.operands = self._operands()
        """There are none if a lane's codes do not lie in pairs in the stage."""

    def word(self, piece: int, quad: Index, chunk: IndexLike, swizzled: IndexLike) -> Index:
        """Where in a stage a piece starts."""
        *before, size = (x.size // WORD for x in self.pieces[: piece + 1])
        slot = quad * CHUNKS + (swizzled if size * WORD == MAX_PIECE else chunk)
        return slot * size + QUADS * CHUNKS * sum(before)

    def _operands(self) -> Operands:
        part, item = self._part, self.item
        step = var("own_step", -(-part.depth.extent.offset // DEPTH))
        # A register of the operand holds two 16-bit floats that are neighbours, or four bytes.
        together = 4 if part.fp8_rows else 2
        offsets = [QUAD * together * side + i for side in (0, 1) for i in range(0, together, 2)]
        firsts = range(0, DEPTH, 2 * QUAD * together)

        def operand(strand: int, first: int) -> tuple[object, ...]:
            weight, column = divmod(strand, item.columns)
            own = self.section.weights[weight]
            at = {self.section.column: item.runs[0] * item.columns + column}
            steps = (step * DEPTH + first + OWN_LANE * together + x for x in offsets)
            places = ([Rewriter({**at, part.depth: x + i}) for i in (0, 1)] for x in steps)
            return tuple(pair_at(own, low, high, part.operands) for low, high in places)

        found = tuple(tuple(operand(i, x) for x in firsts) for i in range(len(item.pairs)))
        if not all(isinstance(x, Codes) for strand in found for each in strand for x in each):
            return ()
        places: dict[Expr, tuple[int, int, Index]] = {}
        for chunk in reversed(range(CHUNKS)):  # The first is never past the end of the depth.
            moved = Rewriter({item.chunks[0]: step * CHUNKS + chunk})
            for number, piece in enumerate(self.pieces):
                places |= {
                    moved(x): (number, chunk, moved.index(y)) for x, y in piece.loads.items()
                }
        exact: dict[Expr, Expr] = {}
        for load in find(Op.LOAD, *exprs_in(found)):
            lanes = (places.get(substitute(load, {OWN_LANE: i})) for i in range(QUAD))
            if not (staged := self._read([x for x in lanes if x], load)):
                return ()
            exact[load] = staged
        found = rewritten(found, Rewriter(exact=exact))
        is_local = all(x.free <= {OWN_QUAD, OWN_LANE, *SWIZZLED} for x in exprs_in(found))
        return found if is_local else ()  # type: ignore[return-value]

    def _read(self, lanes: list[tuple[int, int, Index]], load: Expr) -> Expr | None:
        """A load, from where it lies for each lane: a piece, a chunk and a byte."""
        if len(lanes) < QUAD:
            return None
        (piece, chunk, first), odd, upper = lanes[0], lanes[1][2], lanes[2][2]
        byte = first + (odd - first) * (OWN_LANE % 2) + (upper - first) * (OWN_LANE // 2)
        if lanes != [(piece, chunk, Rewriter({OWN_LANE: i}).index(byte)) for i in range(QUAD)]:
            return None
        byte = Rewriter({self.item.runs[0]: OWN_QUAD}).index(byte)
        start = self.word(piece, OWN_QUAD + 0, chunk, SWIZZLED[chunk])
        word = build.load(STAGE, [start + byte // WORD])
        return element_of(word, build.index(byte % WORD * 8, U32), load.dtype)
