"""Continuous batching: which tokens of which sequences the next step computes.

Every sequence that is decoding gets its one token. Prompts share what is left of the step, in the
order of their arrival, so a long one is prefilled in chunks while the others go on. A sequence
starts once there are pages for all of its prompt. If a running one then finds no page, the youngest
is preempted: it gives its pages back, and waits at the head of the queue. When it resumes, it
computes again whatever the cache no longer has.

While streams decode, prompts get little of a step (`pacing.py`). A long one then leaves half of
that to the next, unless the next has the same tokens to compute.

Drafts (`speculation/`) come last. They run only in a step with no prompt, on pages that are free.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from fusewright.engine.forward import Copy, Span
from fusewright.engine.pacing import Pace
from fusewright.engine.paging.cache import PrefixCache
from fusewright.engine.paging.sequence import Sequence

PIECES = 4
"""An exact chat's last chunk runs in so many steps, so that its next turn shares some of them."""


def step_ends(length: int, chunk: int, pieces: int = PIECES) -> list[int]:
    """Where the steps of an exact prompt end, but for the last.

    With chunks of 512, the steps of 700 tokens end at 512, 640 and 700. A next turn of 900 tokens
    has steps that end at 512, 640, 768, 896 and 900, and reuses 640.
    """
    whole, piece = max(length - 1, 0) // chunk * chunk, chunk // pieces
    return [*range(chunk, whole + 1, chunk), *range(whole + piece, length, piece)]


class Plan(NamedTuple):
    spans: dict[Sequence, Span]
    copies: list[Copy]
    preempted: list[Sequence]
    drafts: dict[Sequence, list[int]]
    """The tokens at the end of some spans that are only guessed."""


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        chunk: int,
        max_running: int,
        invariant: bool,
        pace: Pace | None = None,
    ):
        """`pace` holds prompts back while a stream is decoding."""
        self.cache, self._chunk, self._pace = cache, chunk, pace
        self.max_running, self._invariant = max_running, invariant
        self.running: list[Sequence] = []
        """The sequences that hold pages, from the oldest."""
        self.waiting: deque[Sequence] = deque()
        self._paused: list[Sequence] = []

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting) and all(x.is_paused for x in self._paused)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            (self._paused if sequence in self._paused else self.waiting).remove(sequence)

    def start_over(self, cache: PrefixCache, sequences: list[Sequence]) -> None:
        """With an empty cache, after a step that did not finish."""
        self.cache, self.running, self.waiting = cache, [], deque(sequences)
        self._paused = []
        for x in sequences:
            x.computed, x.unread, x.pages, x.snapshots = 0, 0, {}, {}
            x.undone, x.backup = 0, None

    def plan(self, drafts: Mapping[Sequence, list[int]] | None = None) -> Plan:
        spans: dict[Sequence, Span] = {}
        preempted = self._pause_and_resume()
        decoding = [x for x in self.running if x.is_decoding]
        pace = self._pace if any(x.is_streamed for x in decoding) else None
        # A whole chunk fills a GEMM's tiles, and a few rows more would cost another wave of them.
        room: float = max(self._chunk - len(decoding), self._chunk // 2)
        room = min(pace.allowance(len(decoding)), room) if pace else room
        for sequence in self.running:
            if sequence.unread == sequence.remaining and not sequence.is_scored:
                continue  # Its last token is on its way.
            while sequence.pages and self.cache.reach(sequence) <= sequence.computed:
                preempted.append(self._preempt_youngest())
            if sequence.pages and (room >= 1 or sequence.is_decoding):
                share = room / 2 if pace and self._holds_another_up(sequence) else room
                room -= self._add(spans, sequence, share, pace)
        while self.waiting and room >= 1 and not preempted:
            if (pace and not self._may_overtake()) or not self._admit(self.waiting[0]):
                break
            self.running.append(sequence := self.waiting.popleft())
            room -= self._add(spans, sequence, room, pace)
        taken = self._add_drafts(spans, drafts) if drafts and not preempted else {}
        return Plan(spans, self.cache.take_copies(), preempted, taken)

    def _add_drafts(
        self, spans: dict[Sequence, Span], drafts: Mapping[Sequence, list[int]]
    ) -> dict[Sequence, list[int]]:
        taken = {}
        for sequence, span in spans.items() if all(x.is_decoding for x in spans.values()) else ():
            draft = drafts.get(sequence)
            if draft and self.cache.extend_draft(
                sequence, span.start, sequence.length + len(draft)
            ):
                taken[sequence] = draft
                spans[sequence] = span._replace(
                    tokens=[*span.tokens, *draft], wanted=1 + len(draft)
                )
        return taken

    def _pause_and_resume(self) -> list[Sequence]:
        """Gives the sequences that have lost their pages by pausing."""
        self.waiting += [x for x in self._paused if not x.is_paused]
        stopped = [x for x in self.running if x.is_paused]
        pausing = [*stopped, *(x for x in self.waiting if x.is_paused)]
        for sequence in pausing:
            self.remove(sequence)
        self._paused = [x for x in self._paused if x.is_paused] + pausing
        return stopped

    def _holds_another_up(self, sequence: Sequence) -> bool:
        if sequence.length - sequence.computed <= self._chunk:
            return False
        later = self.running[self.running.index(sequence) + 1 :]
        has_place = len(self.running) < self.max_running
        is_awaited = bool(self.waiting) and has_place and self._may_overtake()
        return is_awaited or not all(x.is_decoding for x in later)

    def _may_overtake(self) -> bool:
        """Whether the next in the queue has parted from every prompt that is still unfinished."""
        following = self.waiting[0]
        return not any(
            x.namespace == following.namespace and x.tokens[:end] == following.tokens[:end]
            for x in self.running
            if (end := x.computed + self.cache.size) <= x.length
        )

    def _preempt_youngest(self) -> Sequence:
        self.cache.release(youngest := self.running.pop())
        self.waiting.appendleft(youngest)
        return youngest

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_running:
            return False
        is_alone = not self.running and len(self.waiting) == 1
        sequence.is_exact = is_alone and not self._invariant
        if sequence.is_exact:
            sequence.cuts = step_ends(
                sequence.length, self._chunk, PIECES if sequence.is_chat else 1
            )
        else:
            sequence.cuts = self.cache.snapshot_cuts(sequence)
        # Each running sequence may soon need another page.
        return self.cache.admit(sequence, len(self.running) or None)

    def _add(
        self, spans: dict[Sequence, Span], sequence: Sequence, room: float, pace: Pace | None
    ) -> float:
        """Gives a sequence its span, and says how much of the room for prompts that takes."""
        start, is_decoding = sequence.computed, sequence.is_decoding
        cost = 0 if is_decoding else pace.cost(start) if pace else 1
        cut = next((x for x in sequence.cuts if x > start), sequence.length)
        most = sequence.length if is_decoding else start + max(int(room / cost), 1)
        end = min(cut, most, self.cache.reach(sequence))
        sequence.is_exact &= (
            end == cut < sequence.length and len(self.running) + len(self.waiting) == 1
        )
        sequence.exact_ends += (end,) * sequence.is_exact
        tokens = [-1 - sequence.source] if sequence.unread else sequence.tokens[start:end]
        wanted = end - start if sequence.is_scored else int(end == sequence.length)
        self.cache.extend(sequence, end)
        spans[sequence] = Span(tokens, start, sequence.pages, wanted, sequence.adapter, is_decoding)
        return (end - start) * cost
