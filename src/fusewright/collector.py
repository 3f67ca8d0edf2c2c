"""Pausing Python's search for cycles."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and few cycles. Looking for those takes a sixth of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This makes them all old, so that no search is due.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
