"""N-gram lookup (prompt lookup): guesses that the text goes on as it did after the same tokens.

It finds the longest end of the sequence that has occurred before, and the latest such place. In
`a b c d x b c e a b c`, that is `a b c`, so the guess is `d x b ...`. The tokens are held as a
string with a character for each, so `str.rfind` is the search, and there is no index to build.

Where a long copy breaks off, the reply has probably made an *edit*. For the next few tokens, even a
short match just past that place counts as a long one. The token that was left out is doubted from
then on, since a name that has changed once will change again.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.engine.paging.pool import common_length
from fusewright.engine.speculation.guesses import Calibration, Guess

MIN_MATCH, MAX_MATCH = 2, 64
ODDS_AT_ONE, ODDS_PER_LOG, DOUBTED_ODDS = -1.9, 1.5, -0.5
"""After a match of n tokens, the next has the log-odds `ODDS_AT_ONE + ODDS_PER_LOG * ln n`."""
LONG_COPY, EDIT_TOKENS, RESUMED, REACH = 8, 8, 8, 3
"""An edit ends a copy of at least LONG_COPY tokens, and writes at most EDIT_TOKENS. A match of n
tokens then counts as n + RESUMED, if it lies within n * REACH of the place."""


class Match(NamedTuple):
    end: int = 0
    """The position after the earlier occurrence."""
    length: int = 0


class Lookup:
    """One sequence's."""

    def __init__(self) -> None:
        self._text, self._calibration, self._match = "", Calibration(), Match()
        self._edit: tuple[int, int] | None = None
        """Where the latest long copy broke off, in its source and in the reply."""
        self._doubted: set[int] = set()

    def guess(self, tokens: Sequence[int], most: int, least_chance: float) -> Guess:
        """Up to `most` tokens. It ends with the first whose chance is below `least_chance`."""
        self._calibration.start(tokens)
        self._follow(tokens)
        guess, (source, matched) = Guess([], []), self._match
        for i in range(most if matched else 0):
            token = tokens[source + i % (len(tokens) - source)]  # It may run into itself.
            log_odds = ODDS_AT_ONE + ODDS_PER_LOG * math.log(min(matched + i, MAX_MATCH))
            log_odds = min(log_odds, DOUBTED_ODDS) if token in self._doubted else log_odds
            self._calibration.add(guess, token, log_odds)
            if guess.chances[-1] < least_chance:
                break
        return guess

    def _follow(self, tokens: Sequence[int]) -> None:
        known, (end, length) = len(self._text), self._match
        new = tokens[known:]
        self._text += "".join([chr(x % sys.maxunicode) for x in new])
        copied = common_length(new, tokens[end : end + len(new)]) if length else 0
        self._doubted.difference_update(new[:copied])
        self._match = Match(end + copied, length + copied)
        if copied < len(new):
            if self._match.length >= LONG_COPY:
                self._edit = end + copied, known + copied
                self._doubted.add(tokens[end + copied])
            self._match = Match()
        if self._match.length < MAX_MATCH:
            found = self._match, self._past_edit(), longest_match(self._text)
            self._match = max(found, key=lambda x: x.length)

    def _past_edit(self) -> Match:
        if not self._edit or len(self._text) - self._edit[1] > EDIT_TOKENS:
            return Match()
        (source, since), text = self._edit, self._text
        for length in range(len(text) - since, 0, -1):
            stop = min(source + REACH * length + 1, len(text) - 1)
            if (at := text.find(text[-length:], source, stop)) >= 0:
                return Match(at + length, length + RESUMED)
        return Match()


def longest_match(text: str) -> Match:
    end, matched, wanted, before = 0, 0, MIN_MATCH, len(text) - 1
    while wanted <= min(MAX_MATCH, before) and (at := text.rfind(text[-wanted:], 0, before)) >= 0:
        end, matched = at + wanted, wanted
        while matched < min(end, MAX_MATCH) and text[end - matched - 1] == text[-matched - 1]:
            matched += 1
        wanted, before = matched + 1, end - 1
    return Match(end, matched)
