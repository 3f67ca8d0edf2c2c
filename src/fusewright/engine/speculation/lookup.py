"""N-gram lookup (prompt lookup): guesses that the text goes on as it did after the same tokens.

It finds the longest end of the sequence that has occurred before, and the latest such place. In
`a b c d x b c e a b c`, that is `a b c`, so the guess is `d x b ...`. The tokens are held as a
string with a character for each, so `str.rfind` is the search, and there is no index to build.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from fusewright.engine.speculation.guesses import Calibration, Guess

MIN_MATCH, MAX_MATCH = 2, 64
ODDS_AT_ONE, ODDS_PER_LOG = -1.9, 1.5
"""After a match of n tokens, the next has the log-odds `ODDS_AT_ONE + ODDS_PER_LOG * ln n`."""


class Lookup:
    """One sequence's."""

    def __init__(self) -> None:
        self._text, self._calibration = "", Calibration()

    def guess(self, tokens: Sequence[int], most: int, least_chance: float) -> Guess:
        """Up to `most` tokens. It ends with the first whose chance is below `least_chance`."""
        self._text += "".join([chr(x % sys.maxunicode) for x in tokens[len(self._text) :]])
        self._calibration.start(tokens)
        guess, (source, matched) = Guess([], []), longest_match(self._text)
        for i in range(most if matched else 0):
            token = tokens[source + i % (len(tokens) - source)]  # It may run into itself.
            log_odds = ODDS_AT_ONE + ODDS_PER_LOG * math.log(min(matched + i, MAX_MATCH))
            self._calibration.add(guess, token, log_odds)
            if guess.chances[-1] < least_chance:
                break
        return guess


def longest_match(text: str) -> tuple[int, int]:
    """The position after the earlier occurrence, and its length, which is 0 if there is none."""
    end, matched, wanted, before = 0, 0, MIN_MATCH, len(text) - 1
    while wanted <= min(MAX_MATCH, before) and (at := text.rfind(text[-wanted:], 0, before)) >= 0:
        end, matched = at + wanted, wanted
        while matched < min(end, MAX_MATCH) and text[end - matched - 1] == text[-matched - 1]:
            matched += 1
        wanted, before = matched + 1, end - 1
    return end, matched
