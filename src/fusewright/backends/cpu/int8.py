"""Matmuls with int8 activations, on the byte dot products of VNNI, AVX2 or NEON.

One kernel serves any number of rows. The first tasks to need a block of rows quantize it, or copy
its codes if the program has made those. Then a weight is unpacked to bytes, 32 steps of depth at a
time, and those bytes stay in registers while every row passes. `bytes.h` has the arithmetic. On x86
without VNNI they go into a small panel instead, which tiles of rows pass (`byte_panels.h`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from fusewright.backends.codegen.span import Span
from fusewright.backends.cpu.builder import KernelBuilder, Tile, round_up
from fusewright.backends.cpu.dialect import C
from fusewright.backends.cpu.gemv_tasks import COLUMNS, StripLoop, emit_gemv_tasks, strips
from fusewright.backends.cpu.prefetch import Ahead, look_ahead
from fusewright.backends.cpu.staging import Staging
from fusewright.backends.cpu.toolchain import Isa
from fusewright.ir import build
from fusewright.ir.access import lies_along
from fusewright.ir.build import op
from fusewright.ir.dtypes import F32, I32, U32
from fusewright.ir.expr import Expr
from fusewright.ir.index import ZERO, Index, ceil_div, clamp, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import INT8_BLOCK as BLOCK
from fusewright.ir.spec import Contraction, ExactCodes, Int8Form, Weight, leaves, rewritten

ROWS = 128
BLOCKS_AHEAD = 8
MAX_TABLE = 16
"""What one shuffle of bytes can look up."""


def emit_int8(k: KernelBuilder, part: Contraction) -> None:
    k.products, height = "int8", max(min(ROWS, part.row.extent.high), 1)
    k.comment(f"Int8 matmul: each task streams {COLUMNS} columns of weights past its rows.")
    staging = Staging(k, part, height, pads=False)
    emit_gemv_tasks(k, part, staging, partial(_Int8Gemv, k, part, staging))


def _vectors(isa: Isa, form: Int8Form) -> int:
    """How many vectors of codes, with their scales, fit the registers. NEON must hold them all."""
    if isa.multiplies_byte_pairs:
        return 1
    terms = BLOCK // form.group * (2 if form.bias.value == 0 else 3)
    return 2 if isa.registers == 32 and not (isa.is_arm and terms > 4) else 1


class _Int8Gemv:
    """A record holds one row's quantized block. They lie block by block, and then row by row."""

    def __init__(self, k: KernelBuilder, part: Contraction, staging: Staging):
        self.k, self.depth, self.part, self.staging = k, part.depth, part, staging
        self.spans = max(BLOCK // form.group for form in leaves(part.sections, Int8Form))
        self.words = BLOCK // 4 + 2 * self.spans
        length = ceil_div(part.depth.extent, BLOCK) * self.words
        self.records = staging.tile("records", I32, stride=length).name
        role, dtype = ("steps", I32) if part.exact_codes else ("floats", F32)
        self.row = k.tile(role, dtype, 1, round_up(part.depth.extent, BLOCK))

    def _record(self, rows: Span, block: Index, row: Index) -> str:
        return f"&{self.records}[{self.k.index((block * rows.count + row) * self.words)}]"

    def stage(self, activation: Expr, rows: Span, some: Span) -> None:
        k = self.k
        with k.loop("row", some.count, sealed=True) as row:
            one = Span(rows.var, some.start + row, ZERO + 1, rows.end)
            first = self._record(rows, ZERO, one.start - rows.start)
            operands = first, rows.count * self.words, self.row.name, self.depth.extent
            if codes := self.part.exact_codes:
                terms = self._stage_codes(codes, one)
                k.line(f"{k.call('copy_codes', *operands, *terms, self.spans)};")
            else:
                k.stage(self.row, activation, one, Span.whole(self.depth))
                k.line(f"{k.call(f'quantize_row{self.spans}', *operands)};")

    def _stage_codes(self, codes: ExactCodes, row: Span) -> list[str]:
        """Stages a row's steps, and gives the tiles of its blocks' middles and scales."""
        k, block = self.k, var("block", ceil_div(self.depth.extent, BLOCK))
        codes = rewritten(codes, Rewriter({self.part.batch: self.staging.batch}))
        k.stage(self.row, codes.steps, row, Span.whole(self.depth))
        terms = {"middles": codes.middle, "scales": codes.scale}
        tiles = [k.tile(f"row_{role}", x.dtype, 1, block.extent) for role, x in terms.items()]
        for tile, term in zip(tiles, terms.values(), strict=True):
            k.stage(tile, substitute(term, {self.depth: block * BLOCK}), row, Span.whole(block))
        return [tile.name for tile in tiles]

    def multiply(self, result: Tile, weight: Weight, rows: Span, columns: Span) -> None:
        k, length = self.k, self.depth.extent
        assert weight.int8
        form, has_panel = weight.int8, k.isa.multiplies_byte_pairs
        k.comment(f"Unpack {BLOCK} steps of depth to bytes, and multiply every row by them.")
        k.clear(result, rows.count)
        if panel := k.name("panel") if has_panel else "":  # A ragged task fills only a part of it.
            k.line(f"byte_panel {panel}{'' if columns.end % COLUMNS is ZERO else ' = {0}'};")

        def add(
            each_strip: StripLoop,
            block: Index,
            within: Callable[[Index], Index],
            ahead: Ahead = lambda _: None,
        ) -> None:
            left = self._record(rows, block, ZERO), self.words, rows.count
            spans, exact = BLOCK // form.group, self.part.exact_codes
            shape = spans, form.bits, int(bool(exact and exact.middle.value == 0))
            with each_strip() as vectors:
                right = self._unpack(form, columns, vectors, block, within, ahead)
                if panel:
                    call = k.call("fill_panel", f"&{panel}", vectors[0] // k.lanes, *right, *shape)
                else:
                    sums = k.address(result(0, vectors[0])), result.stride
                    call = k.call("add_block", *sums, *left, *right, len(vectors), *shape)
                k.line(f"{call};")
            if panel:
                kind = "WHOLE" if right[2] == "0" else "SCALED" if right[3] == "0" else "OFFSET"
                function = f"add_panel_{spans}_{max(form.bits, 4)}_{kind}"
                k.line(f"{k.call(function, result.name, *left, f'&{panel}')};")

        for each_strip in strips(k, columns, _vectors(k.isa, form)):
            with k.loop("block", length // BLOCK, sealed=True) as block:
                depth = Span(self.depth, block * BLOCK, ZERO + BLOCK, length)
                whole = replace(columns, count=ZERO + COLUMNS)
                ahead = look_ahead(k, weight.value, whole, depth, block, BLOCKS_AHEAD)
                add(each_strip, block, lambda step: step, ahead)
            if length % BLOCK is not ZERO:
                # The last block's activations end in zeros, so any real step will do for those.
                with k.below((ZERO, length % BLOCK)):
                    add(each_strip, length // BLOCK, lambda step: clamp(step, length - 1))

    def _unpack(
        self,
        form: Int8Form,
        columns: Span,
        vectors: Sequence[Index],
        block: Index,
        within: Callable[[Index], Index],
        ahead: Ahead,
    ) -> tuple[str, str, str, str]:
        """The arrays of a block's codes, zeros, scales and biases. The last two may be null."""
        k = self.k

        def place(vector: Index, step: Index) -> Rewriter:
            depth = within(block * BLOCK + step)
            return Rewriter({columns.var: columns.start + vector, self.depth: depth})

        places = [place(vector, ZERO + step) for vector in vectors for step in range(BLOCK)]

        def fetch(value: Expr) -> str:
            ahead(value)
            return k.value(value)

        def array(role: str, kind: str, items: Sequence[str]) -> str:
            k.line(f"const {kind} {(name := k.name(role))}[] = {{{', '.join(items)}}};")
            return name

        def per_group(role: str, x: Expr) -> str:
            return array(role, C.register(x.dtype), [fetch(at(x)) for at in places[:: form.group]])

        if self.depth.extent.constant is None and lies_along(form.code, self.depth, columns.var):
            # Each lane loads for itself, and unrolled that would take many seconds to compile.
            k.line(f"vu32 {(codes := k.name('block_codes'))}[{len(places) // 4}];")
            for i, vector in enumerate(vectors):
                with k.loop("quad", ZERO + BLOCK // 4, sealed=True) as quad:
                    four = _quad(
                        k.isa, form, [place(vector, quad * 4 + j) for j in range(4)], fetch
                    )
                    k.line(f"{codes}[{k.index(quad + i * BLOCK // 4)}] = {four};")
        else:
            # Loads come in the order of their addresses, which processors need to see a stream.
            starts = sorted(range(0, len(places), 4), key=lambda i: i % BLOCK)
            quads = {i: _quad(k.isa, form, places[i : i + 4], fetch) for i in starts}
            codes = array("block_codes", "vu32", [quads[i] for i in sorted(quads)])
        zeros = per_group("block_zeros", form.zero)
        scales = per_group("block_scales", form.scale) if self.part.accumulator == F32 else "0"
        biases = "0" if form.bias.value == 0 else per_group("block_biases", form.bias)
        return codes, zeros, scales, biases


def _quad(
    isa: Isa, form: Int8Form, places: Sequence[Rewriter], fetch: Callable[[Expr], str]
) -> str:
    """Four codes in each lane. If they lie a byte apart in one word, a mask gets them all."""
    field = form.field
    if field is None or len(form.table) > MAX_TABLE:
        return fetch(_joined([at(form.code) for at in places]))
    words, shifts = [at(field.word) for at in places], [at.index(field.shift) for at in places]
    mask = (1 << field.bits) - 1
    moved = [op(Op.SHR, x, build.index(by, U32)) for x, by in zip(words, shifts, strict=True)]
    if len(set(words)) == 1 and [(x - shifts[0]).constant for x in shifts] == [0, 8, 16, 24]:
        if isa.is_arm and shifts[0].constant is not None:
            fields = f"byte_fields({fetch(words[0])}, {shifts[0].constant}, {mask})"
        else:
            fields = fetch(op(Op.AND, moved[0], mask * 0x01010101))
    else:
        fields = fetch(_joined([op(Op.AND, x, mask) for x in moved]))
    if not form.table:
        return fields
    entries = bytes(form.table).ljust(MAX_TABLE, b"\0")
    table = (hex(int.from_bytes(entries[i : i + 4], "little")) for i in range(0, len(entries), 4))
    return f"look_up_bytes(BYTE_TABLE({', '.join(table)}), {fields})"


def _joined(codes: Sequence[Expr]) -> Expr:
    return reduce(partial(op, Op.OR), (op(Op.SHL, code, 8 * i) for i, code in enumerate(codes)))
