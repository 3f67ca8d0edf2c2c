"""The engine's loop: plan a step, run it, sample, and hand the tokens to their jobs.

On a GPU the loop is pipelined. Sampling runs on the device, and its tokens feed the next step
there. So the host queues step n + 1 before it waits for the tokens of step n:

    host:    queue 1   queue 2, read 1   queue 3, read 2   ...
    device:            step 1            step 2            step 3

The host learns of an end token one step late, which costs one row whose token is dropped. A
draft needs the latest token, so a step with drafts is read at once, and so is the step before it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np

from fusewright.backends.interface import Asynchronous, Fetch, Memory
from fusewright.engine.forward import MAX_SEQUENCES, Forward, Prediction, Span
from fusewright.engine.jobs import Generation, Job, Scoring
from fusewright.engine.pacing import Pace
from fusewright.engine.paging.pool import Size
from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.sampling.rows import NotFinite
from fusewright.engine.sampling.sampler import Choice, Sampled, Sampler
from fusewright.engine.scheduler import Plan, Scheduler
from fusewright.engine.speculation.speculator import Speculation, Speculator
from fusewright.engine.store import Shrunk, Store
from fusewright.engine.turns import Turns, interrupt_deferred
from fusewright.errors import Error
from fusewright.ir.arrays import to_numpy

MAX_ON_HOST = 64
"""More sequences than this make a CPU's step no cheaper for each."""


class EngineOptions(NamedTuple):
    vocabulary: int
    active_vocabulary: int | None
    pools: Mapping[str, Size]
    """By kind of state."""
    invariant: bool
    """Whether a token's results are the same whichever step computes them."""
    speculation: Speculation | None = None

    def reserved(self) -> EngineOptions:
        """With arrays that start at their limits, and so never grow."""

        def whole(pools: Mapping[str, Size]) -> dict[str, Size]:
            return {kind: x._replace(first=x.limit) for kind, x in pools.items()}

        draft = self.speculation and self.speculation.draft
        own = Speculation(draft._replace(pools=whole(draft.pools))) if draft else self.speculation
        return self._replace(pools=whole(self.pools), speculation=own)


class Usage(NamedTuple):
    """What a model is doing now. The bytes are those of KV caches and recurrent states."""

    running: int
    waiting: int
    held_bytes: int
    """What the running sequences hold. A page that they share counts once."""
    allocated_bytes: int
    """That, and what is kept for prompts to come."""
    budget_bytes: int


class _Queued(NamedTuple):
    """A step whose tokens the host has not read."""

    jobs: list[Generation]
    tokens: Sampled | Fetch


class Engine:
    def __init__(self, forward: Forward, options: EngineOptions):
        self.forward, self._store = forward, Store(forward, options.pools)
        backend, most = forward.backend, MAX_SEQUENCES if forward.runs_ahead else MAX_ON_HOST
        self.pace = Pace(forward)
        self.scheduler = Scheduler(
            self._store.cache, backend.prefill_chunk, most, options.invariant, self.pace
        )
        self.speculator = options.speculation and Speculator(options.speculation, forward)
        broadcast = self._broadcast if forward.is_mirrored else None
        self._sampler = Sampler(backend, options.vocabulary, options.active_vocabulary, broadcast)
        self._turns = Turns(self._step, interrupt_deferred()(self._tidy))
        self._jobs: dict[Sequence, Job] = {}
        self._queued: _Queued | None = None
        self._arrivals: deque[list[Job]] = deque()
        self._cancelled: deque[Job] = deque()
        self._unattended: deque[Job] = deque()
        self._attendant = threading.Semaphore()
        self.fault: Exception | None = None
        """What broke off the latest step that failed. Its jobs have it as their error."""

    def usage(self) -> Usage:
        scheduler, sizes = self.scheduler, self.forward.page_bytes
        pools = [(sizes[x.name], x.pool) for x in scheduler.cache.kinds]
        pages = [(size * x.held, size * x.count, size * (x.limit + 1)) for size, x in pools]
        return Usage(
            len(scheduler.running), len(scheduler.waiting), *map(sum, zip(*pages, strict=True))
        )

    @property
    def is_idle(self) -> bool:
        """Whether a step would do nothing. There may still be jobs, if they are paused."""
        return self.scheduler.is_idle and not (self._arrivals or self._queued)

    def submit(self, jobs: Iterable[Job]) -> None:
        """They run while any thread waits."""
        self._arrivals.append([*jobs])

    def wait(self, is_over: Callable[[], bool]) -> None:
        self._turns.wait(is_over)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Frees their pages now, or at the end of the step that another thread is running."""
        if unfinished := [x for x in jobs if not x.is_done]:
            self._cancelled += unfinished
            self._turns.tidy()

    def attend(self, jobs: Iterable[Job]) -> None:
        """Has a background thread wait for jobs, whose caller cannot."""
        self._unattended += jobs
        if self._attendant.acquire(blocking=False):
            threading.Thread(target=self._attend, name="fusewright engine", daemon=True).start()

    def _attend(self) -> None:
        while True:
            try:
                while self._unattended:
                    job = self._unattended.popleft()
                    self.wait(lambda: job.is_done)  # noqa: B023 (It is called at once.)
            finally:
                self._attendant.release()
            if not self._unattended or not self._attendant.acquire(blocking=False):
                return

    def _tidy(self) -> None:
        while self._cancelled:  # One may not have arrived yet.
            self._end(self._cancelled.popleft())
        while self._arrivals:
            for job in self._arrivals.popleft():
                if not job.is_done:
                    self._jobs[job.sequence] = job
                    self.scheduler.waiting.append(job.sequence)

    def _step(self) -> None:
        with interrupt_deferred() as let_through:
            stepping: list[Job] = []
            try:
                self._tidy()
                if self._queued and self._must_read_first(self._queued):
                    self._read_queued()
                    self._rest()
                    return
                decoding = [] if self._queued else self._decoding()
                drafts = self.speculator.drafts(decoding) if self.speculator and decoding else {}
                began, plan = perf_counter(), self.scheduler.plan(drafts)
                stepping, spans = [self._jobs[x] for x in plan.spans], plan.spans.values()
                if any(len(x.tokens) > 1 and not x.is_decoding for x in spans):
                    let_through()  # A prefill may take long.
                self._run(plan)
                if self.speculator and spans and all(x.is_decoding for x in spans):
                    rows = sum(len(x.tokens) for x in spans)
                    self.speculator.costs.note(rows, perf_counter() - began)
            except BaseException as error:
                self.fault = error if isinstance(error, Exception) else self.fault
                self._start_over(error, stepping or [*self._jobs.values()])
                if not isinstance(error, Exception):
                    raise

    def _must_read_first(self, queued: _Queued) -> bool:
        """A lone request's first token does not wait for a decode step to be recorded."""
        is_first = len(self._jobs) == 1 and any(not x.writer.count for x in queued.jobs)
        if is_first or not all(x.is_done or x.row.can_run_ahead for x in queued.jobs):
            return True
        return bool(
            self.speculator and (jobs := self._decoding()) and self.speculator.is_promising(jobs)
        )

    def _decoding(self) -> list[Generation]:
        """The jobs of the next step, if it may have drafts."""
        running = self.scheduler.running
        if not self.speculator or not all(x.is_decoding and not x.is_paused for x in running):
            return []
        return [job for x in running if isinstance(job := self._jobs[x], Generation)]

    def _run(self, plan: Plan) -> None:
        for job in (self._jobs[x] for x in plan.preempted):
            self._release(job)
        if self._queued:
            self._queued.tokens.follow()  # This thread may be on another CUDA stream.
        if plan.spans and not self._make_room():
            return
        following = self._launch(plan) if plan.spans else None
        self._read_queued()
        self._queued = following
        if not self.forward.runs_ahead or not self._jobs or plan.drafts:
            self._read_queued()
        self._rest()

    def _rest(self) -> None:
        if not self._jobs:
            self._store.rest()
            if self.speculator:
                self.speculator.rest()

    def _make_room(self) -> bool:
        try:
            self._store.make_room()
        except Shrunk as error:
            self._start_over(error, [])
            return False
        return True

    def _launch(self, plan: Plan) -> _Queued | None:
        for copy in plan.copies:
            self.forward.copy(copy)
        # The sampler takes the first rows of logits. Drafts and scored prompts never share a step.
        spans = sorted(plan.spans.items(), key=lambda x: x[0].is_scored or x[0] in plan.drafts)
        prediction = self.forward.run([span for _, span in spans])
        wanting = [(self._jobs[sequence], span) for sequence, span in spans if span.wanted]
        jobs = [x for x, span in wanting if isinstance(x, Generation) and span.wanted == 1]
        queued = self._sample(jobs, prediction) if jobs else None
        if others := wanting[len(jobs) :]:
            (self._verify if plan.drafts else self._score)(others, prediction, len(jobs))
        if not (queued or plan.drafts) and isinstance(self.forward.backend, Asynchronous):
            return _Queued([], self.forward.backend.fetch(prediction.best))
        return queued

    def _sample(self, jobs: list[Generation], prediction: Prediction) -> _Queued:
        sampled = self._sampler.sample(*prediction, [x.row for x in jobs])
        if self.forward.runs_ahead:
            self.forward.feed(sampled.tokens, len(jobs))
        for i, job in enumerate(jobs):
            job.sequence.unread, job.sequence.source = job.sequence.unread + 1, i
        return _Queued(jobs, sampled)

    def _verify(self, spans: list[tuple[Job, Span]], prediction: Prediction, first: int) -> None:
        """Each job takes its choices up to the first that is not its draft's."""
        for job, span in spans:
            assert isinstance(job, Generation)
            sequence, rows = job.sequence, slice(first, first := first + span.wanted)
            sequence.drafted += len(draft := span.tokens[1 - span.wanted :])
            choices = self._sampler.in_turn(prediction.logits[rows], prediction.best[rows], job.row)
            for guessed, choice in zip([*draft, None], choices, strict=False):
                if isinstance(choice, NotFinite) and guessed is not None:
                    self._run_again_plainly(job)
                    break
                if is_right := isinstance(choice, Choice) and choice.token == guessed:
                    sequence.accepted += 1
                else:
                    self.scheduler.cache.settle(sequence, sequence.length)
                self._accept(job, choice)
                if job.is_done or not is_right:
                    break
            job.row.rewind()

    def _run_again_plainly(self, job: Generation) -> None:
        """On a device, the NaN of a token that was only guessed also reaches those before it."""
        self.scheduler.remove(job.sequence)
        self.scheduler.cache.forget(job.sequence)
        self._release(job)
        job.sequence.may_speculate = False
        self.scheduler.waiting.appendleft(job.sequence)

    def _score(self, spans: list[tuple[Job, Span]], prediction: Prediction, first: int) -> None:
        logits = to_numpy(prediction.logits)
        for job, span in spans:
            assert isinstance(job, Scoring)
            error = None
            try:
                job.accept(span.start, logits[first : (first := first + span.wanted)])
            except NotFinite as found:
                error = found
            if error or job.sequence.computed == job.sequence.length:
                self._end(job, error)
                if error or not np.isfinite(logits[first - 1]).all():
                    self.scheduler.cache.forget(job.sequence)

    def _read_queued(self) -> None:
        if not (queued := self._queued):
            return
        self._queued = None
        for job, choice in zip(queued.jobs, queued.tokens.read(), strict=False):
            job.sequence.unread -= 1
            assert not isinstance(choice, int)
            if not job.is_done:
                self._accept(job, choice)

    def _accept(self, job: Generation, choice: Choice | Error) -> None:
        try:
            if isinstance(choice, Error):
                raise choice
            has_ended = job.accept(choice)
        except Exception as error:
            self._end(job, error)
            if isinstance(error, NotFinite):
                self.scheduler.cache.forget(job.sequence)
        else:
            self._end(job) if has_ended else job.notify(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
            self._release(job)
        if not job.is_done:
            job.error, job.is_done = error, True
            job.notify(job)

    def _release(self, job: Job) -> None:
        """Frees what it holds beside its pages."""
        if isinstance(job, Generation):
            self._sampler.release(job.row)
            if self.speculator:
                self.speculator.release(job)

    def _start_over(self, error: BaseException, at_fault: list[Job]) -> None:
        """After a step that broke off, no page can be trusted, so every sequence computes anew."""
        self._queued = None
        self._store.start_over()
        self.scheduler.start_over(self._store.cache, [*self._jobs])
        if self.speculator:
            self.speculator.start_over()
        for job in self._jobs.values():
            self._release(job)
            if isinstance(job, Generation):
                job.row.rewind()
        for job in at_fault if isinstance(error, Exception) else ():
            self._end(job, error)  # type: ignore[arg-type]

    def _broadcast(self, tokens: Memory) -> None:
        assert self.forward.collectives
        with self.forward.lockstep("sample", tokens.shape[0]):
            self.forward.collectives.broadcast(tokens)
