"""Interning (hash consing): values that are equal exactly when they are the same object."""

from __future__ import annotations

from typing import Any, Self
from weakref import _remove_dead_weakref, ref  # type: ignore[attr-defined]


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_table: dict[tuple[Any, ...], _Entry] = {}
"""A `WeakValueDictionary` would take twice as long, in the compiler's innermost loop."""


def _forget(entry: _Entry, table: Any = _table, remove: Any = _remove_dead_weakref) -> None:
    """One atomic step, with no lock: at exit, a daemon thread may hold one for ever."""
    remove(table, entry.key)


class Interned:
    """An immutable value that exists once for each tuple of fields.

    Calling the class looks its arguments up in a table, and builds an object only if there is none.
    The fields are interned too, so the look-up hashes a few pointers however large the value is.
    Comparing two formulas is then `a is b`, common subexpressions are shared with no pass to find
    them, and whatever `_setup` derives is derived once. The table is weak, so it keeps nothing
    alive.

    >>> from fusewright.ir.index import var
    >>> i = var("i", 8)
    >>> (i + 1) * 2 is 2 + i + i
    True
    """

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        entry = _table.get(key := (cls, fields))
        found: Self | None = entry() if entry else None
        if found is not None:
            return found
        new = object.__new__(cls)
        new.fields = fields
        new._setup(*fields)
        entry = _Entry(new, _forget)
        entry.key = key
        while (first := _table.setdefault(key, entry)) is not entry:
            other: Self | None = first()  # Another thread has built it meanwhile, or it is dead.
            if other is not None:
                return other
            _forget(first)
        return new

    def _setup(self, *fields: Any) -> None:
        """Takes the place of `__init__`, which Python would run again on every look-up."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields
