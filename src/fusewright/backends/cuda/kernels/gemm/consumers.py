"""The two warpgroups that dequantize, multiply and run the epilogue.

`sums[m]` holds the accumulators of the strands 2m and 2m + 1. A thread's strands are neighbouring
columns, so the epilogue stores vectors straight from registers.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fusewright.backends.cuda.kernels.builder import MMA_ROWS, QUAD, WARP, CudaBuilder
from fusewright.backends.cuda.kernels.dequant import Codes, dequantized
from fusewright.backends.cuda.kernels.gemm.configs import LINE, UNIT, Gemm
from fusewright.backends.cuda.kernels.gemm.staging import (
    DEPTH,
    OWN_LANE,
    OWN_QUAD,
    QUADS,
    SWIZZLED,
    Operands,
    StagedWeights,
)
from fusewright.backends.cuda.kernels.gemm.work import CONSUMERS, Place, Work
from fusewright.backends.simt.vectors import lane
from fusewright.ir.build import const, op
from fusewright.ir.dtypes import F16, F32, U32
from fusewright.ir.expr import Expr, find
from fusewright.ir.index import ZERO, Index, clamp
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import ONCE, Contraction, Store, exprs_in, rewritten, with_accumulators

MMA_BYTES = 32
"""The depth of one MMA."""


class Consumers:
    def __init__(self, k: CudaBuilder, part: Contraction, config: Gemm, work: Work):
        self._k, self._part, self._config, self._work = k, part, config, work
        thread = k.let("consumer", f"kept({k.index(k.thread)})", CONSUMERS)
        k.line(f"const bool is_leader = {k.index(thread % WARP)} == 0;")
        self._quad = k.let("quad", thread // QUAD, QUADS)
        self._lane = k.let("quad_lane", thread % QUAD, QUAD)
        slots = {x: work.swizzled(ZERO + i, self._quad) for i, x in enumerate(SWIZZLED)}
        self._own = Rewriter({**slots, OWN_QUAD: self._quad, OWN_LANE: self._lane})

    def emit(self) -> None:
        k, config = self._k, self._config
        k.pdl_wait()
        with self._work.each_tile() as place:
            k.line(f"f32 sums[{config.strands // 2}][{config.height // 2}] = {{}};")
            gains, tests, first = self._gains(place), defaultdict[Operands, list[str]](list), 0
            for staged in config.weights:  # Sections that dequantize alike share a main loop.
                own = k.index(place.col_tile - first)
                tests[staged.operands].append(f"INSIDE({own}, {staged.tiles})")
                first += staged.tiles
            for i, (operands, each) in enumerate(tests.items()):
                test = "" if i == len(tests) - 1 else f"if ({' || '.join(each)})"
                with k.block(f"{'else ' * (i > 0)}{test}".strip()):
                    self._main_loop(rewritten(operands, self._own), gains)
            with k.when(f"work.merge(sums, {k.index(place.rows.count)}, scratch, counters)"):
                for staged, first_run in self._work.sections(place):
                    self._epilogue(place, staged, first_run)
            # Otherwise ptxas takes the main loop to diverge, and gives up uniform registers.
            k.line("__syncwarp();")

    def _columns(self, place: Place, staged: StagedWeights, first_run: Index) -> Rewriter:
        """A thread's columns as a vector. Past the end, they are the last ones."""
        count, (run,) = staged.item.columns, staged.item.runs
        own = self._k.let("run", clamp(first_run + self._quad, run.extent - 1), run.extent)
        column = own * count + lane(count)
        return Rewriter({self._part.batch: place.batch, staged.section.column: column})

    def _gains(self, place: Place) -> list[Expr]:
        """With fp8 activations: for each strand, the factor that brings it into e4m3's range."""
        k = self._k
        if not self._part.fp8_rows:
            return []
        names = [k.accumulator("gain", F32) for _ in range(self._config.strands)]
        for staged, first_run in self._work.sections(place):
            at, own = self._columns(place, staged, first_run), iter(names)
            for unit in (x.fp8_unit for x in staged.section.weights if x.fp8_unit):
                for text in k.components(op(Op.DIV, const(1, F32), at(unit)), staged.item.columns):
                    k.assign(next(own), text)
        return [k.named(x, F32) for x in names]

    def _main_loop(self, operands: Operands, gains: list[Expr]) -> None:
        """A step's MMAs go out in groups. Each one's words are read during the one before."""
        k, work, config, size = self._k, self._work, self._config, self._config.mmas_at_once
        firsts = range(0, len(operands[0]), size)
        groups = [tuple(x[first : first + size] for x in operands) for first in firsts]
        loads = [find(Op.LOAD, *exprs_in(x)) for x in groups]

        def read(load: Expr, ring: str = "ring") -> str:
            return f"smem_word({work.address(work.weights, load.indices[0], ring)})"

        k.comment(f"Main loop: {DEPTH} steps of depth at a time, as weights times activations.")
        k.line("ring.wait_until_full();")
        ahead = {x: k.variable("coming", U32, read(x)) for x in loads[0]}
        k.line("u32 previous = 0;")
        with work.each_step():
            k.line("const auto next = at + 1 < work.stop ? ring.next() : ring;")
            k.line("const int was_full = next.is_full();")
            stage = f"ring.stage*{config.lines * config.height * LINE // UNIT}"
            k.line(f"const u32 lines = lines_at({work.start_of(work.rows)}) + {stage};")
            for load, name in ahead.items():
                k.remember(load, k.variable("word", U32, name))
            for first, group, coming in zip(firsts, groups, [*loads[1:], []], strict=True):
                for load in (x for x in coming if not k.lookup(x)):
                    k.remember(load, k.variable("word", U32, read(load)))
                if first == firsts[-1]:
                    k.line("next.wait_until_full(was_full);")
                    for load, name in ahead.items():
                        k.assign(name, read(load, "next"))
                self._multiply(first, group, gains)
                if not first:
                    k.line("barrier_arrive(previous, is_leader && at > work.start);")
            k.line("previous = ring.free();")
        k.line("wgmma_wait<0>(), pin(sums), barrier_arrive(previous, is_leader);")

    def _multiply(self, first: int, group: Operands, gains: list[Expr]) -> None:
        """Starts one group of MMAs, and waits for the one before."""
        k, lefts = self._k, []

        def registers(strand: int, mma: int) -> list[str]:
            if not gains:
                return [dequantized(k, x, self._part.operands) for x in group[strand][mma]]
            words = [dequantized(k, _times(x, gains[strand]), F16) for x in group[strand][mma]]
            return [f"four_e4m3({words[i]}, {words[i + 1]})" for i in (0, 2)]

        mmas = [(i, m) for i in range(len(group[0])) for m in range(len(group) // 2)]
        for i, m in mmas:
            upper, lower = registers(2 * m, i), registers(2 * m + 1, i)
            lefts.append(f"{{{upper[0]}, {lower[0]}, {upper[1]}, {lower[1]}}}")
        k.line(f"u32 {(left := k.name('left'))}[][4] = {{{', '.join(lefts)}}};")
        k.line(f"pin({left}), wgmma_see_registers();")
        for number, (i, m) in enumerate(mmas):
            line, byte = divmod((first + i) * MMA_BYTES, LINE)
            right = f"lines + {(line * self._config.height * LINE + byte) // UNIT}"
            k.line(f"wgmma(sums[{m}], {left}[{number}], {right});")
        k.line("wgmma_commit(), wgmma_wait<1>();")

    def _epilogue(self, place: Place, staged: StagedWeights, first_run: Index) -> None:
        """No load can pass a store, so a band of rows is computed before any of it is stored."""
        k, size = self._k, self._config.band_rows
        k.comment("Epilogue: compute a band of rows, and then store them.")
        columns = self._columns(place, staged, first_run)
        stores = rewritten(staged.section.stores, columns)
        units = [x.fp8_unit and columns(x.fp8_unit) for x in staged.section.weights]
        with k.below((first_run + self._quad, staged.item.runs[0].extent)), k.dividing_fast():
            k.load_early(*exprs_in(stores), *filter(None, units))
            with k.block(f"EACH(at, {(bands := self._config.height // size)})"):
                band, rows = k.let("row_band", "at", bands), dict[Index, tuple[Store, ...]]()
                k.line(f"if ({k.index(band * size)} >= {k.index(place.rows.count)}) break;")
                for cell in (i + side for i in range(0, size // 2, 4) for side in (0, 1)):
                    row = band * size + cell // 4 * MMA_ROWS + 2 * self._lane + cell % 2
                    rows[row] = self._at_row(place, row, f"{size // 2}*at + {cell}", stores, units)
                for store in (x for each in rows.values() for x in each if x.repeat is ONCE):
                    for value in store.value, store.only_if, *store.place.children:
                        k.value(value)
                for row, own in rows.items():
                    with k.below((row, place.rows.count)):
                        k.carry_out(own)

    def _at_row(
        self,
        place: Place,
        row: Index,
        cell: str,
        stores: tuple[Store, ...],
        units: list[Expr | None],
    ) -> tuple[Store, ...]:
        k, part, count, totals = self._k, self._part, self._config.strands // len(units), []
        at = {part.batch: place.batch, part.row: k.nearest("row", place.rows, row)}
        for weight, unit in enumerate(units):
            strands = range(weight * count, weight * count + count)
            texts = (f"sums[{x // 2}][{cell} + {x % 2 * 2}]" for x in strands)
            vector = k.dialect.vector_of(k.dialect.register(F32, count), *texts)
            total = k.named(k.variable("sum", F32, vector, count), F32, lane(count))
            if unit and part.fp8_rows:
                total = op(Op.MUL, total, op(Op.MUL, unit, substitute(part.fp8_rows.scale, at)))
            totals.append(total)
        return with_accumulators(stores, at, totals)


def _times(pair: Codes, gain: Expr) -> Codes:
    bias = pair.bias if pair.bias.value == 0 else op(Op.MUL, pair.bias, gain)
    return replace(pair, scale=op(Op.MUL, pair.scale, gain), bias=bias)
