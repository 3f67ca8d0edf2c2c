"""One sequence's sampling state: its tokens, its random numbers and its place in a grammar."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.concurrency import cached_property
from fusewright.engine.sampling.rules import Bias
from fusewright.engine.sampling.settings import Settings
from fusewright.errors import Error
from fusewright.ir.dtypes import I32, U8, Array

NOT_FINITE, NO_TOKEN = -1, -2
"""A device cannot raise an error, so a row that fails gets one of these in place of a token."""


class NotFinite(Error):
    """A row's logits hold NaN or infinity."""


def not_finite() -> NotFinite:
    problem = "the model's logits are not finite: they hold NaN or infinity"
    return NotFinite(problem, hint="check its weights")


class Draw(NamedTuple):
    """What choosing one token takes, beside the settings."""

    uniform: float = 0.0
    bias: Bias | None = None
    mask: Array | None = None
    """Bytes, in which bit `t % 8` of byte `t // 8` is set if token t is allowed."""


_PLAIN = Draw()


class Counts:
    """What the penalties know of each token: twice its count in the reply, plus 1 if prompted."""

    def __init__(self, prompt: Sequence[int], reply: Sequence[int], vocabulary: int):
        self.values = 2 * np.bincount(np.array(reply, I32), minlength=vocabulary).astype(I32)
        self.values[np.array(prompt, I32)] |= 1
        self.seen = np.flatnonzero(self.values)

    def add(self, token: int) -> None:
        if not self.values[token]:
            self.seen = np.append(self.seen, token)
        self.values[token] += 2


class Row:
    def __init__(
        self,
        settings: Settings,
        prompt: Sequence[int],
        number: int,
        end_tokens: Collection[int],
        max_tokens: int,
        reasoning_end: str | None = None,
        triggers: Sequence[str] = (),
    ):
        """`number` counts the samples of a request. With `reasoning_end`, the prompt has opened a
        block of reasoning, and a constraint starts only after that marker. With `triggers`, it
        starts only if the reply then writes one of them.
        """
        self.settings, self._number, self._max_tokens = settings, number, max_tokens
        self._tokens, self._prompt_length, self._end_tokens = [*prompt], len(prompt), end_tokens
        grammar, rules = settings.grammar, settings.rules
        self._constraint = grammar.start(end_tokens, reasoning_end, triggers) if grammar else None
        self._uniforms: list[float] = []
        self._counts: Counts | None = None
        self._failure: Error | None = None
        self.drawn = 0
        """How many tokens have been drawn. The last of them may not be accepted yet."""
        self.is_plain = not (settings.temperature or settings.penalties or rules or grammar)
        """Whether its token is the arg-max of the raw logits."""
        self.can_run_ahead = not (grammar or (rules and rules.reads_tokens))
        """Whether a token can be drawn before the one before it is accepted."""

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._constraint is not None and self._constraint.is_complete

    def accept(self, token: int) -> None:
        """Takes the next token of the reply."""
        self._tokens.append(token)
        self.drawn = max(self.drawn, len(self._tokens) - self._prompt_length)
        if self._counts:
            self._counts.add(token)
        if self._constraint:
            self._constraint.accept(token)

    def rewind(self) -> None:
        """Forgets the draws that were never accepted. Drawing again gives the same tokens."""
        self.drawn = len(self._tokens) - self._prompt_length

    def understudy(self, vocabulary: int) -> Row:
        """A row for a draft model, with the same random numbers. It knows of no constraint."""
        rules = self.settings.rules if vocabulary >= self.settings.vocabulary else None
        own = replace(self.settings, vocabulary=vocabulary, logprobs=0, rules=rules, grammar=None)
        prompt = [x if x < vocabulary else 0 for x in self._tokens[: self._prompt_length]]
        row = Row(own, prompt, self._number, self._end_tokens, self._max_tokens)
        if own.temperature:
            row._uniforms, row._random = self._uniforms, self._random
        return row

    def follow(self, tokens: Sequence[int]) -> None:
        """Accepts those of a sequence's tokens that it lacks, and forgets its own draws."""
        for token in tokens[len(self._tokens) :]:
            self.accept(token if token < self.settings.vocabulary else 0)
        self.rewind()

    def draw(self) -> Draw:
        """Moves on to the next token."""
        position = self.drawn
        self.drawn += 1
        if self.is_plain:
            return _PLAIN
        rules, bias, mask = self.settings.rules, None, None
        if rules:
            forced = rules.forced(self._prompt_length, position, self._max_tokens)
            if forced is not None and not self._constraint:
                return Draw(mask=self._only([forced]))
            bias = rules.bias(self._tokens, self._prompt_length, position, self._end_tokens)
        if self._constraint:
            try:
                mask = self._constraint.mask()
            except Error as error:
                self._failure, mask = error, self._only([])
        return Draw(self._uniform(position) if self.settings.temperature else 0.0, bias, mask)

    def error(self, code: int) -> Error:
        """What a negative token stands for."""
        if code == NOT_FINITE:
            return not_finite()
        hint = "loosen the constraint, logit_bias or the rules in generation_config.json"
        return self._failure or Error("every token is ruled out", hint=hint)

    def count(self) -> Counts:
        """The counts of the accepted tokens, made anew."""
        prompt, reply = self._tokens[: self._prompt_length], self._tokens[self._prompt_length :]
        return Counts(prompt, reply, self.settings.vocabulary)

    @property
    def counts(self) -> Counts:
        """The same, kept up to date from the first use on."""
        self._counts = self._counts or self.count()
        return self._counts

    @cached_property
    def _random(self) -> np.random.Generator:
        """Each sequence has its own generator, so that the rest of its batch changes nothing."""
        key = (self._number,) if self._number else ()
        return np.random.default_rng(np.random.SeedSequence(self.settings.seed, spawn_key=key))

    def _uniform(self, position: int) -> float:
        while position >= len(self._uniforms):
            self._uniforms += self._random.random(64).tolist()
        return self._uniforms[position]

    def _only(self, tokens: list[int]) -> Array:
        allowed = np.zeros(self.settings.vocabulary, U8)
        allowed[tokens] = 1
        return np.packbits(allowed, bitorder="little")
