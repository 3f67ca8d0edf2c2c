"""One layout of a bound weight, which serves every number of rows."""

from __future__ import annotations

from fusewright.ir.layout import Digit, Layout

RUN = 32
"""Steps of depth that one thread takes together, at least."""
TERM_COLUMNS = 8


def layout(columns: int, depth: int, per_word: int) -> Layout:
    """A column is one stream. Four words hold a run of depth, as four threads of an MMA want it.

    A word's halves hold neighbours, and the next field in each half lies eight steps on.
    """
    column = Digit("column", 1, columns)
    if per_word == 1:
        return Layout((column, Digit("depth", 1, depth)))
    span = 4 * per_word
    run = max(span, RUN)
    words = Digit("depth", run, -(-depth // run)), Digit("depth", span, run // span)
    fields = Digit("depth", 1, 2), Digit("depth", 8, per_word // 2)
    return Layout((column, *words, Digit("depth", 2, 4)), fields)


def terms_layout(columns: int, groups: int, per_word: int) -> Layout:
    """One vector holds a group's scales for all the columns of a matrix-vector program."""
    blocks = Digit("column", TERM_COLUMNS, -(-columns // TERM_COLUMNS))
    return Layout((blocks, Digit("depth", 1, groups), Digit("column", 1, TERM_COLUMNS)))
