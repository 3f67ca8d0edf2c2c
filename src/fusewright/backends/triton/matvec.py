"""Contractions with one row. A thread owns chunks of depth, and applies each scale once.

Tiles are [threads, columns]. Each position in a chunk is spelled out, so that its shift is a
constant and its activation stays in a register for all of a program's columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.loops import tiles
from fusewright.backends.triton.prefetch import prefetch
from fusewright.backends.triton.tiling import Streaming, chunk_of, streaming
from fusewright.backends.triton.values import full, register
from fusewright.ir import build
from fusewright.ir.build import op
from fusewright.ir.dtypes import F16, F32, I32
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.index import ZERO, Index, Var, ceil_div
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Contraction, Field, Section, Weight

EARLY = 2
LIFT = 100
"""Activations that meet subnormal codes are raised by this power of two."""
MANTISSA, LEAST_POWER = 23, -149


def emit_streamed(k: KernelBuilder, part: Contraction) -> None:
    plan = streaming(part, k.gpu)
    k.warps, span = plan.warps, plan.columns * plan.blocks
    counts = [ceil_div(section.column.extent, span) for section in part.sections]
    with tiles(k, part, 1, [span] * len(counts), "brc") as task:
        for number, section in zip(k.cases(task["c"], counts), part.sections, strict=True):
            at = {part.batch: task["b"], part.row: task["r"], section.column: number * span}
            prefetch(k, part, section, {**at, part.depth: ZERO}, span, part.depth.extent.typical)
            _emit_section(k, part, section, plan, at, number)


def _emit_section(
    k: KernelBuilder,
    part: Contraction,
    section: Section,
    plan: Streaming,
    at: dict[Var, Index],
    number: Index,
) -> None:
    columns, length = section.column.extent, part.depth.extent
    chunk = max(map(chunk_of, section.weights))
    chunks, kind = length // chunk, register(part.accumulator)
    steps = ceil_div(chunks, plan.threads)

    def own_chunk(step: Index) -> Index:
        first = step * plan.threads
        return first + k.lane(plan.threads, chunks - first, 0, 2, apart=True)

    # With one step, activations do not change from block to block, and are computed once.
    only = own_chunk(ZERO) if steps.constant == 1 else None
    with k.loop(plan.blocks) as turn:
        block = number * plan.blocks + turn
        at = {**at, section.column: k.block_of(columns, block, plan.columns, 1, 2)}
        sums = [k.variable(full((plan.threads, plan.columns), 0, kind)) for _ in section.weights]
        with k.loop(steps) as step:
            first = chunk * (only or own_chunk(step))
            places = [Rewriter({**at, part.depth: first + i}) for i in range(chunk)]
            start = k.named(later := k.name("v"), part.accumulator)
            terms = [_chunk_sum(part, weight, places, start) for weight in section.weights]
            _load(k, terms, at[section.column] + first if EARLY > 1 else at[section.column])
            k.line(
                f"{later} = after_loads(step).to({kind})"
                if EARLY
                else f"{later} = {full((), 0, kind)}"
            )
            for name, term in zip(sums, terms, strict=True):
                text = k.value(term)
                for mask in k.mask(first):
                    text = f"tl.where({mask}, {text}, 0)"
                k.line(f"{name} += {text}")
        results = [k.variable(f"tl.sum({name}, 0)") for name in sums]
        if length % chunk is not ZERO:
            with k.block(f"if {k.index(length % chunk)} > 0"):
                last = k.block_of(length, chunks, chunk, 0, 2)
                place = Rewriter({**at, part.depth: last})
                for weight, name in zip(section.weights, results, strict=True):
                    rest = place(op("mul", part.activation, weight.value))
                    tile = k.operand(rest, part.accumulator, (chunk, plan.columns), last)
                    k.line(f"{name} += tl.sum({tile}, 0)")
        at[section.column] = k.block_of(columns, block, plan.columns, 0, 1)
        holes = [k.named(name, part.accumulator, at[section.column]) for name in results]
        k.finish(section.stores, at, holes)


def _load(k: KernelBuilder, terms: Sequence[Expr], tile: Index) -> None:
    """All that varies across the tile, but for what other loads must find first."""
    k.load_together(*terms)
    lanes = tile.free & k.lanes.keys()
    for load in find("load", *terms):
        found = any(not lanes.isdisjoint(x.free) for x in loaded_atoms(load.indices))
        if not lanes.isdisjoint(load.free) and not found:
            k.raw(load)


def _total(terms: Iterable[Expr]) -> Expr:
    return reduce(partial(op, "add"), terms)


def _chunk_sum(part: Contraction, weight: Weight, places: Sequence[Rewriter], zero: Expr) -> Expr:
    inputs = [place(part.activation) for place in places]
    if not (affine := weight.affine):
        return _total(
            [zero, *(op("mul", at(weight.value), x) for at, x in zip(places, inputs, strict=True))]
        )
    codes = [place(build.cast(affine.code, F32)) for place in places]
    factors, gains = inputs, list[Expr]()
    if affine.field and all(_shift(affine.field, place) is not None for place in places):
        codes, factors, gains = _subnormals(affine.field, places, inputs, part.operands == F16)
    size, terms = math.gcd(affine.group, len(places)), []
    for start in range(0, len(places), size):
        run, group = slice(start, start + size), places[start]
        dot = _total([zero, *map(partial(op, "mul"), codes[run], factors[run])])
        dot = reduce(partial(op, "mul"), gains, dot)
        summed, middle = _total(inputs[run]), build.cast(group(affine.zero), F32)
        dot = dot if middle.value == 0 else op("sub", dot, op("mul", middle, summed))
        terms.append(op("mul", dot, group(affine.scale)))
        if affine.rest.value != 0:
            terms.append(op("mul", summed, group(affine.rest)))
    return _total(terms)


def _shift(field: Field, place: Rewriter) -> int | None:
    return place.index(field.shift).constant if field.bits <= 8 else None


def _subnormals(
    field: Field, places: Sequence[Rewriter], inputs: Sequence[Expr], are_small: bool
) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """A field, masked where it lies, is a subnormal float: decoding it takes one instruction.

    Gives codes, the activations that were raised to meet them, and what their sum is multiplied by.
    """
    gains = [build.const(2.0 ** (-LEAST_POWER - LIFT), F32)]
    if not are_small:
        # Only an f16 leaves room for that. Others are first brought near 1, by a power of two.
        powers = (op("and", build.make("bitcast", I32, x), 255 << MANTISSA) for x in inputs)
        top = op(
            "min",
            reduce(partial(op, "max"), powers, build.const(1 << MANTISSA, I32)),
            253 << MANTISSA,
        )
        inverse = build.make("bitcast", F32, op("sub", build.const(254 << MANTISSA, I32), top))
        inputs = [op("mul", x, inverse) for x in inputs]
        gains.append(build.make("bitcast", F32, top))
    codes, factors = [], []
    for place, x in zip(places, inputs, strict=True):
        word, shift = place(field.word), _shift(field, place) or 0
        if shift + field.bits > MANTISSA:
            word, shift = op("shr", word, 12), shift - 12
        codes.append(build.make("bitcast", F32, op("and", word, ((1 << field.bits) - 1) << shift)))
        factors.append(op("mul", x, 2.0 ** (LIFT - shift)))
    return codes, factors, gains
