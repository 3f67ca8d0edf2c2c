"""From tokens to pieces of text, up to a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT = 8


def pieces(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Whole characters only, though a token may hold part of one."""
    stream = DecodeStream(skip_special_tokens=True)
    # Some decoders drop the space that starts a text, so the prompt's end comes first.
    for token in prompt[-CONTEXT:]:
        stream.step(tokenizer, token)
    return filter(None, (stream.step(tokenizer, token) for token in tokens))


def until(stops: Sequence[str], text: Iterable[str]) -> Iterator[str]:
    """Holds back whatever may be the start of a stop string."""
    held = ""
    for piece in text:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
