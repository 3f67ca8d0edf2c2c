"""What `--json` and `--stats` say of a reply."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.engine.reply import Piece, Reply
    from fusewright.engine.streams import Stream


def as_record(reply: Reply) -> dict[str, Any]:
    names = "finish_reason", "prompt_tokens", "cached_tokens", "completion_tokens"
    return {"text": reply, **{name: getattr(reply, name) for name in names}}


class Stopwatch:
    """Times a stream's first piece, which waits for the prefill, apart from the rest."""

    def __init__(self) -> None:
        self._start = self._first = perf_counter()
        self._first_tokens = 0

    def timed(self, stream: Stream) -> Iterator[Piece]:
        for piece in stream:
            if not self._first_tokens:
                self._first, self._first_tokens = perf_counter(), len(piece.token_ids)
            yield piece

    def finished(self, stream: Stream) -> Reply:
        """Reads whatever is left of the stream."""
        deque(self.timed(stream), maxlen=0)
        assert stream.reply is not None
        return stream.reply

    def summary(self, replies: Sequence[Reply]) -> str:
        prompt, cached = (
            sum(x.prompt_tokens for x in replies),
            sum(x.cached_tokens for x in replies),
        )
        written, seconds = sum(x.completion_tokens for x in replies), perf_counter() - self._first
        text = f"prompt: {prompt} tokens, {cached} cached"
        text += f", {self._first - self._start:.2f} s" if self._first_tokens else ""
        if drafted := sum(x.drafted_tokens for x in replies):
            text += f"; guesses: {sum(x.accepted_tokens for x in replies)} of {drafted} accepted"
        text += f"; reply: {written} tokens"
        later = written - self._first_tokens
        return text + (f", {later / seconds:.1f} tokens/s" if later else "")
