"""Progress of long work, on stderr."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

LOG_SECONDS = 30
"""Where stderr is no terminal, it gets a line this often."""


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
    return _logged(title, items, length_hint(items, count or 0))


def _logged(title: str, items: Iterable[T], count: int) -> Iterator[T]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if count and time.monotonic() - last > LOG_SECONDS:
            print(f"{title}: {done} of {count}", file=sys.stderr, flush=True)
            last = time.monotonic()
        yield item
