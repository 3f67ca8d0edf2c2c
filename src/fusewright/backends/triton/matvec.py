"""Contractions with one row. A thread owns whole groups, and applies each scale once."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.loops import tiles
from fusewright.backends.triton.planes import Planes
from fusewright.backends.triton.values import fitted, full, register
from fusewright.ir import build
from fusewright.ir.access import runs_along
from fusewright.ir.build import op
from fusewright.ir.dtypes import F16, F32
from fusewright.ir.expr import Expr
from fusewright.ir.index import ZERO, Index, Var, ceil_div, total
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Contraction, Section, Weight

TILE = 1024
"""Chunks times columns, in one step of one program."""
ENOUGH_PROGRAMS = 256
SUBNORMAL_GAIN = 2.0**49


def emit_streamed(k: KernelBuilder, part: Contraction) -> None:
    widths = [_width(part, section) for section in part.sections]
    counts = [ceil_div(x.column.extent, n) for x, n in zip(part.sections, widths, strict=True)]
    with tiles(k, part, 1, widths, "brc") as (batch, row, number):
        for block, section, width in zip(
            k.cases(number, counts), part.sections, widths, strict=True
        ):
            column, extent = section.column, section.column.extent
            at = {part.batch: batch, part.row: row, column: k.block_of(extent, block, width, 1, 3)}
            sums: dict[Weight, str] = {}
            for planes in dict.fromkeys(map(Planes.of, section.weights)):
                alike = [x for x in section.weights if Planes.of(x) == planes]
                sums |= _sum(k, part, alike, planes, at, width)
            at[column] = k.block_of(extent, block, width, 0, 1)
            holes = [k.named(sums[x], part.accumulator, at[column]) for x in section.weights]
            k.finish(section.stores, at, holes)


def _width(part: Contraction, section: Section) -> int:
    weight, columns = section.weights[0], section.column.extent
    if runs_along(weight.value, section.column):
        return fitted(32, columns, 2)
    width = TILE // fitted(128, part.depth.extent // Planes.of(weight).chunk, 32)
    everything = total(x.column.extent for x in part.sections).typical
    while width > 4 and everything < width * ENOUGH_PROGRAMS:
        width //= 2
    return fitted(width, columns, 2)


def _sum(
    k: KernelBuilder,
    part: Contraction,
    weights: Sequence[Weight],
    planes: Planes,
    at: dict[Var, Index],
    width: int,
) -> dict[Weight, str]:
    length, chunk, kind = part.depth.extent, planes.chunk, register(part.accumulator)
    chunks = length // chunk
    height = fitted(max(TILE // width, 32), chunks, 2)
    sums = {weight: k.variable(full((height, width), 0, kind)) for weight in weights}
    with k.loop(ceil_div(chunks, height)) as step:
        first = k.block_of(chunks, step, height, 0, 3) * chunk
        word = planes.position(k.lane(planes.words, planes.words, 2, 3))
        places = [Rewriter({**at, part.depth: first + word + x}) for x in planes.offsets]
        for weight, name in sums.items():
            products = k.variable(full((height, width, planes.words), 0, kind))
            factors = [_subnormal_factors(part, weight, place) for place in places]
            gain = SUBNORMAL_GAIN if all(factors) else 1.0
            for place, pair in zip(places, factors, strict=True):
                plain = build.cast(weight.affine.code, F32) if weight.affine else weight.value
                code, factor = (
                    pair if pair and all(factors) else map(place, (plain, part.activation))
                )
                k.line(f"{products} += {k.value(code)} * {k.value(factor)}")
            term = f"tl.sum({products}, 2, keep_dims=True)"
            if affine := weight.affine:
                group = Rewriter({**at, part.depth: first})
                term = f"{term} * {gain} * {k.value(group(affine.scale))}"
                if affine.offset.value != 0:
                    inputs = " + ".join(k.value(place(part.activation)) for place in places)
                    spread = f"tl.broadcast_to({inputs}, {(height, 1, planes.words)})"
                    term += (
                        f" + tl.sum({spread}, 2, keep_dims=True) * {k.value(group(affine.offset))}"
                    )
            for mask in k.mask(first):
                term = f"tl.where({mask}, {term}, 0)"
            k.line(f"{name} += tl.sum({term}, 2)")
    results = {weight: k.variable(f"tl.sum({name}, 0)") for weight, name in sums.items()}
    if length % chunk is not ZERO:
        with k.block(f"if {k.index(length % chunk)} > 0"):
            last = k.block_of(length, chunks, chunk, 0, 3)
            place = Rewriter({**at, part.depth: last})
            for weight, name in results.items():
                rest = place(op("mul", part.activation, weight.value))
                tile = k.operand(rest, part.accumulator, (chunk, width, 1), last)
                k.line(f"{name} += tl.sum(tl.sum({tile}, 2), 0)")
    return results


def _subnormal_factors(part: Contraction, weight: Weight, at: Rewriter) -> tuple[Expr, Expr] | None:
    """A field, masked where it lies, is a subnormal float: decoding it takes one instruction.

    The activation is scaled up to meet it, which only an f16's range leaves room for.
    """
    field = weight.affine and weight.affine.field
    shift = at.index(field.shift).constant if field else None
    if not field or shift is None or field.bits > 8 or part.operands != F16:
        return None
    word = at(field.word)
    if shift + field.bits > 23:
        word, shift = op("shr", word, 12), shift - 12
    code = build.make("bitcast", F32, op("and", word, ((1 << field.bits) - 1) << shift))
    return code, op("mul", at(part.activation), 2.0 ** (149 - shift) / SUBNORMAL_GAIN)
