"""`Sampler`, which chooses a token for each row of a step, on the host or on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.backends.interface import Asynchronous, Backend, Fetch, Memory
from fusewright.engine.sampling import host
from fusewright.engine.sampling.device import DeviceSampler
from fusewright.engine.sampling.rows import NOT_FINITE, Row
from fusewright.engine.sampling.settings import MAX_LOGPROBS
from fusewright.errors import Error
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F32, I32, Array


class Choice(NamedTuple):
    token: int
    logprob: float | None = None
    """Of the raw logits, if the row asked for it."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens and their log-probabilities, from the likeliest down."""


class Sampled(NamedTuple):
    """The outcome of a step, which a device may still be working on."""

    tokens: Memory | None
    """On a device, int32 [n] to feed the next step. Even a row that failed has a valid id."""
    read: Callable[[], list[Choice | Error]]
    """Waits for each row's choice, or for the reason that it has none."""
    follow: Callable[[], object] = lambda: None
    """As `Fetch.follow`."""


class Sampler:
    """A model has one, and one thread uses it at a time."""

    def __init__(
        self,
        backend: Backend,
        vocabulary: int,
        active: int | None,
        broadcast: Callable[[Memory], None] | None = None,
    ):
        """Tokens from `active` on are padding. `broadcast` overwrites int32s with rank 0's."""
        self._backend, self._broadcast = backend, broadcast
        self._active = min(active or vocabulary, vocabulary)
        self._fetch = backend.fetch if isinstance(backend, Asynchronous) else None
        self._device = DeviceSampler(backend, vocabulary, self._active, broadcast)

    def sample(self, logits: Memory, best: Memory, rows: Sequence[Row]) -> Sampled:
        """Draws from float32 [n, vocabulary], whose arg-max is `best`. Further rows are padding.

        It never waits for a device, and both arrays may be overwritten by work queued after it.
        """
        if self._fetch:
            return self._on_device(logits, best, [*rows], self._fetch)
        choices = self._on_host(logits, best, rows)
        return Sampled(None, lambda: choices)

    def in_turn(self, logits: Memory, best: Memory, row: Row) -> Iterator[Choice | Error]:
        """One row's choices from each of several logits, as if each had a step of its own.

        The row must accept a choice before the next is taken, and rewind after the last. A device
        draws all at once if none depends on those before it.
        """
        is_free = self._fetch and row.can_run_ahead and not row.settings.penalties
        size = logits.shape[0] if is_free else 1
        for i in range(0, logits.shape[0], size):
            yield from self.sample(logits[i : i + size], best[i : i + size], [row] * size).read()

    def release(self, row: Row) -> None:
        """Frees what a row holds on the device. It may come back, with no draw outstanding."""
        self._device.counts.release(row)

    def _on_host(self, logits: Memory, best: Memory, rows: Sequence[Row]) -> list[Choice | Error]:
        if not all(row.is_plain and row.settings.logprobs is None for row in rows):
            logits = to_numpy(logits)[:, : self._active]
        tokens = []
        for i, (row, token) in enumerate(zip(rows, best.tolist(), strict=False)):
            draw = row.draw()
            # An arg-max takes NaN for the greatest, so one logit speaks for its row.
            if not math.isfinite(to_numpy(logits[i, token : token + 1])[0]):
                token = NOT_FINITE
            elif not row.is_plain:
                token = host.choose(logits[i], row, draw)
            tokens.append(token)
        if self._broadcast:
            self._broadcast(placed := self._backend.copy(np.array(tokens, I32)))
            tokens = to_numpy(placed).tolist()
        choices: list[Choice | Error] = []
        for i, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            if token < 0:
                choices.append(row.error(token))
            elif (count := row.settings.logprobs) is None:
                choices.append(Choice(token))
            else:
                choices.append(Choice(token, *host.log_probabilities(logits[i], token, count)))
        return choices

    def _on_device(
        self, logits: Memory, best: Memory, rows: list[Row], fetch: Callable[[Memory], Fetch]
    ) -> Sampled:
        size, choices = logits.shape[0], self._device.choose(logits, best, rows)
        tokens, fetches = choices[:size], [fetch(choices)]
        if any(row.settings.logprobs is not None for row in rows):
            fetches.append(fetch(self._device.logprobs(logits, tokens)))

        def read() -> list[Choice | Error]:
            reports = np.array(fetches[1].read() if fetches[1:] else [], I32)
            each = reports.reshape(size, len(reports) // size)
            return [*map(_choice, rows, fetches[0].read()[size:], each)]

        return Sampled(tokens, read, fetches[-1].follow)


def _choice(row: Row, token: int, report: Array) -> Choice | Error:
    """`report` is the row's part of what `programs.compile_logprobs` gives, if it asked."""
    if token < 0:
        return row.error(token)
    if (count := row.settings.logprobs) is None:
        return Choice(token)
    *values, own = report[MAX_LOGPROBS:].view(F32).tolist()
    top = zip(report[:count].tolist(), values, strict=False)
    return Choice(token, own, tuple(pair for pair in top if pair[1] > -math.inf))
