"""`Speculator`: which sequences get a draft in the next step, from where, and how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fusewright.engine.forward import Forward
from fusewright.engine.jobs import Generation
from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.speculation.costs import Costs, Offer
from fusewright.engine.speculation.drafter import Draft, Drafter
from fusewright.engine.speculation.guesses import Guess
from fusewright.engine.speculation.lookup import Lookup
from fusewright.models.state import RECURRENT

MAX_DRAFT = 31
MAX_ROWS, MIN_SHARE = 128, 3
"""The most rows of a step with drafts. If each sequence's share of them is less, none gets any."""


class Speculation(NamedTuple):
    """Lookup, and with a `draft` that network too."""

    draft: Draft | None = None


class Speculator:
    def __init__(self, speculation: Speculation, forward: Forward):
        is_timed = not (forward.runs_ahead or forward.is_mirrored)
        self.costs, draft = Costs(forward.runs_ahead, is_timed), speculation.draft
        self.drafter = Drafter(draft, forward, self.costs) if draft else None
        self._page_size = forward.page_size if RECURRENT in forward.capacities else None
        self._lookups: dict[Generation, Lookup] = defaultdict(Lookup)

    def is_promising(self, jobs: list[Generation]) -> bool:
        """Whether drafts are worth waiting for the tokens that a device has yet to hand over."""
        looked_up, asked, _ = self._plan(jobs)
        return bool(asked or self._chosen(looked_up, jobs))

    def drafts(self, jobs: list[Generation]) -> dict[Sequence, list[int]]:
        """For a step in which these jobs decode, and nothing else runs."""
        guesses, asked, rate = self._plan(jobs)
        if self.drafter and asked:
            guesses |= self.drafter.guess(asked, rate)
        return self._chosen(guesses, jobs)

    def release(self, job: Generation) -> None:
        self._lookups.pop(job, None)
        if self.drafter:
            self.drafter.release(job)

    def start_over(self) -> None:
        if self.drafter:
            self.drafter.start_over()

    def rest(self) -> None:
        if self.drafter:
            self.drafter.rest()

    def _plan(
        self, jobs: list[Generation]
    ) -> tuple[dict[Generation, Guess], dict[Generation, int], float]:
        """Lookup's guesses, the limits of those to ask the drafter for, and the expected rate."""
        guesses, hopes, rows = {}, {}, _rows(jobs)
        share = (MAX_ROWS - rows) // len(jobs) + 1
        least = self.costs.row.value * len(jobs) / self.costs.step(rows)
        for job in jobs if share >= MIN_SHARE else ():
            if (limit := min(self._limit(job.sequence), share - 1)) < 1:
                continue
            tokens, unread = job.sequence.tokens, job.sequence.unread
            found, chances = self._lookups[job].guess(tokens, limit + unread, least)
            if found[unread:]:
                guesses[job] = Guess(found[unread:], chances[unread:])
            usual = self.drafter.acceptance(job) if self.drafter else 0
            if usual > (guesses[job].chances[0] if job in guesses else 0):
                hopes[job] = [usual**i for i in range(1, limit + 1)]
        if not (self.drafter and hopes):
            return guesses, {}, 0
        self.drafter.step.fade()
        drafting = self.drafter.token_cost(len(hopes))
        offers = [self._offer(x, chances, drafting) for x, chances in hopes.items()]
        offers += [self._offer(x, guesses[x].chances) for x in guesses if x not in hopes]
        lengths, rate = self.costs.lengths(offers, len(jobs), rows)
        return guesses, {x: len(hopes[x]) for x, n in zip(hopes, lengths, strict=False) if n}, rate

    def _chosen(
        self, guesses: Mapping[Generation, Guess], jobs: list[Generation]
    ) -> dict[Sequence, list[int]]:
        if not guesses:
            return {}
        offers = [self._offer(job, x.chances) for job, x in guesses.items()]
        lengths, _ = self.costs.lengths(offers, len(jobs), _rows(jobs))
        return {
            x.sequence: guesses[x].tokens[:n] for x, n in zip(guesses, lengths, strict=True) if n
        }

    def _offer(self, job: Generation, chances: list[float], drafting: float = 0) -> Offer:
        return Offer(chances, job.sequence.undone + 1 if self._page_size else 0, drafting)

    def _limit(self, sequence: Sequence) -> int:
        """A recurrent state's draft stays within its block, at whose end a snapshot is taken."""
        if not sequence.may_speculate:
            return 0
        in_block = -sequence.length % self._page_size if self._page_size else MAX_DRAFT
        return min(MAX_DRAFT, in_block, sequence.remaining - sequence.unread - 1)


def _rows(jobs: list[Generation]) -> int:
    return sum(1 + x.sequence.undone for x in jobs)
