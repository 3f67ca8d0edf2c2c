"""Substitution into expressions and indices. Everything is simplified again on the way up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fusewright.ir import build, index
from fusewright.ir.expr import Expr
from fusewright.ir.index import Atom, Index, IndexLike, Var, as_index
from fusewright.ir.ops import Op


class Rewriter:
    """Rebuilds expressions from the leaves up, with some of their parts replaced.

    Fusion is substitution, so nearly every pass goes through here. There are five ways to say what
    changes, and they combine:

    - `atoms` maps loop variables, symbols or other atoms to indices. All are replaced at once, so
      `{i: j, j: i}` is a transpose.
    - `exact` maps whole subexpressions, as they are before rewriting, to their replacements.
    - `loads` is called on each load, after its indices have been rewritten.
    - `holes` is called on each hole, likewise.
    - `operations` is called on each scalar operation, after its operands have been rewritten.

    A replacement is not rewritten again, but all that lies above it is built anew, and so
    simplified:

    >>> from fusewright.ir.index import var
    >>> k, group, lane = var("k", 64), var("group", 2), var("lane", 32)
    >>> in_first_half = build.op(Op.LT, build.index(k), 32)
    >>> Rewriter({k: group * 32 + lane}).index(k // 32)
    group
    >>> Rewriter({k: lane})(in_first_half)
    True

    A rewriter remembers its results. Use one for many expressions, and what they share is rewritten
    once.
    """

    def __init__(
        self,
        atoms: Mapping[Any, IndexLike] | None = None,
        *,
        loads: Callable[[Expr], Expr] | None = None,
        holes: Callable[[Expr], Expr] | None = None,
        exact: Mapping[Expr, Expr] | None = None,
        operations: Callable[[Expr], Expr] | None = None,
    ):
        pairs = ((atom, as_index(new)) for atom, new in (atoms or {}).items())
        self._atoms: dict[Atom, Index] = {a: new for a, new in pairs if new is not as_index(a)}
        self._leaves, self._operations = {Op.LOAD: loads, Op.HOLE: holes}, operations
        self._exprs: dict[Expr, Expr] = dict(exact or {})
        self._indices: dict[Index, Index] = {}
        # Where only loop variables change, a subexpression that uses none of them is skipped.
        others = loads or holes or exact or operations
        only_vars = not others and all(isinstance(a, Var) for a in self._atoms)
        self._changing = frozenset(self._atoms) if only_vars else None

    def __call__(self, root: Expr) -> Expr:
        done, changing, stack = self._exprs, self._changing, [root]
        if root in done:
            return done[root]
        if changing is not None and changing.isdisjoint(root.free):
            return root
        while stack:  # `postorder` is too slow for the compiler's innermost loop.
            e = stack[-1]
            for child in e.children:
                if child in done:
                    continue
                if changing is None or not changing.isdisjoint(child.free):
                    stack.append(child)
                    break
                done[child] = child
            else:
                done[stack.pop()] = self._rebuild(e)
        return done[root]

    def index(self, x: Index) -> Index:
        if self._changing is not None and self._changing.isdisjoint(x.free):
            return x
        if not self._atoms and not x.loaded:
            return x
        if x not in self._indices:
            self._indices[x] = x.map_atoms(self._atom)
        return self._indices[x]

    def var(self, old: Var) -> Var:
        """A loop variable, renamed or with its extent rewritten."""
        new = self._atoms[old].atom if old in self._atoms else None
        return new if isinstance(new, Var) else Var(old.name, self.index(old.extent))

    def _atom(self, atom: Atom) -> IndexLike:
        if atom in self._atoms:
            return self._atoms[atom]
        match atom:
            case Var():
                return self.var(atom)
            case index.Div():
                return self.index(atom.x) // self.index(atom.by)
            case index.Mod():
                return self.index(atom.x) % self.index(atom.by)
            case index.Clamp():
                return index.clamp(self.index(atom.x), atom.top and self.index(atom.top))
            case index.Loaded():
                return build.to_index(self(atom.value), self.index(atom.limit), atom.trusted)
        assert isinstance(atom, index.Symbol)
        return atom

    def _rebuild(self, e: Expr) -> Expr:
        """`e` over its children, which have all been rewritten."""
        args = tuple(map(self._exprs.__getitem__, e.args))
        if not e.indices:
            new = e if args == e.args else build.make(e.op, e.dtype, *args)
            new = self._operations(new) if self._operations else new
        elif e.op in self._leaves:
            indices = tuple(map(self.index, e.indices))
            new = e if indices == e.indices else Expr(e.op, e.dtype, (), indices, e.attr)
        elif e.op is Op.INDEX:
            new = build.index(self.index(e.indices[0]), e.dtype)
        elif e.op is Op.FOLD:
            new = build.fold(e.attr, self.var(e.var), args[0])
        else:
            indices = as_index(self.var(e.var)), *map(self.index, e.indices[1:])
            new = Expr(e.op, e.dtype, args, indices, e.attr)
        return replace(new) if (replace := self._leaves.get(e.op)) else new


def substitute(e: Expr, atoms: Mapping[Any, IndexLike]) -> Expr:
    return Rewriter(atoms)(e)
