"""The warpgroup that fills the ring."""

from __future__ import annotations

from fusewright.backends.cuda.kernels.builder import CudaBuilder
from fusewright.backends.cuda.kernels.gemm.configs import LINE, UNIT, Gemm, activation_load
from fusewright.backends.cuda.kernels.gemm.staging import CHUNKS, DEPTH, QUADS, StagedWeights
from fusewright.backends.cuda.kernels.gemm.work import PRODUCERS, Place, Work
from fusewright.backends.cuda.kernels.pieces import WORD
from fusewright.ir import build
from fusewright.ir.expr import Expr, find
from fusewright.ir.index import Index, clamp
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Contraction

UNITS = LINE // UNIT
"""So many threads share a row."""


class Producers:
    def __init__(self, k: CudaBuilder, part: Contraction, config: Gemm, work: Work):
        self._k, self._part, self._config, self._work = k, part, config, work
        self._thread = k.let("producer", k.thread % PRODUCERS, PRODUCERS)

    def emit(self) -> None:
        k, work = self._k, self._work
        k.pdl_wait()
        with work.each_tile() as place:
            for staged, first in work.sections(place):
                with work.each_step() as step:
                    k.line("ring.wait_until_free();")
                    self._copy_weights(place, step, staged, first)
                    self._copy_rows(place, step)
                    k.line("ring.fill();")
                    self._prefetch(place, staged, first)
        k.line("copies_wait();")

    def _copy(self, size: int, to: str, source: Expr, is_due: str = "", is_real: str = "") -> None:
        places = f"{to}, {self._k.address(source)}"
        self._k.line(f"copy_in<{size}>({places}, {is_due or 1}, {is_real or 1});")

    def _copy_weights(self, place: Place, step: Index, staged: StagedWeights, first: Index) -> None:
        """Past the end of the columns or of the depth, they repeat the last."""
        k, work, (run,), (chunk,) = self._k, self._work, staged.item.runs, staged.item.chunks
        top, own = self._thread // CHUNKS, self._thread % CHUNKS
        slot, at = work.swizzled(own, top), {self._part.batch: place.batch}
        at[chunk] = k.let("chunk", clamp(step * CHUNKS + own, chunk.extent - 1), chunk.extent)
        for quad in (top + x for x in range(0, QUADS, PRODUCERS // CHUNKS)):
            at[run] = k.let("run", clamp(first + quad, run.extent - 1), run.extent)
            for number, piece in enumerate(staged.pieces):
                to = work.address(work.weights, staged.word(number, quad, own, slot))
                self._copy(piece.size, to, substitute(build.load(piece.array, [piece.start]), at))

    def _copy_rows(self, place: Place, step: Index) -> None:
        """Past the end of the depth they are zeros. Rows past the end stay as they were."""
        k, part, work, load = self._k, self._part, self._work, activation_load(self._part)
        size, top, unit = UNIT // load.dtype.itemsize, self._thread // UNITS, self._thread % UNITS
        limit = part.depth.extent // size
        swizzled = k.let("swizzled", f"({k.index(unit)}) ^ ({k.index(top % UNITS)})", UNITS)
        for row in (top + x for x in range(0, self._config.height, PRODUCERS // UNITS)):
            for line in range(self._config.lines):
                own = step * (DEPTH // size) + line * UNITS + unit
                at = {part.batch: place.batch, part.row: place.rows.start + row}
                source = substitute(load, {**at, part.depth: clamp(own, limit - 1) * size})
                (word,) = work.rows(0, line, row, swizzled * (UNIT // WORD)).indices
                tests = k.all_below((row, place.rows.count)), k.all_below((own, limit))
                self._copy(UNIT, work.address(work.rows, word), source, *tests)

    def _prefetch(self, place: Place, staged: StagedWeights, first: Index) -> None:
        """During a tile's last steps, asks L2 for what the epilogue reads, such as a residual."""
        k, part, column = self._k, self._part, staged.section.column
        loads = find(Op.LOAD, *(store.value for store in staged.section.stores))
        wanted = [
            x for x in loads if x.free - {part.batch} == {part.row, column} and not x.children
        ]
        if not wanted:
            return
        left = k.let("steps_left", "work.stop - 1 - at", self._config.steps)
        row = left * (PRODUCERS // UNITS) + self._thread // UNITS
        own = first * staged.item.columns + self._thread % UNITS * (staged.width // UNITS)
        with k.below((row, place.rows.count), (own, column.extent)):
            at = {part.batch: place.batch, part.row: place.rows.start + row, column: own}
            for load in wanted:
                k.line(f"prefetch_l2({k.address(substitute(load, at))});")
