"""Spends a budget of bytes on the arrays where they lower the KL divergence most.

An array's divergence is taken to follow its format's squared error, and those of all arrays to add
up. Every array starts in its smallest format. The upgrade that gains most for each byte is then
made again and again, for as long as one fits.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping

from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.gguf_file import ALIGNMENT
from fusewright.formats.define import Format, format_named

ERRORS = {"Q2_K": 7.3e-2, "Q3_K": 2.2e-2, "IQ4_XS": 5.6e-3, "IQ4_NL": 5.5e-3, "Q4_0": 6.6e-3}
ERRORS |= {"Q4_K": 4.9e-3, "Q5_0": 1.6e-3, "Q5_K": 1.2e-3, "Q5_1": 1.15e-3, "Q6_K": 3e-4}
ERRORS |= {"Q8_0": 2.9e-5}
"""The formats to choose from, each with its mean squared error on values of the variance 1."""
PROBE = format_named("Q4_0")
"""The format in which sensitivities are measured."""


def nbytes(shape: Shape, format: Format) -> int:
    size = math.prod(shape) // (format.values_per_block or 1) * format.block_bytes
    return size + -size % ALIGNMENT


def choices(shape: Shape) -> list[Format]:
    """The formats whose blocks divide a matrix's inputs, from the smallest and then the best."""
    fitting = (x for x in map(format_named, ERRORS) if not shape[-1] % (x.values_per_block or 1))
    return sorted(fitting, key=lambda x: (nbytes(shape, x), ERRORS[x.name]))


def spent(
    spare: int, shapes: Mapping[str, Shape], sensitivities: Mapping[str, float]
) -> dict[str, Format]:
    """A format for each array. Together they take at most `spare` bytes more than the smallest."""
    chosen = {name: choices(shape)[0] for name, shape in shapes.items()}

    def best_upgrade(name: str) -> list[tuple[float, str, int, str]]:
        own, shape, found = chosen[name], shapes[name], []
        for other in choices(shape):
            cost, gain = (
                nbytes(shape, other) - nbytes(shape, own),
                ERRORS[own.name] - ERRORS[other.name],
            )
            if 0 < cost <= spare and gain > 0:
                found.append(
                    (-max(sensitivities[name], 1e-12) * gain / cost, name, cost, other.name)
                )
        return sorted(found)[:1]

    waiting = sorted(x for name in shapes for x in best_upgrade(name))
    while waiting:
        _, name, cost, format = heapq.heappop(waiting)
        if cost <= spare:
            spare, chosen[name] = spare - cost, format_named(format)
        for each in best_upgrade(name):
            heapq.heappush(waiting, each)
    return chosen
