"""Choosing the next token."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from fusewright.engine.batch import Prediction
from fusewright.engine.drawing import drawer
from fusewright.errors import Error
from fusewright.ir.arrays import is_torch, to_numpy
from fusewright.ir.dtypes import F32, U32, Array


def require(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= float(value) <= high:  # type: ignore[arg-type]
        what = "an integer" if kind is Integral else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise Error(f"{name} must be {what} {limits}, but got {value!r}")


def _not_finite() -> Error:
    return Error("the model's logits are not finite", hint="check its weights")


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ):
        self.temperature, self.top_k = temperature, 0 if top_k is None else top_k
        self.top_p = 1 if top_p is None else top_p
        require("temperature", temperature, Real, 0)
        require("top_k", self.top_k, Integral, 0)
        require("top_p", self.top_p, Real, 0, 1)
        require("seed", 0 if seed is None else seed, Integral, 0)
        # Each lane draws from its own generator, so that a prompt's company changes nothing.
        self._random: dict[int, Any] = defaultdict(lambda: np.random.default_rng(seed))

    def __call__(self, lanes: Sequence[int], prediction: Prediction) -> list[int]:
        if not self.temperature:
            return list(prediction.best.tolist())
        if is_torch(prediction.logits):
            return self._on_gpu(lanes, prediction.logits)
        pairs = zip(lanes, map(self.candidates, to_numpy(prediction.logits)), strict=True)
        return [
            int(self._random[lane].choice(x, p=weights / weights.sum()))
            for lane, (x, weights) in pairs
        ]

    def _on_gpu(self, lanes: Sequence[int], logits: Any) -> list[int]:
        size = logits.shape[1]
        target = str(logits.device) if logits.is_cuda else "cuda"
        draw = drawer(target, size, 0 < self.top_k < size, self.top_p < 1)
        settings = np.clip([self.temperature, min(self.top_k, size), self.top_p], 1e-30, 1e30)
        seeds = [self._random[lane].integers(1 << 32, size=2) for lane in lanes]
        tokens: list[int] = draw(logits, settings.astype(F32), np.array(seeds, U32)).tolist()
        if min(tokens) < 0:
            raise _not_finite()
        return tokens

    def candidates(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that pass top-k and then top-p, and their relative weights."""
        if not np.isfinite(logits.max()):
            raise _not_finite()
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.sort(np.argpartition(-logits, self.top_k)[: self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p == 1:
            return tokens, weights
        # Tokens under this floor cannot reach the nucleus even together, so they need no sorting.
        total = weights.sum()
        likely = np.flatnonzero(weights >= min((1 - self.top_p) * total / len(weights), 1))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * total) + 1]
        return tokens[kept], weights[kept]
