"""Continuing several prompts in step with each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence

from fusewright.engine.batch import Batch, Prediction
from fusewright.engine.sampling import Sampler


class Decoding:
    """Each lane's tokens are a stream. Reading one that has run dry advances all that are live."""

    def __init__(
        self,
        batch: Batch,
        prompts: Sequence[list[int]],
        limit: int,
        sampler: Sampler,
        ends: Collection[int],
    ):
        self._batch, self._sampler, self._ends = batch, sampler, ends
        self._made: list[deque[int]] = [deque() for _ in prompts]
        # The last token needs no slot, so even a prompt that fills the cache gets one.
        self._left = [min(limit, max(batch.slots - len(prompt), 1)) for prompt in prompts]
        self._live: dict[int, int] = {}
        for lane, prompt in enumerate(prompts if limit else ()):
            self._choose([lane], batch.prefill(lane, prompt[len(batch.tokens[lane]) :]))

    def tokens(self, lane: int) -> Iterator[int]:
        while self._made[lane] or lane in self._live:
            if self._made[lane]:
                yield self._made[lane].popleft()
            else:
                live, self._live = self._live, {}
                self._choose([*live], self._batch.decode(live))

    def retire(self, lane: int) -> None:
        self._live.pop(lane, None)

    def _choose(self, lanes: list[int], prediction: Prediction) -> None:
        for lane, token in zip(lanes, self._sampler(lanes, prediction), strict=True):
            if token not in self._ends:
                self._made[lane].append(token)
                self._left[lane] -= 1
                if self._left[lane]:
                    self._live[lane] = token
