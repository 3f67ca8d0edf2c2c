"""Attention with an online softmax. Scores exist only for one tile of rows and keys."""

from __future__ import annotations

import math

import numpy as np

from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.matmul import SMALLEST_DOT
from fusewright.backends.triton.values import element, fitted, full, register
from fusewright.ir import dtypes
from fusewright.ir.expr import find
from fusewright.ir.index import Index, Var, ceil_div
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Attention


def emit_attention(k: KernelBuilder, part: Attention) -> None:
    dtype, operands, kind = part.accumulator, part.operands, register(part.accumulator)
    side, widest = {2: (64, 128), 4: (32, 64), 8: (SMALLEST_DOT, SMALLEST_DOT)}[operands.itemsize]
    height = fitted(side if part.regime == "many" else 1, part.row.extent, SMALLEST_DOT)
    count = fitted(side, part.key.extent, SMALLEST_DOT)
    length, width = (fitted(widest, x.extent, SMALLEST_DOT) for x in (part.depth, part.column))
    k.stages = 2 if dtypes.is_half(operands) else 1
    blocks = ceil_div(part.row.extent, height), ceil_div(part.column.extent, width)
    with k.tasks(part.batch.extent, *blocks) as (batch, row_block, column_block):
        row = k.block_of(part.row.extent, row_block, height, 0, 2)
        column = k.block_of(part.column.extent, column_block, width, 1, 2)
        at = {part.batch: batch, part.row: row, part.column: column}
        start, stop = _visible(k, part, at, height)
        top = k.variable(full((height, 1), float(np.finfo(dtype).min), kind))
        total, sums = (k.variable(full((height, size), 0, kind)) for size in (1, width))
        # Outside the loops, so that a query which takes one step is computed once.
        across, down = (k.lane(length, part.depth.extent, dim, 2) for dim in (1, 0))
        ranges = part.row_ranges(batch, row_block * height, height)
        for each in ranges.values():
            k.value(each)
        with (
            k.loop(ceil_div(stop, count), start // count) as step,
            k.only_if(part.sees_any(ranges, batch, step * count, count)),
        ):
            key, key_down = (k.block_of(stop, step, count, dim, 2) for dim in (1, 0))
            dots = k.variable(full((height, count), 0, kind))
            with k.loop(ceil_div(part.depth.extent, length)) as piece:
                if part.depth.extent.high > length:
                    across, down = (
                        k.block_of(part.depth.extent, piece, length, x, 2) for x in (1, 0)
                    )
                query = substitute(part.query, {**at, part.depth: across})
                keys = substitute(part.keys, {**at, part.depth: down, part.key: key})
                left = k.operand(query, operands, (height, length), across)
                right = k.operand(keys, operands, (length, count), down)
                k.line(f"{dots} = dot({left}, {right}, {dots})")
            holes = dict.fromkeys(find("hole", part.score), k.named(dots, dtype, row, key))
            scores = k.value(Rewriter({**at, part.key: key}, exact=holes)(part.score))
            live = " & ".join(k.mask(row, key))
            scores = k.variable(f"tl.where({live}, {scores}, {full((), -math.inf, kind)})")
            weights, state = k.name("v"), f"{top}, {total}, {sums}"
            k.line(f"{weights}, {state} = soften({scores}, {state})")
            value = substitute(part.values, {**at, part.key: key_down})
            values = k.operand(value, operands, (count, width), key_down)
            if part.gaps:
                # A slot that no row sees may never have been written, and 0 times NaN is NaN.
                seen = f"(tl.max({weights}, 0) > 0)[:, None]"
                values = f"tl.where({seen}, {values}, tl.zeros_like({values}))"
            k.line(f"{sums} = dot(narrow({weights}, {element(operands)}), {values}, {sums})")
        result = k.variable(f"{sums} / tl.where({total} == 0, 1, {total})")
        k.finish(part.stores, at, [k.named(result, dtype, row, column)])


def _visible(
    k: KernelBuilder, part: Attention, at: dict[Var, Index], height: int
) -> tuple[Index, Index]:
    """The range of keys that any of the rows can see."""
    length, bounds = k.index(part.key.extent), []
    for bound, extreme, neutral in ((part.start, "min", length), (part.stop, "max", "0")):
        text = f"{k.value(substitute(bound, at))} + {full((height, 1), 0, 'tl.int64')}"
        for mask in k.mask(at[part.row]):
            text = f"tl.where({mask}, {text}, {neutral})"
        inside = f"tl.maximum(tl.minimum(tl.{extreme}({text}), {length}), 0).to(INDEX)"
        bounds.append(k.let(inside, part.key.extent + 1))
    return bounds[0], bounds[1]
