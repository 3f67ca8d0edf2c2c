"""An executable with its repacked weights as one cache entry, which later runs map and use."""

from __future__ import annotations

import gc
import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fusewright import cache
from fusewright.backends.interface import Backend, Memory
from fusewright.driver.executable import Built, Executable
from fusewright.errors import Error
from fusewright.ir.arrays import to_numpy

ALIGNMENT = 256
TRAILER = 8


@contextmanager
def _collector_paused() -> Iterator[None]:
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


def cached(
    content: object, backend: Backend, make: Callable[[], tuple[Built, Iterable[Memory]]]
) -> Executable:
    """The file holds the weights, then a pickle of the rest, then where that pickle starts."""

    @_collector_paused()
    def write(path: Path) -> None:
        built, weights = make()
        places = []
        with path.open("wb") as file:
            for array in map(to_numpy, weights):
                places.append((array.shape, array.dtype, file.tell()))
                file.write(array.reshape(-1).view(np.uint8).data)
                file.write(bytes(-file.tell() % ALIGNMENT))
            start = file.tell()
            file.write(pickle.dumps((built, places)) + start.to_bytes(TRAILER))

    path = cache.entry("models", (content, backend.fingerprint), ".bin", write)
    try:
        with path.open("rb") as file:
            # A private mapping, because torch wants to be able to write to what it is shown.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        built, places = pickle.loads(data[int.from_bytes(data[-TRAILER:]) : -TRAILER])
        arrays = [np.ndarray(shape, dtype, data, start) for shape, dtype, start in places]
    except (OSError, ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise Error(f"{path} is damaged: {error}", hint="delete it, and it is made again") from None
    with backend.active():
        weights = [backend.copy(x) if backend.view(x) is None else x for x in arrays]
    return Executable(backend, built, weights)
