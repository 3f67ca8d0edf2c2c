"""Tensor code that searches for the scales with which a group of values rounds best.

The usual scale maps the greatest magnitude to the last level. A slightly different one often puts
the other values nearer to levels. With the levels -2 to 1, the values [-2, 0.5, 0.6] round to
[-2, 0, 1] at the scale 1, and the squared error is 0.41. At the scale 0.9 they round to [-2, 1, 1],
for which least squares gives the scale 0.85 and the error 0.28. So each search tries some scales
near the usual one, refits each to the codes that it gives, and keeps the best.

Groups lie along the last axis. `weights` says how much each value's squared error counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusewright.ir.dtypes import F16, F32, I32
from fusewright.tensor import pointwise as fn
from fusewright.tensor.arrange import asarray, materialize, take_along_axis
from fusewright.tensor.core import Tensor

TRIALS = 16
"""The scales that a search tries for each group."""
_NEIGHBOURS = np.array([0, -1, 1], F32)


class Levels(NamedTuple):
    """The numbers that codes stand for, in rising order."""

    values: Sequence[float]

    def nearest(self, x: Tensor) -> Tensor:
        if self._is_even:
            return fn.round(fn.clip(x, self.values[0], self.values[-1]))
        found = asarray(np.float32(self.values[0]))
        for below, above in pairwise(self.values):
            found = fn.where(x > (below + above) / 2, float(above), found)
        return found

    def code(self, x: Tensor) -> Tensor:
        """The position of the nearest level. It is stored, since packing reads it many times."""
        if self._is_even:
            return materialize((self.nearest(x) - self.values[0]).astype(I32))
        steps = [(x > (a + b) / 2).astype(I32) for a, b in pairwise(self.values)]
        return materialize(sum(steps[1:], steps[0]))

    @property
    def _is_even(self) -> bool:
        return all(above - below == 1 for below, above in pairwise(self.values))


def inverse(scale: Tensor) -> Tensor:
    """0 for a scale that is nearly 0, as a dead neuron's are. Its inverse could overflow."""
    return fn.where(abs(scale) < 2.0**-100, 0, 1 / scale)


def stored(scale: Tensor) -> Tensor:
    """A scale as float16 holds it."""
    return materialize(fn.round_to(scale, F16).astype(F32))


def emphasis(values: Tensor, importance: Tensor | None) -> Tensor:
    """The `weights` of a search. Where nothing is known of the inputs, large values count more."""
    if importance is not None:
        return importance
    return abs(values) + fn.sqrt((values * values).mean(-1, keepdims=True))


def signed_peak(x: Tensor) -> Tensor:
    high, low = x.max(-1, keepdims=True), x.min(-1, keepdims=True)
    return fn.where(high > -low, high, low)


def best_scale(values: Tensor, weights: Tensor, levels: Levels, is_signed: bool = True) -> Tensor:
    """[..., 1]: the best fit `scale * level`. If `is_signed`, it has any sign."""
    first, second, *_, last = levels.values
    reach = min((second - first) * 1.1, -first / 4)
    if is_signed:  # The peak lands near the first level, which is the larger, or near the last.
        near_first = first + np.linspace(-1, 1, TRIALS - TRIALS // 4) * reach
        targets = np.r_[near_first, last + np.linspace(-0.4, 0.8, TRIALS // 4) * reach]
        peak = signed_peak(values)
    else:
        targets = last + np.linspace(-0.5, 1.5, TRIALS) * reach
        peak = abs(values).max(-1, keepdims=True)
    x, w = values[..., None, :], weights[..., None, :]
    codes = levels.nearest(x * (inverse(peak) * targets.astype(F32))[..., None])
    dots, squares = (w * x * codes).sum(-1), (w * codes * codes).sum(-1)
    scales = dots * inverse(squares)
    return _at_least(-scales * dots, scales)[0]


def best_range(values: Tensor, weights: Tensor, top: int, has_zero: bool) -> tuple[Tensor, Tensor]:
    """Both [..., 1]: the fit `scale * code + least`, for codes from 0 to `top`.

    If the range `has_zero`, `least` is not positive.
    """
    low, high = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
    low = fn.minimum(low, 0) if has_zero else low
    # Each end of the range moves by a part of a step. Without the widest, trials fill vectors.
    ends = np.linspace(-0.45, 0.6, 5, dtype=F32)
    below, above = np.repeat(ends, len(ends))[1:], np.tile(ends, len(ends))[1:]
    gains = inverse(high - low) * (top + below + above)
    x, w = (values - low)[..., None, :], weights[..., None, :]
    codes = fn.round(fn.clip(x * gains[..., None] - below[:, None], 0, top))
    total, sum_x = w.sum(-1), (w * x).sum(-1)
    sum_c, sum_cc, sum_cx = (
        (w * codes).sum(-1),
        (w * codes * codes).sum(-1),
        (w * codes * x).sum(-1),
    )
    spread = total * sum_cc - sum_c * sum_c
    is_flat = spread <= 1e-5 * total * sum_cc
    scales = fn.where(is_flat, (high - low) / top, (total * sum_cx - sum_c * sum_x) / spread)
    shifts = (sum_x - scales * sum_c) * inverse(total)
    if has_zero:
        shifts = fn.minimum(shifts, -low)
        scales = fn.where(is_flat, scales, (sum_cx - shifts * sum_c) * inverse(sum_cc))
    errors = scales * (scales * sum_cc + 2 * (shifts * sum_c - sum_cx))
    scale, shift = _at_least(errors + shifts * (shifts * total - 2 * sum_x), scales, shifts)
    return scale, shift + low


def two_level_scales(
    values: Tensor, weights: Tensor, levels: Levels, most: int
) -> tuple[Tensor, Tensor]:
    """For [..., groups, size]: one float16 scale, and each group's integer factor for it.

    A factor lies from `-most` to `most - 1`. The nearest to the group's own scale may round the
    values worse than its neighbour does, so all three are tried.
    """
    own = best_scale(values, weights, levels)[..., 0]
    scale = _stored_unit(signed_peak(own) / -most)
    factors = fn.clip(fn.round(own * inverse(scale))[..., None] + _NEIGHBOURS, -most, most - 1)
    x, steps = values[..., None, :], (factors * scale[..., None])[..., None]
    errors = x - levels.nearest(x * materialize(inverse(steps))) * steps
    return scale, _at_least(_squared(errors, weights), factors)[0]


def two_level_ranges(
    values: Tensor, weights: Tensor, top: int, most: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for `scale * factor * code - least * its factor`, with factors from 0 to `most`."""
    own, low = (x[..., 0] for x in best_range(values, weights, top, True))
    scale, least = (
        _stored_unit(fn.maximum(x.max(-1, keepdims=True), 0) / most) for x in (own, -low)
    )
    ups, downs = (
        fn.clip(fn.round(x * inverse(unit))[..., None] + near, 0, most)
        for x, unit, near in [
            (own, scale, np.repeat(_NEIGHBOURS, 3)),
            (-low, least, np.tile(_NEIGHBOURS, 3)),
        ]
    )
    steps = (ups * scale[..., None])[..., None]
    x = values[..., None, :] + (downs * least[..., None])[..., None]
    errors = x - fn.round(fn.clip(x * materialize(inverse(steps)), 0, top)) * steps
    up, down = _at_least(_squared(errors, weights), ups, downs)
    return scale, least, up, down


def _stored_unit(scale: Tensor) -> Tensor:
    """A subnormal one is rounded away from zero, or else the factors could not make up for it."""
    return stored(scale + fn.sign(scale) * 2.0**-25)


def _squared(errors: Tensor, weights: Tensor) -> Tensor:
    return materialize((weights[..., None, :] * errors * errors).sum(-1))


def _at_least(errors: Tensor, *trials: Tensor) -> list[Tensor]:
    """Of each [..., trials], the one with the least error, as [..., 1]."""
    best = errors.argmin(-1, keepdims=True)
    return [materialize(take_along_axis(x, best)) for x in trials]
