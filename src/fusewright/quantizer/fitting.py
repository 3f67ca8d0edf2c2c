"""Quantizes a site's matrices with error feedback, and corrects for the layers before them.

The matrices see the inputs X' of the quantized model, where the float model had X. Part of the
drift `(X - X') @ W.T` of their results can be predicted from X', and so taken back by changing W.
A matrix that adds to the residual does the same for the residual's drift. Such a regression also
fits noise. So it is made for each half of the text, and each of its rows is kept only as far as the
halves agree: if their sum has 4 times the energy of their difference, 3/4 of it is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.feedback.codes import block_codes
from fusewright.feedback.device import Device
from fusewright.feedback.hessian import Factored, products, whitened
from fusewright.feedback.rounding import with_feedback
from fusewright.formats.define import Format
from fusewright.formats.search import inverse
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import I32, Array
from fusewright.quantizer.stages import Stream
from fusewright.quantizer.statistics import of_each_expert, pooled, rows_of
from fusewright.quantizer.traced import Site, TracedModel
from fusewright.quantizer.weights import Weights
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import maximum

TIED_DAMPING = 0.3
"""A tied head is also the embedding, for which an error counts alike in every direction."""
Drift: TypeAlias = Callable[[Memory, slice], Memory | None]
"""From some rows of a matrix, and their range, to the drift that `with_feedback` takes."""


class Fitter:
    def __init__(
        self, device: Device, model: TracedModel, weights: Weights, formats: Mapping[str, Format]
    ):
        self._device, self._model, self._weights, self._formats = device, model, weights, formats

    def blocks(self, site: Site, stream: Stream, exact: Stream | None) -> dict[str, Array]:
        """Those of each matrix. Given the float model's stream, they correct for drift."""
        matrices = {name: self._weights.floats(name) for name in site.names}
        if site.experts:
            return self._of_experts(site, stream, matrices)
        is_tied = self._model.ends.get("embedding") in site.names
        factor = pooled(self._device, site, stream, TIED_DAMPING * is_tied)
        drift = self._drift(site, factor, stream, exact) if exact and not is_tied else _no_drift
        return {name: self._rounded(name, x, factor, drift) for name, x in matrices.items()}

    def _of_experts(
        self, site: Site, stream: Stream, stacks: Mapping[str, Memory]
    ) -> dict[str, Array]:
        """An expert has too few tokens for a correction."""
        found: dict[str, list[Array]] = {name: [] for name in stacks}
        count = stacks[site.names[0]].shape[0]
        for i, factor in enumerate(of_each_expert(self._device, site, stream, count)):
            for name, stack in stacks.items():
                found[name].append(self._rounded(name, stack[i], factor, _no_drift))
        return {name: np.stack(x) for name, x in found.items()}

    def _rounded(self, name: str, matrix: Memory, factor: Factored, drift: Drift) -> Array:
        codes = block_codes(self._formats[name])
        each = (
            with_feedback(self._device, codes, matrix[rows], factor, drift(matrix[rows], rows))[0]
            for rows in self._weights.chunks(matrix)
        )
        return np.concatenate([*map(to_numpy, each)])

    def _drift(self, site: Site, factor: Factored, stream: Stream, exact: Stream) -> Drift:
        device, x = self._device, rows_of(stream, site.x)
        gaps = device(_difference, "t k, t k", rows_of(exact, site.x), x)

        def regressed(y: Memory) -> list[Memory]:
            halves = np.array_split(np.arange(x.shape[0]), 2)
            return [whitened(device, factor, products(device, x, y, rows)) for rows in halves]

        residual = self._model.uses.residuals.get(site.products[0].result)
        if not residual or not residual.gain:
            halves = regressed(gaps)  # With many outputs, it is cheaper to multiply by W last.
            return lambda matrix, _: device(_times_agreed, "k k, k k, n k", *halves, matrix)
        residuals = exact.values[residual.x], stream.values[residual.x]

        def with_residual(matrix: Memory, rows: slice) -> Memory:
            at, shapes = np.arange(rows.start, rows.stop, dtype=I32), "t k, n k, t h, t h, n"
            y = device(_results_gap, shapes, gaps, matrix, *residuals, at, gain=residual.gain)
            return device(_agreed, "k n, k n", *regressed(y))

        return with_residual


def _no_drift(matrix: Memory, rows: slice) -> None:
    return None


def _difference(a: Tensor, b: Tensor) -> Tensor:
    return a - b


def _results_gap(
    gaps: Tensor, matrix: Tensor, exact: Tensor, own: Tensor, at: Tensor, gain: float
) -> Tensor:
    return gaps @ matrix.T + (exact - own)[Trusted((slice(None), at))] / gain


def _times_agreed(first: Tensor, second: Tensor, matrix: Tensor) -> Tensor:
    return _agreed(materialize(first @ matrix.T), materialize(second @ matrix.T))


def _agreed(first: Tensor, second: Tensor) -> Tensor:
    signal, noise = ((x * x).sum(-1, keepdims=True) for x in (first + second, first - second))
    return (first + second) * maximum(1 - noise * inverse(signal), 0)
