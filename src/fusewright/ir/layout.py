"""What a back end tells the passes: where its row regimes end, and how it likes its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir.index import Index, as_index, delinearize, linearize, total
from fusewright.ir.limits import Limits

Axis: TypeAlias = Literal["column", "depth"]


class Digit(NamedTuple):
    """One digit of a position in mixed radix: `axis // stride % extent`."""

    axis: Axis
    stride: int
    extent: int


class Layout(NamedTuple):
    """A matrix in memory, as an order of the digits of its two axes, slowest first.

    A plain K x N matrix has the words `(Digit("depth", 1, K), Digit("column", 1, N))`. With eight
    steps of depth in each word, the first becomes `Digit("depth", 8, K // 8)`, and the fields are
    `(Digit("depth", 1, 8),)`.
    """

    words: tuple[Digit, ...]
    fields: tuple[Digit, ...] = ()
    """The digits that pick a field inside a 32-bit word, lowest field last."""


def in_blocks(width: int, columns: int, depth: int, per_word: int) -> Layout:
    """Blocks of `width` columns, each contiguous: `[column block][word of depth][column]`."""
    blocks = Digit("column", width, -(-columns // width))
    words = blocks, Digit("depth", per_word, -(-depth // per_word)), Digit("column", 1, width)
    return Layout(words, (Digit("depth", 1, per_word),))


def position(digits: Sequence[Digit], at: Mapping[Axis, Index]) -> Index:
    """The number of the word, or of the field, that holds the element `at`."""
    values = [at[digit.axis] // digit.stride % digit.extent for digit in digits]
    return linearize(values, [digit.extent for digit in digits])


def offset_on_axis(digits: Sequence[Digit], flat: Index, axis: Axis) -> Index:
    """What the number of a word or a field adds to an element's position on `axis`."""
    values = delinearize(flat, [as_index(digit.extent) for digit in digits])
    return total(x * d.stride for x, d in zip(values, digits, strict=True) if d.axis == axis)


class Preferences(NamedTuple):
    """All that the passes know of a target."""

    few_rows: int
    """The most rows that count as `Regime.FEW`."""
    sorted_rows: int
    """The rows of one tile of a grouped GEMM, whose rows are sorted by expert."""
    layout: Callable[[int, int, int], Layout]
    """A bound weight's layout, from its columns, its depth and the number of values in a word."""
    terms_layout: Callable[[int, int, int], Layout]
    """The same for a group's terms, such as scales and zero points. Its depth counts groups."""
    fills_words: bool = False
    """Whether a word may hold any number of codes, and not only a power of two."""
    joins_terms: bool = False
    """Whether a group's narrow terms should share an element, so that one load gets them all."""
    multiplies_codes: bool = False
    """Whether its GEMM takes int8 or float8 codes on both sides. See `Contraction.exact_codes`."""
    reads_codebooks: bool = False
    """Whether weights from vector codebooks have a kernel, which reads their keys as they lie."""
    keys_layout: Callable[[int, int, int], Layout] | None = None
    """The layout for the keys of additive codebooks, if a second kernel wants those repacked."""
    shuffles_bytes: bool = False
    """Whether it looks up a table of 16 floats a byte at a time, so that narrow ones are faster."""
    prologue_columns: float = math.inf
    """With few rows and more columns than this, a prologue is better off as its own launch."""
    finds_runs: bool = False
    """Whether its attention takes `RowRuns`."""
    tall_tile_tokens: float = math.inf
    """From so many tokens on, a ragged attention is better off with tiles of twice the rows."""
    int8_layout: Callable[[int, int, int], Layout] | None = None
    """The layout for weights that meet int8 activations, if the target has such kernels."""
    fp8_layout: Callable[[int, int, int], Layout] | None = None
    """The same for fp8 activations."""
    limits: Limits = Limits()
    has_radix_sort: bool = False
    """Whether the target has a kernel for a `RadixSort`. Other targets get a merge sort."""
    shares_fills: bool = False
    """Whether weights that differ only in their number of columns share the kernel that repacks."""
    invariant: bool = False
    """Whether every regime must give a row the same bits. See `KernelSpec.invariant`."""

    def for_invariance(self) -> Preferences:
        """On a GPU, a fold's order follows the block's threads, which a matmul's tile would set."""
        limits = self.limits._replace(joins_folds=False)
        changed = self._replace(invariant=True, limits=limits, tall_tile_tokens=math.inf)
        return self if self.invariant else changed

    def for_int8(self) -> Preferences:
        layout = self.int8_layout
        return self._replace(layout=layout, fills_words=False) if layout else self
