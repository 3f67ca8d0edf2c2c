"""One sequence in progress: its KV cache, and the calls that extend it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.driver.executable import Executable
from fusewright.driver.report import Report
from fusewright.errors import Error
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import I32, Array
from fusewright.tensor.trace import spec

CHUNK = 512
"""Prompts run so many tokens at a time, which bounds the temporaries."""


class Prediction(NamedTuple):
    """On the target, until the sampler asks for one or the other."""

    logits: Memory
    best: Memory


def _cache_specs(
    executable: Executable, slots: int
) -> list[tuple[list[int], np.dtype[np.generic]]]:
    layers = executable._plan.signature.parameters[3:]
    return [([size.constant or slots for size in x.shape], x.dtype) for x in layers]


def explain(executable: Executable, slots: int, count: int) -> Report:
    rows, cache = spec([min(count, CHUNK)], I32), _cache_specs(executable, slots)
    return executable.explain(rows, rows, spec([1], I32), *(spec(*x) for x in cache))


def _step_inputs(token: int, position: int) -> Array:
    """One array, for one copy to the target. Each row stays aligned, as kernels are built for."""
    return np.array([[token] * 4, [position] * 4, [0] * 4], I32)


class Sequence:
    def __init__(self, executable: Executable, slots: int):
        self._executable, self._backend = executable, executable._backend
        try:
            self._cache = [self._backend.empty(*x) for x in _cache_specs(executable, slots)]
        except (MemoryError, RuntimeError):
            hint = "choose a smaller max_seq_len"
            raise Error(f"a KV cache of {slots} tokens does not fit in memory", hint=hint) from None
        self.length = 0

    def prefill(self, tokens: Array) -> Prediction:
        """Add `tokens`, and predict the next."""
        for start in range(0, len(tokens), CHUNK):
            prediction = self._extend(tokens[start : start + CHUNK], slice(-1, None))
        return prediction

    def logits(self, tokens: Array) -> Array:
        """Add `tokens`, and give the logits that follow each."""
        chunks = (tokens[start : start + CHUNK] for start in range(0, len(tokens), CHUNK))
        return np.concatenate([to_numpy(self._extend(x, slice(None)).logits) for x in chunks])

    def decode(self, token: int) -> Prediction:
        """Like `prefill` for one token, but replayed. The next call overwrites the prediction."""
        inputs, replay, prediction = self._recorded
        self._backend.assign(inputs, _step_inputs(token, self.length))
        replay()
        self.length += 1
        return prediction

    def _extend(self, tokens: Array, wanted: slice) -> Prediction:
        rows = np.arange(len(tokens), dtype=I32)
        inputs = map(self._backend.copy, (tokens, self.length + rows, rows[wanted]))
        logits, best, *_ = self._executable(*inputs, *self._cache)
        self.length += len(tokens)
        return Prediction(logits, best)

    @cached_property
    def _recorded(self) -> tuple[Memory, Callable[[], None], Prediction]:
        # Recording may run the step, so it points at the slot that is about to be written.
        inputs = self._backend.copy(_step_inputs(0, self.length))
        replay, results = self._executable._record(*inputs[:, :1], *self._cache)
        return inputs, replay, Prediction(*results[:2])
