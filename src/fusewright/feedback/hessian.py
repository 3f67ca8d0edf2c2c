"""The Hessian of a matmul's squared error, `H = X.T @ X` for its inputs X, and its factor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.feedback.device import Device
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F32, I32, Array
from fusewright.tensor.arrange import arange, materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import where

BLOCK = 32
"""The inputs that a blocked loop takes at a time. K must be a multiple of it."""
ROWS = 2048
DAMPING, FLOOR = 0.1, 0.3


class Factored(NamedTuple):
    """A damped Hessian with its inputs in `order`, and the upper triangle with `H = U.T @ U`."""

    order: Array
    """By rising energy. Feedback goes from the last input to the first (act-order)."""
    hessian: Memory
    triangle: Memory
    inverses: Memory
    """[K, BLOCK]: those of the transposes of the triangle's diagonal blocks."""
    pivots: Array
    """In the inputs' own order, the energy that is left of each once the others have absorbed what
    they can of its error. They are the squares of the triangle's diagonal."""


def products(device: Device, x: Memory, y: Memory, rows: Array) -> Memory:
    """`x[rows].T @ y[rows]`."""
    total = device(_zeros, "t k, t n", x, y)
    for start in range(0, len(rows), ROWS):
        some = rows[start : start + ROWS].astype(I32)
        total = device(_plus_products, "k n, t k, t n, r", total, x, y, some)
    return total


def _zeros(x: Tensor, y: Tensor) -> Tensor:
    return (arange(x.shape[1])[:, None] * arange(y.shape[1]) * 0).astype(F32)


def _plus_products(total: Tensor, x: Tensor, y: Tensor, rows: Tensor) -> Tensor:
    return total + materialize(x[Trusted(rows)].T) @ y[Trusted(rows)]


def energies(device: Device, hessian: Memory) -> Array:
    return to_numpy(device(_diagonal, "k k", hessian))


def _diagonal(hessian: Tensor) -> Tensor:
    return hessian[Trusted((arange(hessian.shape[0]),) * 2)]


def factored(device: Device, hessian: Memory, samples: float, extra: float = 0) -> Factored:
    """A blocked Cholesky factorization, in which NumPy factors only the diagonal blocks.

    Other text has other correlations, and those that few `samples` show are mostly noise. So the
    diagonal grows by `DAMPING * (1 + K / samples)` of itself. For inputs that the samples hardly
    used, it also grows by `FLOOR + extra` of its median.
    """
    own = energies(device, hessian)
    size, typical = len(own), float(np.median(own)) or float(own.mean()) or 1.0
    share = DAMPING * (1 + size / max(samples, 1))
    added = (share * own + (FLOOR + extra) * typical).astype(F32)
    order = np.argsort(own, kind="stable").astype(I32)
    damped = device(_damped, "k k, k, k", hessian, added, order)
    triangle, inverses = device.empty((size, size)), np.empty((size, BLOCK), F32)
    pivots = np.empty(size, F32)
    for start in range(0, size, BLOCK):
        block = slice(start, start + BLOCK)
        rest = _remainder(device, damped[block], triangle[:start], triangle[:start])
        lower = np.linalg.cholesky(to_numpy(rest)[:, block].astype(float))
        inverses[block], pivots[order[block]] = np.linalg.inv(lower), lower.diagonal() ** 2
        device(_product, f"=, {BLOCK} n", inverses[block], rest, out=triangle[block])
    return Factored(order, damped, triangle, device.put(inverses), pivots)


def whitened(device: Device, factor: Factored, right: Memory) -> Memory:
    """Z with `U.T @ Z = right[order]`, by forward substitution."""
    ordered, solved = device(_rows, "k n, k", right, factor.order), device.empty(right.shape)
    for start in range(0, len(factor.order), BLOCK):
        block = slice(start, start + BLOCK)
        rest = _remainder(device, ordered[block], factor.triangle[:start], solved[:start])
        device(_product, f"=, {BLOCK} n", factor.inverses[block], rest, out=solved[block])
    return solved


def _remainder(device: Device, rows: Memory, triangle: Memory, solved: Memory) -> Memory:
    """The next block of rows, less what the rows above it account for."""
    if not solved.shape[0]:
        return rows
    return device(_less_earlier, f"{BLOCK} n, b k, b n", rows, triangle, solved)


def _less_earlier(rows: Tensor, triangle: Tensor, solved: Tensor) -> Tensor:
    above = triangle[Trusted((slice(None), arange(BLOCK) + triangle.shape[0]))]
    return rows - materialize(above.T) @ solved


def _damped(hessian: Tensor, added: Tensor, order: Tensor) -> Tensor:
    own = where(order[:, None] == order, added[Trusted(order)], 0)
    return hessian[Trusted((order[:, None], order))] + own


def _rows(x: Tensor, order: Tensor) -> Tensor:
    return x[Trusted(order)]


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b
