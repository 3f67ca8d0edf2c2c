"""The tasks of a contraction whose weights stream through registers, past staged activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol, TypeAlias

from fusewright.backends.cpu.builder import KernelBuilder, Span, Tile
from fusewright.backends.cpu.loops import tiles
from fusewright.backends.cpu.matmul import emit_epilogue
from fusewright.backends.cpu.pool import CACHE_LINE
from fusewright.backends.cpu.staging import Staging
from fusewright.ir import build
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.index import ONE, ZERO, Index, ceil_div, total
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Contraction, Weight, rewritten

COLUMNS = 32

Strips: TypeAlias = Callable[[], AbstractContextManager[list[Index]]]
"""Opens a loop over a task's columns, a few vectors at a time."""


class Stream(Protocol):
    def stage(self, activation: Expr, rows: Span, some: Span) -> None:
        """Readies some of a block's rows."""

    def multiply(self, result: Tile, weight: Weight, rows: Span, columns: Span) -> None: ...


def emit_streams(
    k: KernelBuilder, part: Contraction, staging: Staging, new_stream: Callable[[], Stream]
) -> None:
    counts = [ceil_div(section.column.extent, COLUMNS) for section in part.sections]
    most = max(len(section.weights) for section in part.sections)
    sums = [k.tile("sums", part.accumulator, staging.held, COLUMNS) for _ in range(most)]
    order = "crb" if staging.takes_turns else "brc"
    with tiles(k, part, staging.height, COLUMNS, order) as (batch, block, number):
        staging.enter(batch, block)
        stream, rows = (
            new_stream(),
            Span.block(part.row, block, staging.height, part.rows_of(batch)),
        )
        if part.filled:
            k.line(f"if (!{k.index(rows.count)}) continue;")
        with staging.missing(rows, total(counts)) as some:
            stream.stage(substitute(part.activation, {part.batch: batch}), rows, some)
        for position, section in zip(k.cases(number, counts), part.sections, strict=True):
            columns = Span.block(section.column, position, COLUMNS)
            section = rewritten(section, Rewriter({part.batch: batch}))
            for weight, tile in zip(section.weights, sums, strict=False):
                stream.multiply(tile, weight, rows, columns)
            emit_epilogue(k, section, sums, rows, columns)


def strips(k: KernelBuilder, columns: Span, vectors: int) -> Iterator[Strips]:
    """A block for a task that has all its columns, and one for a task that has fewer."""
    width, ragged = vectors * k.lanes, columns.end % COLUMNS is not ZERO

    @contextmanager
    def whole() -> Iterator[list[Index]]:
        with k.loop(COLUMNS // width) as part:
            yield [part * width + i * k.lanes + k.lane(k.lanes) for i in range(vectors)]

    @contextmanager
    def partly() -> Iterator[list[Index]]:
        with k.across(columns.count, columns.end) as (start, lane):
            yield [start + lane]

    if columns.end.high >= COLUMNS:
        with k.block(f"if ({k.index(columns.count)} == {COLUMNS})" if ragged else ""):
            yield whole
    if ragged:
        with k.block(f"if ({k.index(columns.count)} < {COLUMNS})"):
            yield partly


def prefetch(k: KernelBuilder, value: Expr, step: Index, ahead: int) -> None:
    """Asks for the lines that `value` will read when the loop at `step` is so much further on."""
    for load in find("load", value) if step.atom else ():
        (x,), lane = load.indices, k.lane_of(load)
        later = Rewriter({step.atoms[0]: step + ahead}).index(x)
        starts_line = x.offset * load.dtype.itemsize % CACHE_LINE == 0
        # An index that is itself loaded at each step must not be read past its end.
        known = all(step.atom not in atom.free for atom in loaded_atoms([x]))
        if lane and x.stride(lane) is ONE and later is not x and starts_line and known:
            address = k.address(build.load(load.attr, [later]))
            k.define(address, load.free, partial(_request, k, address))


def _request(k: KernelBuilder, address: str) -> str:
    # Into the second cache, which keeps more requests in flight than the first.
    k.line(f"__builtin_prefetch({address}, 0, 2);")
    return address
