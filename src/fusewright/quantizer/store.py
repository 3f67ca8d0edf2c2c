"""Keeps each finished step of a quantizer on disk, so that a run that was killed can go on."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from fusewright import cache
from fusewright.ir.dtypes import Array

Saved: TypeAlias = dict[str, Callable[[], Array]]
"""By name, what reads an array again."""


class Store:
    """A step is an entry of the cache. That may evict it, so this run reads a copy in `spill`."""

    def __init__(self, identity: object, spill: IO[bytes]):
        self._identity, self._spill = identity, spill

    def within(self, *identity: object) -> Store:
        """For steps that also depend on these things."""
        return Store((self._identity, identity), self._spill)

    def step(self, name: object, make: Callable[[], Mapping[str, Array]]) -> Saved:
        """Calls `make` only if no run has finished this step."""

        def write(path: Path) -> None:
            made = make()
            np.savez(path, np.array([*made], str), *made.values())

        def read(path: Path) -> dict[str, Array]:
            with np.load(path) as held:
                return {x: held[f"arr_{i}"] for i, x in enumerate(held["arr_0"].tolist(), 1)}

        found = cache.entry("quantize", (self._identity, name), ".npz", write, read)
        return {name: self._spilled(x) for name, x in found.items()}

    def _spilled(self, array: Array) -> Callable[[], Array]:
        start = self._spill.seek(0, os.SEEK_END)
        np.save(self._spill, array)
        return partial(self._read, start)

    def _read(self, start: int) -> Array:
        self._spill.seek(start)
        return np.asarray(np.load(self._spill))
