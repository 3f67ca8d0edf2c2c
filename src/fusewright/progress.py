"""Progress of long work, on stderr."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def stage(title: str) -> Iterator[None]:
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True, markup=False).status(title):
            yield
    else:
        print(f"{title}...", file=sys.stderr, flush=True)
        yield


def track(title: str, items: Iterable[T], count: int | None = None) -> Iterable[T]:
    """`count` is for items that have no length."""
    if sys.stderr.isatty():
        from rich import console, progress

        screen = console.Console(stderr=True)
        return progress.track(items, title, count, console=screen, transient=True)
    print(f"{title}...", file=sys.stderr, flush=True)
    return items
