"""Tail fusion: run a small loop at the end of a matmul's launch, to save a launch of its own.

An epilogue sees only one tile's accumulators, so it cannot reduce across them. But if one task
computes everything that a piece of the loop reads, the task can store its results and then run
that piece, with no barrier between tasks. There are two such cases:

- A task takes whole rows of a narrow matmul. A router's `topk(x @ w)`, with 8 columns, reads only
  its own row of the logits.
- A task takes some columns of every item of a mixture of experts. The sum over a token's experts,
  `(y * gates).sum(1)`, reads only its own column of `y`.

The loop is recounted to have the matmul's rows, or its columns. It is attached if the index algebra
then proves that each step of that axis reads only what the same step has stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations

from fusewright.ir import index
from fusewright.ir.expr import Expr, walk
from fusewright.ir.graph import Node
from fusewright.ir.index import ONE, Index, Var, as_index, delinearize, linearize, var
from fusewright.ir.limits import Limits
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Contraction, Loop, TailAxis, exprs_in, loads_in, places_in, rewritten
from fusewright.passes.fusion.fuse import Fused, together
from fusewright.passes.launches.expert_sort import is_sortable


def attach_tail_loops(
    kernels: Iterable[Fused], aliases: Mapping[Node, Node], limits: Limits
) -> list[Fused]:
    done: list[Fused] = []
    for kernel in kernels:
        shares_memory = any(node in aliases for node in kernel.stored)
        may_join = done and limits.joins_folds and not shares_memory
        joined = _joined(done[-1], kernel, limits) if may_join else None
        if joined and limits.fits(arrays=len(joined.arrays)):
            done[-1] = joined
        else:
            done.append(kernel)
    return done


def _tail_axis(part: Contraction, limits: Limits) -> tuple[TailAxis, Var] | None:
    """The axis along which tasks can divide the matmul, each taking the whole of the other."""
    if is_sortable(part):
        return ("column", part.sections[0].column) if len(part.sections) == 1 else None
    columns = part.typical_columns
    narrow = limits.fits(tail_columns=columns, tail_weights=columns * part.depth.extent.typical)
    return ("row", part.row) if narrow and part.batch.extent is ONE else None


def _joined(kernel: Fused, tail: Fused, limits: Limits) -> Fused | None:
    """One kernel for both, if `kernel` is a lone matmul and `tail` a loop that can follow it."""
    match kernel.parts, tail.parts:
        case (Contraction() as part,), (Loop() as first,) if found := _tail_axis(part, limits):
            role, axis = found
        case _:
            return None
    stores = places_in(part)

    def is_local(loop: Loop) -> bool:
        # The matmul and the loops alike call a row `m` and a column `n`.
        # An update writes over the copy of its base, so its stores must stay as its loads do.
        touched = *loads_in(loop), *places_in(loop)
        reads = [load for load in touched if load.attr.key in kernel.stored]
        places = ([x for x in stores if x.attr is load.attr] for load in reads)
        return bool(reads) and all(map(partial(_stays, axis), reads, places))

    if not (loop := next(filter(is_local, _recounted(first, role, axis.extent)), None)):
        return None
    loops = *part.tail_loops, loop
    if not limits.fits(joined_parts=len(loops), epilogue_operations=len(walk(*exprs_in(loops)))):
        return None
    part, unfused = replace(part, tail_axis=role, tail_loops=loops), kernel.unfused or (kernel,)
    return replace(together(kernel, tail), parts=(part,), unfused=(*unfused, tail))


def _recounted(loop: Loop, role: TailAxis, extent: Index) -> Iterator[Loop]:
    """The same loop, in each order that gives it `extent` rows, or columns."""
    if (loop.row if role == "row" else loop.column).extent is extent:
        yield loop
    rest = index.exact_quotient(loop.row.extent * loop.column.extent, extent)
    if rest is None:
        return
    row, column = map(var, "mn", (extent, rest) if role == "row" else (rest, extent))
    for flat in (linearize([a, b], [a.extent, b.extent]) for a, b in permutations((row, column))):
        old = delinearize(flat, [loop.row.extent, loop.column.extent])
        moved = Rewriter(dict(zip((loop.row, loop.column), old, strict=True)))
        new = Loop(row, column, rewritten(loop.stores, moved))
        if new.has_row_folds == loop.has_row_folds:
            yield new


def _stays(axis: Var, load: Expr, places: list[Expr]) -> bool:
    """Whether a load reads only what was stored at the same step of `axis`."""
    if axis.extent is ONE:
        return bool(places)
    stride = places[0].indices[0].stride(axis) if places else None
    offsets = (access.indices[0] for access in (load, *places))
    return stride is not None and all(x // stride % axis.extent is as_index(axis) for x in offsets)
