"""Fuse a scan's step: decide which of its tensors a task keeps, and in which order it makes them.

A task keeps the carries, their next values, and each fold that depends on a carry. All else is
substituted into its readers. A next value takes over its carry's memory if it reads the carry only
at its own position, and all other readers of the carry can run before it. So a delta rule is

    recalled = sum(state * decay * key)
    state    = state * decay + key * (value - recalled) * beta      in place
    out      = sum(state * query)

Otherwise, as for a window that shifts, the next value is copied to the carry at the step's end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.ir import build
from fusewright.ir.expr import Expr, find, postorder, walk
from fusewright.ir.graph import Compute, axes_of
from fusewright.ir.index import Var
from fusewright.ir.ops import Op
from fusewright.ir.recurrence import Definition, Recurrence
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.passes.graph.rebuild import is_tangled

MAX_INLINED = 128
"""A value of more operations is kept, so that no formula grows without bound."""

Inline: TypeAlias = Callable[[Expr], Expr]


class Step:
    """`inline` substitutes the producers outside the loop."""

    def __init__(self, loop: Recurrence, inline: Inline):
        self.carries = {x.name: x._replace(body=inline(x.body)) for x in loop.carries}
        self.following = dict(zip(self.carries, loop.following, strict=True))
        self.kept: dict[str, Definition] = {}
        self._inlined: dict[str, Compute] = {}
        self.expand = Rewriter(holes=self._read)
        """Substitutes the values that are not kept."""
        self._homes: dict[str, str] = {}
        self.moved = Rewriter(holes=self._at_home)
        """After `schedule`, it reads each next value that took over a carry from that carry."""
        for name, axes, body in loop.values:
            if body.op is Op.FOLD:  # A name of its own keeps it from capturing another's variable.
                over = Var(f"r{name}", body.var.extent)
                body = build.fold(body.attr, over, substitute(body.args[0], {body.var: over}))
            value = Definition(name, axes, self.expand(inline(body)))
            exprs = walk(value.body)
            is_long = sum(bool(e.args) for e in exprs) > MAX_INLINED or any(map(is_tangled, exprs))
            folds_state = body.op is Op.FOLD and any(e.op is Op.HOLE for e in exprs)
            if is_long or folds_state or name in loop.following:
                self.kept[name] = value
            else:
                self._inlined[name] = Compute(shape=value.shape, dtype=body.dtype, body=value.body)

    def _read(self, hole: Expr) -> Expr:
        return self._inlined[hole.attr].at(hole.indices) if hole.attr in self._inlined else hole

    def _at_home(self, hole: Expr) -> Expr:
        return build.hole(self._homes.get(hole.attr, hole.attr), hole.dtype, *hole.indices)

    def keep(self, axes: Sequence[Var], body: Expr) -> Expr:
        """Adds a value to the end of the step, and gives its element at `axes`."""
        own = axes_of([axis.extent for axis in axes])
        name, body = f"e{len(self.kept)}", substitute(body, dict(zip(axes, own, strict=True)))
        self.kept[name] = Definition(name, own, body)
        return build.hole(name, body.dtype, *axes)

    def prune(self, *roots: Expr) -> None:
        """Drops the tensors that `roots` do not need, in this step or in a later one."""

        def needs(name: str) -> list[str]:
            return [self.following[name]] if name in self.carries else reads(self.kept[name].body)

        live = set(postorder(reads(*roots), needs))
        self.carries = {name: x for name, x in self.carries.items() if name in live}
        self.kept = {name: x for name, x in self.kept.items() if name in live}

    def copy_to(self, carry: str) -> Definition:
        return self.carries[carry]._replace(body=self.kept[self.following[carry]].element)

    def schedule(self, outputs: Sequence[Definition]) -> list[Definition]:
        """All assignments of one step and its `outputs`, in order. They may bear carries' names."""
        pending = {**self.kept, **{x.name: x for x in outputs}}
        needs = {name: set(reads(x.body)) for name, x in pending.items()}
        waiting, homes = list(self.carries), self._homes
        order: list[Definition] = []

        def can_overwrite(carry: str, value: Definition) -> bool:
            own = (x for x in find(Op.HOLE, value.body) if x.attr == carry)
            is_last = not any(carry in needs[name] for name in pending if name != value.name)
            return is_last and all(x is self.carries[carry].element for x in own)

        def replaced_by(value: Definition) -> list[str]:
            return [carry for carry in waiting if self.following[carry] == value.name]

        def urgency(value: Definition) -> int:
            """A next value that would need a copy waits, in case its carry's readers finish."""
            carries = replaced_by(value)
            return bool(carries) and not any(can_overwrite(x, value) for x in carries)

        while pending:
            value = min(
                (x for x in pending.values() if needs[x.name].isdisjoint(pending)), key=urgency
            )
            if home := next((x for x in replaced_by(value) if can_overwrite(x, value)), None):
                waiting.remove(homes.setdefault(value.name, home))
            order.append(pending.pop(value.name))
        order += map(self.copy_to, waiting)
        renamed = (Definition(homes.get(x.name, x.name), x.axes, self.moved(x.body)) for x in order)
        return [x for x in renamed if x.body is not x.element]


def reads(*exprs: Expr) -> list[str]:
    return [hole.attr for hole in find(Op.HOLE, *exprs)]
