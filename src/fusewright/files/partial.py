"""Folders for outputs and cache entries in the making.

Each is locked for as long as its maker lives, so that what a killed process left can be removed.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "fusewright-partial-", "lock"
_TO_LOCK = 600
"""More seconds than a maker can need between making its folder and locking it."""
_unfinished: set[Path] = set()


@contextmanager
def workplace(root: Path) -> Iterator[Path]:
    place = root / f"{_PREFIX}{os.urandom(8).hex()}"
    try:
        _unfinished.add(place)
        place.mkdir(0o700)
        with (place / _LOCK).open("wb", buffering=0) as lock:
            with suppress(OSError):  # Where there are no locks, nothing is swept.
                fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(b"held")
            yield place
    finally:
        shutil.rmtree(place, ignore_errors=True)
        _unfinished.discard(place)


def abandon() -> None:
    """Removes this process's own, before it exits without unwinding."""
    for place in [*_unfinished]:
        shutil.rmtree(place, ignore_errors=True)


def sweep(root: Path) -> None:
    """Removes what killed processes left."""
    for place in root.glob(_PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):
            if _is_abandoned(place):
                shutil.rmtree(place)


def _is_abandoned(place: Path) -> bool:
    with suppress(FileNotFoundError), (place / _LOCK).open("r+b") as lock:
        if os.fstat(lock.fileno()).st_size:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return time.time() - place.stat().st_mtime > _TO_LOCK
