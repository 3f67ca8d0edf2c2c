"""Guesses with a second network: a draft model, or the model's own multi-token head.

It has pages and a prefix cache of its own, in which a *follower* trails each sequence. A follower
catches up only when a draft is wanted, so the network costs nothing while drafts have no length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from fusewright.engine.forward import Forward, Span
from fusewright.engine.jobs import Generation
from fusewright.engine.paging.pool import Size, common_length
from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.sampling.rows import Row
from fusewright.engine.sampling.sampler import Choice, Sampler
from fusewright.engine.speculation.costs import Costs, Estimate
from fusewright.engine.speculation.guesses import Calibration, Guess
from fusewright.engine.store import Shrunk, Store
from fusewright.models.state import FULL, KEPT

USUAL_ACCEPTANCE, MEMORY, RECOVERY = 0.75, 24, 200
"""A mean covers about MEMORY tokens. With no drafts, it returns to the usual in RECOVERY steps."""
ODDS_AT_HALF, ODDS_PER_LOGIT, MAX_CONFIDENCE = 0.5, 0.75, 0.999
"""The log-odds of acceptance are linear in those that the network gives its own token."""
STREAMED_SHARE = 8
"""While a stream decodes, followers catch up by one part in so many of a chunk for each step."""


class Draft(NamedTuple):
    """A compiled network that guesses."""

    new_forward: Callable[[Forward], Forward]
    """From the model's own."""
    vocabulary: int
    active_vocabulary: int
    max_seq_len: int
    pools: Mapping[str, Size]
    is_head: bool
    """A multi-token head lacks a sequence's first token, and reads the model's hidden states."""


@dataclass(eq=False)
class _Follower:
    sequence: Sequence
    row: Row
    calibration: Calibration = field(default_factory=Calibration)
    acceptance: float = USUAL_ACCEPTANCE
    guess: Guess = field(default_factory=lambda: Guess([], []))


class Drafter:
    def __init__(self, draft: Draft, model: Forward, costs: Costs):
        self._draft, self._costs = draft, costs
        self._forward = forward = draft.new_forward(model)
        self._store = Store(forward, draft.pools)
        self._sampler = Sampler(forward.backend, draft.vocabulary, draft.active_vocabulary)
        self.step = Estimate(forward.weight_bytes / max(model.weight_bytes, 1))
        """The time of its step, as a share of the model's."""
        self._followers: dict[Generation, _Follower] = {}

    def acceptance(self, job: Generation) -> float:
        """The share of its latest guesses for a job that were right. Each call lets that fade."""
        if job.sequence.length >= self._draft.max_seq_len:
            return 0
        if not (follower := self._followers.get(job)):
            return USUAL_ACCEPTANCE
        follower.acceptance += (USUAL_ACCEPTANCE - follower.acceptance) / RECOVERY
        return follower.acceptance

    def token_cost(self, sequences: int) -> float:
        return self.step.value * self._costs.step(sequences) / sequences

    def guess(self, limits: Mapping[Generation, int], rate: float) -> dict[Generation, Guess]:
        """Each guess goes on up to its limit, while another token should beat `rate`."""
        cache, going = self._store.cache, self._catch_up([*limits])
        guesses = {job: x.guess for job, x in going.items()}
        while going:
            least = rate * (self._costs.row.value + self.token_cost(len(going)))
            spans = {}
            for job, x in going.items():
                (tokens, chances), start = x.guess, x.sequence.computed
                has_room = len(tokens) < limits[job] and start < self._draft.max_seq_len
                is_worth = has_room and chances[-1] * x.acceptance > least
                if is_worth and cache.extend_draft(x.sequence, x.sequence.length, start + 1):
                    spans[job] = Span(tokens[-1:], start, x.sequence.pages, is_decoding=True)
            going = self._run(spans)
        return guesses if cache is self._store.cache else {}

    def release(self, job: Generation) -> None:
        if follower := self._followers.pop(job, None):
            self._sampler.release(follower.row)
            if follower.sequence.pages:
                self._store.cache.release(follower.sequence)

    def start_over(self) -> None:
        for follower in self._followers.values():
            self._sampler.release(follower.row)
        self._followers = {}
        self._store.start_over()

    def rest(self) -> None:
        self._store.rest()

    def _catch_up(self, jobs: list[Generation]) -> dict[Generation, _Follower]:
        """One step of the tokens that followers lack. Gives those that then have a first guess."""
        cache, room, spans = self._store.cache, self._forward.backend.prefill_chunk, {}
        room //= STREAMED_SHARE if any(x.sequence.is_streamed for x in jobs) else 1
        followers = {job: self._updated(job) for job in jobs}
        for job in sorted(jobs, key=lambda x: x.sequence.length - followers[x].sequence.computed):
            if not (own := followers[job].sequence).pages:
                own.cuts = cache.snapshot_cuts(own)
                if room < 1 or not cache.admit(own, 0):
                    continue
            start = own.computed
            cut = next((x for x in own.cuts if x > start), own.length)
            if (end := min(cut, start + max(room, 1), cache.reach(own))) > start:
                cache.extend(own, end)
                tokens, wanted = own.tokens[start:end], int(end == own.length)
                is_short = bool(wanted) and start >= own.prompt_length
                kept = {KEPT: job.sequence.pages[FULL]} if self._draft.is_head else {}
                spans[job] = Span(tokens, start, own.pages | kept, wanted, is_decoding=is_short)
                room -= end - start
        return self._run(spans)

    def _updated(self, job: Generation) -> _Follower:
        """Its follower, with the job's new tokens, and without the guesses that were wrong."""
        theirs, vocabulary, lag = job.sequence, self._draft.vocabulary, int(self._draft.is_head)
        if not (follower := self._followers.get(job)):
            own = Sequence([], 1, theirs.namespace + repr(theirs.tokens[:lag]).encode())
            own.prompt_length = theirs.length - lag
            follower = self._followers[job] = _Follower(own, job.row.understudy(vocabulary))
        own = follower.sequence
        # A model may have more padding than its draft, and a prompt may hold any id.
        new = [x if x < vocabulary else 0 for x in theirs.tokens[own.length + lag :]]
        if own.computed > own.length:
            # A head runs even its right guesses again, now with the model's hidden states.
            right = 0 if lag else common_length(follower.guess.tokens, new[:-1])
            self._store.cache.settle(own, min(own.length + right, own.computed))
        own.tokens += new
        follower.row.follow(theirs.tokens)
        for is_right in follower.calibration.start(theirs.tokens):
            follower.acceptance += (is_right - follower.acceptance) / MEMORY
        follower.guess = Guess([], [])
        return follower

    def _run(self, spans: dict[Generation, Span]) -> dict[Generation, _Follower]:
        """Adds a token to the guess of each span that wants one, and gives their followers."""
        copies = self._store.cache.take_copies()
        try:
            self._store.make_room()
        except Shrunk:
            self.start_over()
            return {}
        for copy in copies:
            self._forward.copy(copy)
        if not spans:
            return {}
        began, prediction = perf_counter(), self._forward.run([*spans.values()])
        wanting = {job: self._followers[job] for job, span in spans.items() if span.wanted}
        rows = [x.row for x in wanting.values()]
        choices = self._sampler.sample(*prediction, rows).read() if rows else []
        steps = self._costs.in_steps(perf_counter() - began)
        if steps and all(x.is_decoding for x in spans.values()):
            count = sum(len(x.tokens) for x in spans.values())
            self.step.add(steps / self._costs.step(count))
        for job, choice in zip([*wanting], choices, strict=True):
            if isinstance(choice, Choice):
                # A draft may have more tokens than its model, which cannot run those.
                token = choice.token if choice.token < job.row.settings.vocabulary else 0
                wanting[job].calibration.add(wanting[job].guess, token, _log_odds(choice))
            else:  # Its logits are not finite, or every token is ruled out.
                wanting.pop(job).acceptance = 0
        return wanting


def _log_odds(choice: Choice) -> float:
    confidence = min(max(math.exp(choice.logprob or 0), 1 - MAX_CONFIDENCE), MAX_CONFIDENCE)
    return ODDS_AT_HALF + ODDS_PER_LOGIT * math.log(confidence / (1 - confidence))
