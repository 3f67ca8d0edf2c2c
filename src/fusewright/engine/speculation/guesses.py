"""A guess at the next tokens, and how likely each is to be accepted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

LEARNING_RATE, MAX_SHIFT = 0.25, 4.0


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, the chance that it and all before it are accepted."""


class Calibration:
    """Learns how far one sequence's guesses can be trusted, even from those that never ran.

    Each token comes with log-odds, from the length of a match or from a draft model's confidence.
    This adds one shift to them all, which is fitted by online logistic regression. So the same
    match counts for more in a text that is being copied than in one that only repeats its phrases.
    """

    def __init__(self) -> None:
        self._shift, self._start = 0.0, 0
        self._guessed: list[tuple[int, float]] = []

    def start(self, tokens: Sequence[int]) -> list[bool]:
        """Begins a guess at what follows `tokens`. Gives the outcomes of the last one."""
        outcomes = []
        for actual, (token, chance) in zip(tokens[self._start :], self._guessed, strict=False):
            outcomes.append(is_right := actual == token)
            shift = self._shift + LEARNING_RATE * (is_right - chance)
            self._shift = min(max(shift, -MAX_SHIFT), MAX_SHIFT)
            if not is_right:
                break
        self._start, self._guessed = len(tokens), []
        return outcomes

    def add(self, guess: Guess, token: int, log_odds: float) -> None:
        self._guessed.append((token, chance := 1 / (1 + math.exp(-log_odds - self._shift))))
        guess.tokens.append(token)
        guess.chances.append(chance * (guess.chances[-1] if guess.chances else 1))
