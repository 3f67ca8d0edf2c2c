"""Pausing Python's search for cycles."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.concurrency import atomic

_pauses: set[object] = set()
"""Of all threads. There are none if the user has stopped the collector."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and few cycles. Looking for those takes a sixth of it."""
    pause = object()
    try:
        with atomic:
            if _pauses or gc.isenabled():
                _pauses.add(pause)
                gc.disable()
        yield
    finally:
        with atomic:
            if _pauses == {pause}:
                _resume()
            _pauses.discard(pause)


def _resume() -> None:
    if _pauses:
        if not gc.get_freeze_count():  # This makes them all old, so that no search is due.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume)
