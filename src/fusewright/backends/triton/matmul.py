"""Contractions with several rows, on tensor cores.

The result is computed transposed: the left operand of a dot can come from registers, and it is
the weight that gets decoded there.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.loops import tiles
from fusewright.backends.triton.planes import Planes
from fusewright.backends.triton.values import fitted, full, power_of_two, register
from fusewright.ir import build, dtypes
from fusewright.ir.index import ZERO, Index, Var, ceil_div, total
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Contraction, Section, Weight

SMALLEST_DOT = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int


def _tiling(part: Contraction) -> Tiling:
    columns = total(section.column.extent for section in part.sections)
    together = power_of_two(max(len(section.weights) for section in part.sections))
    if not dtypes.is_half(part.operands):
        side = 32 if part.operands == dtypes.F32 else SMALLEST_DOT
        wanted = Tiling(side if part.regime == "many" else SMALLEST_DOT, side, 32)
    elif part.regime != "many":
        wanted = Tiling(SMALLEST_DOT, 32, 128 // together)
    elif columns.typical >= 2048:
        wanted = Tiling(128, 128 // together, 64)
    else:
        wanted = Tiling(64, 128 // max(together, 2), 64)
    depth = max(wanted.depth, 32)
    while depth > 32 and part.depth.extent % depth is not ZERO:
        depth //= 2
    rows = fitted(wanted.rows, part.row.extent, SMALLEST_DOT)
    return Tiling(rows, fitted(wanted.columns, columns, SMALLEST_DOT), depth)


def emit_tiled(k: KernelBuilder, part: Contraction) -> None:
    tile = _tiling(part)
    k.warps, k.stages = 8 if tile.rows * tile.columns >= 128 * 128 else 4, 3
    counts = [ceil_div(section.column.extent, tile.columns) for section in part.sections]
    with tiles(k, part, tile.rows, [tile.columns] * len(counts), "bcr") as (
        batch,
        row_block,
        number,
    ):
        rows = part.rows_of(batch)
        with k.only_if(build.index(rows - row_block * tile.rows if part.filled else 1)):
            at = {part.batch: batch, part.row: k.block_of(rows, row_block, tile.rows, 1, 2)}
            for block, section in zip(k.cases(number, counts), part.sections, strict=True):
                _emit_section(k, part, section, tile, at, block)


def _emit_section(
    k: KernelBuilder,
    part: Contraction,
    section: Section,
    tile: Tiling,
    outer: dict[Var, Index],
    block: Index,
) -> None:
    length, columns = part.depth.extent, section.column.extent
    at = {**outer, section.column: k.block_of(columns, block, tile.columns, 0, 2)}
    deep = {**outer, section.column: k.block_of(columns, block, tile.columns, 0, 3)}
    zeros = full((tile.columns, tile.rows), 0, register(part.accumulator))
    sums = [k.variable(zeros) for _ in section.weights]

    def plain(weight: Weight, step: Index) -> str:
        depth = k.block_of(length, step, tile.depth, 1, 2)
        value = substitute(weight.value, {**at, part.depth: depth})
        return k.operand(value, part.operands, (tile.columns, tile.depth), depth)

    def unpacked(weight: Weight, step: Index) -> str:
        planes = Planes.of(weight)
        if not planes.field_bits:
            return plain(weight, step)
        chunks = tile.depth // planes.chunk
        first = step * tile.depth + k.lane(chunks, chunks, 1, 3) * planes.chunk
        first += planes.position(k.lane(planes.words, planes.words, 2, 3))
        values = (substitute(weight.value, {**deep, part.depth: first + x}) for x in planes.offsets)
        tiles = [k.operand(x, part.operands, (tile.columns, chunks, planes.words)) for x in values]
        return k.variable(planes.interleave(tiles, tile.columns, chunks))

    def multiply(step: Index, whole: bool) -> None:
        depth = k.block_of(length, step, tile.depth, 0, 2)
        activation = substitute(part.activation, {**at, part.depth: depth})
        right = k.operand(activation, part.operands, (tile.depth, tile.rows), depth)
        for weight, name in zip(section.weights, sums, strict=True):
            left = unpacked(weight, step) if whole else plain(weight, step)
            k.line(f"{name} = dot({left}, {right}, {name})")

    with k.loop(length // tile.depth) as step:
        multiply(step, whole=True)
    if length % tile.depth is not ZERO:
        with k.block(f"if {k.index(length % tile.depth)} > 0"):
            multiply(length // tile.depth, whole=False)
    lanes = at[part.row], at[section.column]
    k.finish(section.stores, at, [k.named(x, part.accumulator, *lanes) for x in sums])
