"""Nested blocks of code, in which each value is defined once and as far out as possible.

This is all the common-subexpression elimination and loop-invariant code motion that the back ends
have. Each open block knows which loop variables it binds. `define` writes a value into the
innermost block that binds one of the value's variables, and remembers its name there. If the
emitter asks for `scales[group]` inside

    for group:
        for step:

then the load lands between the two headers, and every later request reuses it. A block that is
`sealed` stops this motion, because it guards loads or follows stores that they read.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusewright.backends.codegen.dialect import Dialect
from fusewright.ir.index import IndexLike, Var, var


@dataclass
class _Scope:
    sealed: bool
    lines: list[str] = field(default_factory=list)
    bound: set[Var] = field(default_factory=set)
    known: dict[Hashable, str] = field(default_factory=dict)


class Code:
    def __init__(self, dialect: Dialect):
        self._dialect, self._scopes = dialect, [_Scope(sealed=True)]
        self._uses, self._serial = Counter[str](), itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def comment(self, text: str) -> None:
        self.line(self._dialect.comment.format(text))

    def name(self, role: str) -> str:
        """A name that is new to the kernel: `row`, then `row2`, `row3` and so on."""
        self._uses[role] += 1
        is_bare = self._uses[role] == 1 and role not in self._dialect.reserved
        return role if is_bare else f"{role}{self._uses[role]}"

    def var(self, prefix: str, extent: IndexLike) -> Var:
        """A new variable of the index algebra, which orders the terms of a sum by `prefix`."""
        return var(f"{prefix}{next(self._serial)}", extent)

    def bind(self, variable: Var) -> None:
        """From here on, `variable` has a value."""
        self._scopes[-1].bound.add(variable)

    def has_values(self, variables: Collection[Var]) -> bool:
        return all(any(x in scope.bound for scope in self._scopes) for x in variables)

    @contextmanager
    def block(self, header: str = "", *, sealed: bool = True) -> Iterator[None]:
        """The lines of the body go under `header`. With no header, they stay where they are."""
        self._scopes.append(scope := _Scope(sealed))
        yield
        self._scopes.pop()
        if not header:
            self._scopes[-1].lines += scope.lines
            return
        self.line(header + self._dialect.opener)
        self._scopes[-1].lines += (f"    {line}" for line in scope.lines)
        if self._dialect.closer:
            self.line(self._dialect.closer)

    @contextmanager
    def phase(self, comment: str) -> Iterator[None]:
        """A sealed part of the kernel, under a comment that says what it does."""
        self.comment(comment)
        with self.block():
            yield

    def lookup(self, key: Hashable) -> str | None:
        return next((x.known[key] for x in reversed(self._scopes) if key in x.known), None)

    def remember(self, key: Hashable, text: str) -> None:
        self._scopes[-1].known[key] = text

    def define(
        self,
        key: Hashable,
        free: Collection[Var],
        emit: Callable[[], str],
        *,
        is_costly: bool = False,
    ) -> str:
        """The name of a value. The first time, `emit` writes it as far out as `free` allows.

        Only a costly one leaves a sealed scope, so it must be safe to compute anywhere.
        """
        if (found := self.lookup(key)) is not None:
            return found
        scopes = self._scopes
        stops = ((x.sealed and not is_costly) or not x.bound.isdisjoint(free) for x in scopes)
        depth = max((i for i, stop in enumerate(stops) if stop), default=0)
        self._scopes = scopes[: depth + 1]
        text = scopes[depth].known[key] = emit()
        self._scopes = scopes
        return text
