"""What steps cost, in decode steps of one row, and the drafts' lengths that follow from that.

A step of n rows takes `1 + row * (n - 1)`. Each drafted token adds a row, and is worth its chance
of acceptance. The lengths are those that give the most tokens for the time. With `row` at 0.2, one
sequence and the chances 0.9, 0.7 and 0.2, the first two tokens make 2.6 tokens in 1.4 steps. The
third would add 0.2 tokens in 0.2 steps, which is below that rate. The more sequences a step has,
the higher its rate is without any draft, so the same chances earn shorter ones, and at last none.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

ROW_ON_HOST, ROW_ON_DEVICE, MIN_ROW, MAX_ROW = 0.25, 0.03, 0.01, 0.7
EXTRA_ON_HOST, EXTRA_ON_DEVICE = 0.1, 0.25
"""What any draft adds to a step. A device then waits for the host, which is no step ahead."""
SAMPLES, STALE_STEPS, ROUNDS = 9, 8, 3


class Offer(NamedTuple):
    """One sequence's draft, of which any start may be run."""

    chances: Sequence[float]
    redone: int = 0
    """The rows that must run again if its first token is refused. KV alone needs none."""
    drafting: float = 0
    """What each token would still take to guess."""


class Estimate:
    """The median of the latest measurements, so that a pause of the machine changes nothing."""

    def __init__(self, assumed: float):
        self.value, self._latest = assumed, deque([assumed] * SAMPLES, SAMPLES)
        self._assumed, self._age = assumed, 0

    def add(self, measured: float) -> None:
        self._latest.append(measured)
        self.value, self._age = sorted(self._latest)[SAMPLES // 2], 0

    def fade(self) -> None:
        """Call it for each step. A cost that seems too high for any draft is never measured."""
        self._age += 1
        if self._age >= STALE_STEPS and self.value > self._assumed:
            self.add(self._assumed)


class Costs:
    def __init__(self, runs_ahead: bool, is_timed: bool):
        """Unless `is_timed`, it looks at no clock, so that every rank plans the same steps."""
        self.row = Estimate(ROW_ON_DEVICE if runs_ahead else ROW_ON_HOST)
        self._extra = EXTRA_ON_DEVICE if runs_ahead else EXTRA_ON_HOST
        self._is_timed, self._latest = is_timed, (0, 0.0)

    def step(self, rows: int) -> float:
        return 1 + self.row.value * (rows - 1)

    def note(self, rows: int, seconds: float) -> None:
        """Takes a decode step's time. Only neighbours are compared, as the context grows."""
        if not self._is_timed or seconds <= 0:
            return
        (few, short), (many, long) = sorted([self._latest, (rows, seconds)])
        self._latest = rows, seconds
        self.row.fade()
        if few and 2 * many >= 3 * few:
            spread = short * (many - 1) - long * (few - 1)
            row = (long - short) / spread if spread > 0 else MAX_ROW
            self.row.add(min(max(row, MIN_ROW), MAX_ROW))

    def in_steps(self, seconds: float) -> float | None:
        rows, latest = self._latest
        return seconds / latest * self.step(rows) if rows else None

    def lengths(
        self, offers: Sequence[Offer], sequences: int, rows: int
    ) -> tuple[list[int], float]:
        """The length of each draft in a step that has `rows` anyway, and its tokens for the time.

        A ratio is maximized by Dinkelbach's method: each draft gets the length that gains most
        over the rate so far, which gives a better rate.
        """
        best, rate = [0] * len(offers), sequences / self.step(rows)
        for _ in range(ROUNDS if offers else 0):
            lengths, gains, times = zip(*(self._best(x, rate) for x in offers), strict=True)
            better = (sequences + sum(gains)) / (self.step(rows) + self._extra + sum(times))
            if better <= rate:
                break
            best, rate = [*lengths], better
        return best, rate

    def _best(self, offer: Offer, rate: float) -> tuple[int, float, float]:
        """A length, the tokens that it is expected to add, and its time."""
        best, gain, time, before = (0, 0.0, 0.0), 0.0, 0.0, 1.0
        for i, chance in enumerate(offer.chances):
            again = (before - chance) * (offer.redone + i) if offer.redone else 0
            gain, time = gain + chance, time + self.row.value * (1 + again) + offer.drafting
            if gain - rate * time > best[1] - rate * best[2]:
                best = i + 1, gain, time
            before = chance
        return best
