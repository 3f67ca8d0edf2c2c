"""Compute once, before a scan's loop, what is the same at every step.

In Mamba's `exp(dt[t, d] * -exp(a[d, n]))`, the factor `-exp(a[d, n])` becomes one more tensor of
the task. It is then also laid out as the state is, and on a GPU it stays in registers. Only what is
no larger than a carry is kept, so a step's weight matrix is still read where it lies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import build
from fusewright.ir.expr import Expr, loaded_atoms, walk
from fusewright.ir.index import ONE, ZERO, Var, product
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Assignment, Scan

MAX_KEPT = 4


def keep_invariants(part: Scan, parallel: Sequence[Var]) -> Scan:
    """A hole still has an index for each of `parallel` but the first, which counts sequences."""
    if part.time.extent is ONE:
        return part
    room = max((product(x.extent for x in phase.axes).typical for phase in part.before), default=0)
    kept: dict[Expr, Assignment] = {}
    found: dict[Expr, Expr] = {}
    pending, seen = [x.value for x in part.step if isinstance(x, Assignment)], set[Expr]()
    for e in (x for x in pending if x not in seen):
        seen.add(e)
        inner = sorted(e.free - {*parallel}, key=lambda x: x.name)
        if not _is_invariant(e, part.time) or product(x.extent for x in inner).typical > room:
            pending += e.args
            continue
        axes = tuple(Var(f"a{i}", x.extent) for i, x in enumerate(inner))
        value = substitute(e, dict(zip(inner, axes, strict=True)))
        along = [x if x in e.free else ZERO for x in parallel[1:]]
        if value not in kept and len(kept) < MAX_KEPT:
            kept[value] = Assignment(
                axes, build.hole(f"k{len(kept)}", e.dtype, *axes, *along), value
            )
        if value in kept:
            found[e] = build.hole(kept[value].local.attr, e.dtype, *inner, *along)
    read = Rewriter(exact=found)
    step = (replace(x, value=read(x.value)) if isinstance(x, Assignment) else x for x in part.step)
    return replace(part, before=(*part.before, *kept.values()), step=tuple(step))


def _is_invariant(e: Expr, time: Var) -> bool:
    """A checked gather stays in the loop, since a scan of no steps must not report it."""
    exprs = [] if time in e.free else walk(e)
    is_checked = any(atom.checked for x in exprs for atom in loaded_atoms(x.indices))
    kinds = {x.op for x in exprs}
    return Op.LOAD in kinds and Op.HOLE not in kinds and not is_checked
