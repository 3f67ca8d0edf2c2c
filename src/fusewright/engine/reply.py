"""What a model gives back: text that also carries all else that is known of it."""

from __future__ import annotations

from typing import Any, Literal, Self

from fusewright.engine.chat.parsing import Delta, ToolCall, as_message
from fusewright.engine.sampling.sampler import Choice


class Piece(str):
    """Some of a reply's text, with the tokens that have come since the piece before."""

    content: str
    """The text without reasoning and tool calls. A stream may give it a few pieces later."""
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Choice] | None
    """If they were asked for, each token's `token`, `logprob` and `top` alternatives."""

    @classmethod
    def of(cls, text: str, parsed: Delta, choices: list[Choice], has_logprobs: bool) -> Self:
        made = cls(text)
        made.content, made.reasoning = parsed.content, parsed.reasoning
        made.tool_calls, made.token_ids = [*parsed.tool_calls], [x.token for x in choices]
        made.logprobs = choices if has_logprobs else None
        return made


class Reply(Piece):
    """A whole reply. Its tokens include the end token, and those of a stop string."""

    finish_reason: Literal["stop", "length", "tool_calls"]
    """With "length", `max_tokens` or `max_seq_len` cut it short."""
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens were not computed, because the cache had them."""
    drafted_tokens: int
    """How many guessed tokens speculative decoding has tried."""
    accepted_tokens: int
    """How many of those were right. Each spared a step."""

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation."""
        return as_message(Delta(self.content, self.reasoning, tuple(self.tool_calls)))
