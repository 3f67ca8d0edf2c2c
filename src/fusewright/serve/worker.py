"""The thread that runs a server's engine, and the tickets by which the event loop waits for it.

The loop puts orders into an inbox, which the thread empties between steps. After a step, the thread
wakes the loop once, for all the tickets that have news. It never waits for the loop, so no client
can hold a step up.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter

from fusewright.engine.jobs import Generation, Job
from fusewright.engine.loop import Engine
from fusewright.engine.parallel.leading import Leader
from fusewright.engine.sampling.rows import NotFinite
from fusewright.errors import Error
from fusewright.serve.metrics import Metrics
from fusewright.serve.problems import Problem, failed, log, log_fault, refused

HEARTBEAT = 1.0
"""Seconds between the signs of life that an idle rank 0 sends."""
STUCK_SECONDS = 600
"""An engine whose step takes longer is not healthy."""
STOP_SECONDS = 2
"""How long a stop waits for the step that is running."""


class Ticket:
    """One request's place at the engine."""

    def __init__(self, sequences: int):
        self.sequences, self.is_paused = sequences, False
        self.arrival, self.changed = perf_counter(), asyncio.Event()
        self.jobs: Sequence[Job] = ()
        self.problem: Problem | None = None


class Worker:
    def __init__(self, engine: Engine, probe: Callable[[], Job], metrics: Metrics, max_queue: int):
        """`probe` makes a job that only a dead engine fails."""
        self._engine, self._probe, self._metrics = engine, probe, metrics
        self._max_queue, self._inbox = max_queue, SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._run, name="fusewright engine", daemon=True)
        self.closed: str | None = None
        """Why no request is taken any more."""
        metrics.watch(engine.usage, lambda: self.waiting)
        # The loop's own:
        self._tickets: set[Ticket] = set()
        # The thread's own:
        self._unfinished: dict[Job, float | None] = {}
        """With the time of each one's latest token."""
        self._news: set[Ticket] = set()
        self._is_suspect, self._last_active = False, perf_counter()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join(STOP_SECONDS)

    @property
    def waiting(self) -> int:
        """The sequences in the engine's queue, or those that are sure to come to it."""
        scheduler = self._engine.scheduler
        taken = sum(x.sequences for x in self._tickets if not x.is_paused)
        return max(len(scheduler.waiting), taken - scheduler.max_running)

    @property
    def ailment(self) -> str | None:
        is_stuck = perf_counter() - self._last_active > STUCK_SECONDS
        return self.closed or (f"a step has taken over {STUCK_SECONDS} s" if is_stuck else None)

    @contextmanager
    def ticket(self, sequences: int) -> Iterator[Ticket]:
        """Leaving the block, for whatever reason, frees what its jobs hold."""
        if self.closed:
            raise Problem(503, self.closed)
        if self.waiting >= self._max_queue:
            problem = f"the queue is full, at its limit of {self._max_queue}; try again shortly"
            raise Problem(429, problem, code="queue_full")
        self._tickets.add(ticket := Ticket(sequences))
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            if not all(x.is_done for x in ticket.jobs):
                self._inbox.put(partial(self._engine.cancel, ticket.jobs))

    def submit(self, ticket: Ticket, jobs: Sequence[Job]) -> None:
        ticket.jobs = jobs
        self._inbox.put(partial(self._begin, ticket))

    def pause(self, ticket: Ticket, is_paused: bool) -> None:
        """A paused request gives up its pages and its place. It resumes at the end of the queue."""
        if ticket.is_paused != is_paused:
            ticket.is_paused = is_paused
            self._inbox.put(partial(_mark, ticket.jobs, is_paused))

    def close(self, reason: str, status: int) -> None:
        """Ends the open requests with that status. Later ones get a 503."""
        self.closed = reason
        for ticket in self._tickets:
            ticket.problem = Problem(status, reason)
            ticket.changed.set()

    def _run(self) -> None:
        try:
            while self._take_orders():
                self._engine.wait(self._has_more_to_do)
                self._require_life()
                self._tell_loop()
            if isinstance(self._engine.forward, Leader):
                self._engine.forward.dismiss()
        except BaseException as error:
            log.error("the engine has stopped: %s: %s", type(error).__name__, error)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.close, "the engine has stopped", 500)

    def _take_orders(self) -> bool:
        """Waits for one if there is nothing to run. False means that the thread is to end."""
        while not self._inbox.empty() or (self._engine.is_idle and not self._news):
            self._last_active = perf_counter()
            try:
                order = self._inbox.get(timeout=HEARTBEAT)
            except Empty:
                if isinstance(self._engine.forward, Leader):
                    self._engine.forward.send()
                continue
            if not order:
                return False
            order()
        return True

    def _has_more_to_do(self) -> bool:
        self._last_active = perf_counter()
        is_called = self._news or self._engine.fault or not self._inbox.empty()
        return bool(is_called or self._engine.is_idle)

    def _require_life(self) -> None:
        """A step that fails ends its own requests. The engine is dead if a lone probe fails too."""
        if fault := self._engine.fault:
            log.error("a step failed: %s: %s", type(fault).__name__, fault)
            self._engine.fault, self._is_suspect = None, True
        if self._is_suspect and self._engine.is_idle:
            self._is_suspect = False
            self._engine.submit([probe := self._probe()])
            self._engine.wait(lambda: probe.is_done)
            if self._engine.fault:
                raise self._engine.fault

    def _tell_loop(self) -> None:
        if news := [x.changed for x in self._news]:
            self._news.clear()
            self._loop.call_soon_threadsafe(_set_all, news)

    def _begin(self, ticket: Ticket) -> None:
        jobs = [x for x in ticket.jobs if not x.is_done]
        for job in jobs:
            job.notify, self._unfinished[job] = partial(self._notice, ticket), None
        self._engine.submit(jobs)
        if len(jobs) < len(ticket.jobs):
            self._news.add(ticket)

    def _notice(self, ticket: Ticket, job: Job) -> None:
        if job.error:
            ticket.problem = self._problem(job.error)
        elif isinstance(job, Generation) and (job.reply is not None or not job.is_done):
            self._count_token(ticket, job)
        if job.is_done:
            del self._unfinished[job]
            self._metrics.drafted_tokens.inc(job.sequence.drafted)
            self._metrics.accepted_tokens.inc(job.sequence.accepted)
            job.notify = _ignore  # With no cycle, the request's memory is freed at once.
        if job.is_done or (isinstance(job, Generation) and job.writer.unread):
            self._news.add(ticket)

    def _count_token(self, ticket: Ticket, job: Generation) -> None:
        metrics, now = self._metrics, perf_counter()
        if (before := self._unfinished[job]) is None:
            metrics.first_token.observe(now - ticket.arrival)
            metrics.prompt_tokens.inc(job.sequence.prompt_length)
            metrics.cached_tokens.inc(job.sequence.cached or 0)
        else:
            metrics.next_token.observe(now - before)
        metrics.generated_tokens.inc()
        self._unfinished[job] = now

    def _problem(self, error: Exception) -> Problem:
        if isinstance(error, NotFinite):
            return Problem(500, error.problem)
        if error is self._engine.fault:
            return failed()
        if isinstance(error, Error):
            return refused(error)
        log_fault(error)
        return failed()


def _mark(jobs: Sequence[Job], is_paused: bool) -> None:
    for job in jobs:
        job.sequence.is_paused = is_paused


def _set_all(events: list[asyncio.Event]) -> None:
    for each in events:
        each.set()


def _ignore(_: Job) -> None:
    pass
