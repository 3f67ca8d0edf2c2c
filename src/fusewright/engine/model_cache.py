"""A compiled model in the cache: one file with its repacked weights, which later runs map."""

from __future__ import annotations

import logging
import mmap
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fusewright import cache
from fusewright.backends.compiled_plan import CompiledPlan
from fusewright.backends.interface import Backend, Memory
from fusewright.collector import collector_paused
from fusewright.driver.executable import Executable
from fusewright.driver.runner import Runner
from fusewright.errors import held_warnings, warn_of
from fusewright.files.mapping import ALIGNMENT, in_huge_pages, mapped
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import Array

OFFSET_BYTES, PIECE = 8, 1 << 18
log = logging.getLogger(__name__)


def _contents(
    compiled: CompiledPlan, weights: Iterable[Memory], warned: list[str], beside: Sequence[Memory]
) -> Iterator[memoryview]:
    """The file's bytes: the aligned weights, a pickle of all else, and that pickle's offset."""
    locations: list[object] = []
    start = 0
    for array in map(to_numpy, weights):
        if (
            twin := next((i for i, x in enumerate(beside) if _is_same(array, x)), None)
        ) is not None:
            locations.append(twin)
            continue
        locations.append((array.shape, array.dtype, start))
        padding = bytes(-array.nbytes % ALIGNMENT)
        yield from (array.reshape(-1).view(np.uint8).data, memoryview(padding))
        start += array.nbytes + len(padding)
    yield memoryview(pickle.dumps((compiled, locations, warned)) + start.to_bytes(OFFSET_BYTES))


def _is_same(array: Array, other: Memory) -> bool:
    """Most differ in their first bytes, which spares a device the copy of the rest."""
    if tuple(other.shape) != array.shape:
        return False
    ours, theirs = array.reshape(-1), other.reshape(array.size)
    for start in range(0, array.size, PIECE):
        a, b = (to_numpy(x[start : min(start + PIECE, array.size)]) for x in (ours, theirs))
        if a.dtype != b.dtype or a.tobytes() != b.tobytes():
            return False
    return True


def cached_executable(
    identity: object,
    backend: Backend,
    make: Callable[[], tuple[CompiledPlan, Iterable[Memory]]],
    beside: Sequence[Memory] = (),
) -> Executable:
    """Calls `make` only if the cache has no entry, and repeats the warnings that it gave.

    A weight that equals one of `beside` is not held twice. `identity` must then cover those too.
    """

    @collector_paused()
    def write(path: Path) -> None:
        with held_warnings() as warned:
            compiled, weights = make()
            with path.open("wb") as file:
                file.writelines(in_huge_pages(_contents(compiled, weights, warned, beside)))

    def read(path: Path) -> mmap.mmap:
        with path.open("rb") as file:
            return mapped(file)

    pickler = sys.version_info[:2], np.__version__
    data = cache.entry("models", (identity, backend.fingerprint, pickler), ".bin", write, read)
    pickle_start = int.from_bytes(data[-OFFSET_BYTES:])
    with collector_paused():
        compiled, locations, warned = pickle.loads(data[pickle_start:-OFFSET_BYTES])
    warn_of(warned)
    arrays = [
        beside[x] if isinstance(x, int) else np.ndarray(x[0], x[1], data, x[2]) for x in locations
    ]
    before = time.perf_counter()
    with backend.active():
        weights = [backend.copy(x) if backend.view(x) is None else x for x in arrays]
    log.debug("read the weights in %.3f s", time.perf_counter() - before)
    return Executable(Runner(backend, compiled, weights))
