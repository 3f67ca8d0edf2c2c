"""Windows of tokens to calibrate or to evaluate on: cut from a text, or sampled by the model."""

from __future__ import annotations

import os
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np
from tokenizers import Tokenizer

from fusewright import paths, progress
from fusewright.checkpoints.files import read_text
from fusewright.engine import text as texts
from fusewright.engine.model import Model
from fusewright.errors import Error, quoted
from fusewright.ir.dtypes import I32, Array

MIN_TOKENS, MAX_TOKENS = 16, 1 << 22
MAX_BYTES = 1 << 30
_CHARACTERS = 16
"""No text has more than so many characters for a token on average. The rest is not tokenized."""
_TOGETHER = 64
GivenText: TypeAlias = str | os.PathLike[str] | None


class Text(NamedTuple):
    name: str
    content: str

    @staticmethod
    def checked(given: GivenText) -> Text | None:
        """A string is the text itself, and a path names a file."""
        if given is None:
            return None
        if isinstance(given, os.PathLike):
            paths.protect(path := paths.as_path(given))
            paths.require_no_pointer(path)
            text = Text(str(path), read_text(path, MAX_BYTES))
        elif os.path.isfile(content := texts.checked("text", given)):
            hint = f"to read that file, pass pathlib.Path({content!r})"
            raise Error(f"text is the name of a file, {quoted(content)}", hint=hint)
        else:
            text = Text("the text", content)
        if not text.content or text.content.isspace():
            raise Error(f"{text.name} is empty", hint="leave it out, and the model samples a text")
        if "\0" in text.content:
            raise Error(f"{text.name} holds NUL characters", hint="save it as text, in UTF-8")
        return text._replace(content=text.content.replace("\r\n", "\n"))

    def first(self, tokenizer: Tokenizer, tokens: int, length: int) -> list[list[int]]:
        """Windows with its first `tokens`. Each starts as the tokenizer starts a text."""
        start = start_of(tokenizer)
        ids = self._encoded(tokenizer, self.content[: tokens * _CHARACTERS])
        step = max(length - len(start), 1)
        joined = [x for i in range(0, len(ids), step) for x in start + ids[i : i + step]][:tokens]
        return [joined[i : i + length] for i in range(0, len(joined), length)]

    def spread(self, tokenizer: Tokenizer, tokens: int, length: int) -> Array:
        """[windows, length], with about `tokens` from all over the text, or with all of it."""
        length = min(length, tokens)
        count, size = -(-tokens // length), length * _CHARACTERS
        places = np.linspace(0, max(len(self.content) - size, 0), count).astype(int)
        pieces = (self.content[x : x + size] for x in places)
        some = "".join(pieces) if len(self.content) > count * size else self.content
        start, ids = start_of(tokenizer), self._encoded(tokenizer, some)
        step = min(max(length - len(start), 1), len(ids))
        firsts = np.linspace(0, len(ids) - step, min(count, len(ids) // step)).astype(int)
        return np.array([start + ids[x : x + step] for x in firsts], I32)

    def _encoded(self, tokenizer: Tokenizer, content: str) -> list[int]:
        if len(ids := texts.encoded(tokenizer, content, special=False)) < MIN_TOKENS:
            raise Error(f"{self.name} has {len(ids)} tokens, but needs at least {MIN_TOKENS}")
        return ids


def checked_tokens(tokens: object) -> int:
    is_count = isinstance(tokens, Integral) and not isinstance(tokens, bool)
    if not is_count or not MIN_TOKENS <= int(str(tokens)) <= MAX_TOKENS:
        wanted = f"an integer from {MIN_TOKENS} to {MAX_TOKENS}"
        raise Error(f"tokens must be {wanted}, but got {quoted(tokens)}")
    return int(str(tokens))


def sampled(model: Model, vocabulary: int, tokens: int, length: int, seed: list[int]) -> Array:
    """[windows, length]. Each starts with a random common token, and goes on past any end token."""
    rng, start, length = np.random.default_rng(seed), start_of(model.tokenizer), min(length, tokens)
    count, common = -(-tokens // length), min(vocabulary, model.tokenizer.get_vocab_size()) // 4
    prompts = [[*start, int(x)] for x in rng.integers(max(common, 1), size=count)]
    windows, rest = list[list[int]](), length - len(start) - 1

    def continued(some: list[list[int]], most: int) -> list[list[int]]:
        own = int(rng.integers(1 << 31))
        replies = model.generate(some, max_tokens=most, temperature=1, seed=own, ignore_eos=True)
        return [x + reply.token_ids for x, reply in zip(some, replies, strict=True)]

    with progress.stage("Sampling text from the model"):
        for some in (prompts[i : i + _TOGETHER] for i in range(0, count, _TOGETHER)):
            windows += continued(some, rest)
        for i in range(count):
            while (missing := length - len(windows[i])) > 0:  # One of its `stop_strings` ended it.
                [windows[i]] = continued([windows[i]], missing)
    return np.array(windows, I32)


def with_noise(windows: Array, vocabulary: int, start: int, count: int, seed: list[int]) -> Array:
    """Spreads `count` more windows among them, of random tokens after the `start` of a text.

    They use the inputs that the model's own fluent text leaves idle. A token's chance is inverse to
    its id, which is roughly how often it occurs.
    """
    rng, noise = np.random.default_rng(seed), np.repeat(windows[:1], count, axis=0)
    least = min(20, vocabulary // 2) or 1
    noise[:, start:] = least * (vocabulary / least) ** rng.random(noise[:, start:].shape)
    return np.insert(windows, np.arange(count) * len(windows) // max(count, 1), noise, axis=0)


def require_known(name: object, windows: Array | list[int], vocabulary: int) -> None:
    if (last := int(np.max(windows))) >= vocabulary:
        raise Error(f"the text has the token {last}, but {name} has a vocabulary of {vocabulary}")


def start_of(tokenizer: Tokenizer) -> list[int]:
    """The tokens that it puts before a text."""
    framed = texts.encoding(tokenizer, "a", special=True)
    return [*framed.ids[: [*framed.special_tokens_mask, 0].index(0)]]
