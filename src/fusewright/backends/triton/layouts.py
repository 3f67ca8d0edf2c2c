"""One layout of a bound weight, which serves the GEMV and the GEMM alike.

A GEMV's thread wants a run of one column's depth in one 16-byte load. A GEMM wants the fragments
of an MMA, in which thread t of four holds steps 2t and 2t + 1 of the depth in one register, and
the two that lie eight steps on in the next. Both get their way if four neighbouring words hold a
run, and word t holds what thread t needs. For 4-bit codes, these are the steps in each word:

    bits     31..28  27..24  23..20  19..16 | 15..12  11..8  7..4  3..0
    word 0       25      17       9       1 |     24     16     8     0
    word 1       27      19      11       3 |     26     18    10     2
    word 2       29      21      13       5 |     28     20    12     4
    word 3       31      23      15       7 |     30     22    14     6

So `word & 0x000F000F` is already a register of the fragment, and no code changes threads.
"""

from __future__ import annotations

from fusewright.ir.layout import Digit, Layout, Preferences

RUN = 32
"""A GEMV's thread takes at least this many steps of depth together."""
TERM_COLUMNS, FEW_ROWS, SORTED_ROWS = 8, 16, 64


def layout(columns: int, depth: int, per_word: int) -> Layout:
    """Each column is contiguous, and its words are ordered as the drawing above shows."""
    column = Digit("column", 1, columns)
    if per_word == 1:
        return Layout((column, Digit("depth", 1, depth)))
    span = 4 * per_word
    run = max(span, RUN)
    words = Digit("depth", run, -(-depth // run)), Digit("depth", span, run // span)
    fields = Digit("depth", 1, 2), Digit("depth", 8, per_word // 2)
    return Layout((column, *words, Digit("depth", 2, 4)), fields)


def fp8_layout(columns: int, depth: int, per_word: int) -> Layout:
    """In an MMA of bytes, thread t holds steps 4t to 4t + 3, and the four that lie 16 steps on."""
    usual = layout(columns, depth, per_word)
    if per_word < 4:
        return usual
    fields = Digit("depth", 1, 2), Digit("depth", 16, per_word // 4), Digit("depth", 2, 2)
    return Layout((*usual.words[:-1], Digit("depth", 4, 4)), fields)


def terms_layout(columns: int, groups: int, per_word: int) -> Layout:
    """One vector holds a group's scales for all the columns of a GEMV's program."""
    blocks = Digit("column", TERM_COLUMNS, -(-columns // TERM_COLUMNS))
    return Layout((blocks, Digit("depth", 1, groups), Digit("column", 1, TERM_COLUMNS)))


PREFERENCES = Preferences(
    FEW_ROWS,
    SORTED_ROWS,
    layout,
    terms_layout,
    joins_terms=True,
    multiplies_codes=True,
    prologue_columns=1024,
)
