"""Error feedback: each weight is rounded so as to make up for those that were rounded before it.

With the errors `E = W - quantized`, as [K, N], a matmul's squared error is `|X @ E|^2 = |U @ E|^2`,
where U is the Hessian's upper triangle. Row k of `U @ E` involves only the inputs from k on. So,
going from the last input to the first, each is rounded from the value that would make its row zero.
If two inputs are always equal, weights of 0.4 and 0.4 round to 0 and then, from 0.8, to 1. This is
GPTQ, in the form that needs no inverse (LDLQ). Scales are fixed first, so the format stays plain.

Sweeps of coordinate descent follow, in which each input is rounded again with all the others held.
Such a sweep is the same loop, with H in place of U.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.feedback.codes import Codes
from fusewright.feedback.device import Device
from fusewright.feedback.hessian import BLOCK, Factored
from fusewright.formats.search import Levels, inverse
from fusewright.ir.dtypes import F32, I32
from fusewright.tensor.arrange import arange, materialize, zeros, zeros_like
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import minimum, where
from fusewright.tensor.scan import scan

DESCENTS = 1


def with_feedback(
    device: Device, codes: Codes, weight: Memory, factor: Factored, drift: Memory | None = None
) -> tuple[Memory, ...]:
    """The format's arrays for a float32 weight [N, K]. The factor's K is padded to whole blocks.

    With a `drift` Z, as [K, N] in the factor's order, it minimizes `|U @ E + Z|^2`. That makes up
    for an error that the matmul's result already has.
    """
    depth, block = weight.shape[1], codes.format.values_per_block
    matrix = vector = transposed = packed = "="
    if block and not block % BLOCK:  # One kernel then serves all shapes.
        vector, packed = f"k*{block}", f"n bytes*{codes.size}"
        matrix, transposed = f"n {vector}", f"{vector} n"
    parts = device(_encoded, f"{matrix}, {vector}", weight, factor.pivots[:depth], codes=codes)
    packed = ", ".join([packed] * len(parts))
    order = device.put(factor.order)
    grid = device(_grid, f"{matrix}, {vector}, {packed}", weight, order, *parts, codes=codes)
    errors = device(zeros_like, "k n", grid[0])
    if drift is None:
        drift = slope = device(zeros_like, "k n", errors)
    else:
        slope = device(_slope, "k k, k n", factor.triangle, drift)
    _sweep(device, codes.levels, factor.triangle, drift, grid, errors, is_triangle=True)
    for _ in range(DESCENTS):
        _sweep(device, codes.levels, factor.hessian, slope, grid, errors, is_triangle=False)
    chosen = device(_levels, "k n, k n, k n", *grid, errors, levels=codes.levels)
    places = np.argsort(factor.order)[:depth].astype(I32)
    shapes = f"{transposed}, {vector}, {packed}"
    return tuple(device(_replaced, shapes, chosen, places, *parts, codes=codes))


def _encoded(weight: Tensor, pivots: Tensor, codes: Codes) -> tuple[Tensor, ...]:
    return codes.format.encode(weight.T, pivots / pivots.mean())


def _grid(weight: Tensor, order: Tensor, *parts: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
    """Both [K, N] in `order`: how far each weight lies from its first level, and its step."""
    first, last = (materialize(codes.decoded(parts, x).astype(F32).T) for x in (0, -1))
    places = Trusted((slice(None), minimum(order, weight.shape[1] - 1)))
    offsets, spans = (
        where(order < weight.shape[1], (x - first)[places], 0) for x in (weight, last)
    )
    return offsets.T, spans.T / codes.levels.values[-1]


def _sweep(
    device: Device,
    levels: Levels,
    matrix: Memory,
    constant: Memory,
    grid: Sequence[Memory],
    errors: Memory,
    is_triangle: bool,
) -> None:
    """Rounds each input so that its row of `matrix @ errors + constant` comes nearest to zero.

    A GEMM gives a block's rows as they are. A scan then rounds its inputs, and keeps those current.
    """
    rows = f"{BLOCK} n"
    shapes = f"{BLOCK} k, r n, =, {rows}, {rows}, {rows}, {rows}"
    for start in reversed(range(0, errors.shape[0], BLOCK)):
        block = slice(start, start + BLOCK)
        own = (x[block] for x in (constant, *grid, errors))
        at = np.arange(start, start + BLOCK, dtype=I32)
        later = errors[start:] if is_triangle else errors
        device(_block, shapes, matrix[block], later, at, *own, out=errors[block], levels=levels)


def _block(matrix: Tensor, errors: Tensor, at: Tensor, *own: Tensor, levels: Levels) -> Tensor:
    constant, offsets, steps, before = own
    inner, numbers = matrix[Trusted((slice(None), at))], arange(BLOCK)

    def step(changes: Tensor, row: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        number, couplings, pivot, total, offset, size, error = row
        wanted = offset - error + (total + (couplings[:, None] * changes).sum(0)) / pivot
        new = offset - levels.nearest(wanted * inverse(size)) * size
        return where(numbers[:, None] == number, new - error, changes), new

    last = arange(errors.shape[0]) + (matrix.shape[1] - errors.shape[0])
    totals = matrix[Trusted((slice(None), last))] @ errors + constant
    pivots = inner[numbers, numbers]
    rows = numbers, inner, pivots, totals, offsets, steps, before
    rounded: Tensor = scan(step, zeros(before.shape, F32), rows, reverse=True)[1]
    return rounded


def _slope(triangle: Tensor, drift: Tensor) -> Tensor:
    return materialize(triangle.T) @ drift


def _levels(offsets: Tensor, steps: Tensor, errors: Tensor, levels: Levels) -> Tensor:
    return levels.code((offsets - errors) * inverse(steps))


def _replaced(levels: Tensor, places: Tensor, *parts: Tensor, codes: Codes) -> tuple[Tensor, ...]:
    return codes.replaced(parts, materialize(levels[Trusted(places)].T))
