"""Values that are equal exactly when they are the same object."""

from __future__ import annotations

from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

from fusewright.concurrency import atomic


class Interned:
    """An immutable value that exists once for each tuple of fields."""

    _table: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        found: Self | None = cls._table.get(key := (cls, fields))
        if found is not None:
            return found
        new = super().__new__(cls)
        new.fields = fields
        new._setup(*fields)
        with atomic:  # A weak dictionary's setdefault is not atomic.
            first: Self = cls._table.setdefault(key, new)
        return first

    def _setup(self, *fields: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields
