"""Progress of long work, on stderr."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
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


def track(title: str, items: Collection[T]) -> Iterable[T]:
    if sys.stderr.isatty():
        from rich import console, progress

        return progress.track(items, title, console=console.Console(stderr=True), transient=True)
    print(f"{title}...", file=sys.stderr, flush=True)
    return items
