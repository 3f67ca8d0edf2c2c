"""How the kernels like their weights and rows."""

from __future__ import annotations

from fusewright.backends.cpu import fours, partial_dots
from fusewright.backends.cpu.gemm import ROWS
from fusewright.backends.cpu.gemv import FEW_ROWS
from fusewright.backends.cpu.gemv_tasks import COLUMNS
from fusewright.backends.cpu.toolchain import Isa
from fusewright.ir.layout import Digit, Layout, Preferences, in_blocks


def layout(columns: int, depth: int, per_word: int) -> Layout:
    """A lane owns a column, so nothing is summed across lanes, and a task reads one stream."""
    is_one_block = columns < 2 * COLUMNS and columns % 8 == 0  # Padding would be much of it.
    return in_blocks(columns if is_one_block else COLUMNS, columns, depth, per_word)


def int8_layout(columns: int, depth: int, per_word: int) -> Layout:
    """Four steps in a row lie a byte apart, so that one mask readies them for a dot product."""
    plain = layout(columns, depth, per_word)
    fields = Digit("depth", 1, 4), Digit("depth", 4, per_word // 4)
    return plain._replace(fields=fields) if per_word > 4 else plain


def keys_layout(columns: int, runs: int, per_word: int) -> Layout:
    """A run's keys for all columns lie side by side."""
    return Layout((Digit("depth", 1, runs), Digit("column", 1, columns)))


def preferences_for(isa: Isa) -> Preferences:
    return PREFERENCES._replace(
        keys_layout=keys_layout if isa.lanes == partial_dots.LANES else None,
        shuffles_bytes=isa.lanes == fours.LANES,
    )


PREFERENCES = Preferences(
    FEW_ROWS,
    ROWS,
    layout,
    layout,
    fills_words=True,
    finds_runs=True,
    reads_codebooks=True,
    int8_layout=int8_layout,
    invariant=True,
    has_radix_sort=True,
    shares_fills=True,
)
