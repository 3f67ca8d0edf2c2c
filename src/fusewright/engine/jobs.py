"""What the engine does for one sequence: generate a reply, or give the logits of its tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.reply import Reply
from fusewright.engine.sampling.host import log_probabilities
from fusewright.engine.sampling.rows import Row, not_finite
from fusewright.engine.sampling.sampler import Choice
from fusewright.engine.writer import ReplyWriter
from fusewright.ir.dtypes import Array


class Job:
    def __init__(self, sequence: Sequence):
        self.sequence, self.is_done = sequence, False
        self.error: Exception | None = None
        self.notify: Callable[[Job], None] = lambda _: None
        """Called by the thread that runs the engine, when there is news of the job."""


class Scoring(Job):
    """Keeps a prompt's logits, or with `top` only its tokens' log-probabilities."""

    def __init__(self, sequence: Sequence, top: int | None = None, active: int | None = None):
        """`top` counts the alternatives to report. Tokens from `active` on are padding."""
        super().__init__(sequence)
        self._top, self._active = top, active
        self.logits: dict[int, Array] = {}
        """By their first position."""
        self.choices = [Choice(sequence.tokens[0])]

    def accept(self, start: int, logits: Array) -> None:
        """A preempted sequence starts again, and may then be cut elsewhere."""
        if self._top is None:
            self.logits = {at: x for at, x in self.logits.items() if at < start}
            self.logits[start] = np.array(logits)
            return
        del self.choices[start + 1 :]
        for row, token in zip(logits, self.sequence.tokens[start + 1 :], strict=False):
            if not math.isfinite((known := row[: self._active]).max()):
                raise not_finite()
            self.choices.append(Choice(token, *log_probabilities(known, token, self._top)))


class Generation(Job):
    def __init__(self, sequence: Sequence, row: Row, writer: ReplyWriter, ends: Collection[int]):
        super().__init__(sequence)
        self.row, self.writer, self.ends = row, writer, ends
        self.reply: Reply | None = None

    def accept(self, choice: Choice) -> bool:
        """Takes the next token, and says whether that ends the reply."""
        sequence, is_end = self.sequence, choice.token in self.ends
        sequence.tokens.append(choice.token)
        sequence.remaining -= 1
        self.row.accept(choice.token)
        self.writer.add(choice, is_end)
        if (
            has_ended := is_end or self.writer.is_stopped or self.row.is_complete
        ) or not sequence.remaining:
            self.finish(has_ended)
        return self.reply is not None

    def finish(self, has_ended: bool) -> None:
        self.reply = self.writer.finish(has_ended, self.sequence.cached or 0)
        self.reply.drafted_tokens = self.sequence.drafted
        self.reply.accepted_tokens = self.sequence.accepted
