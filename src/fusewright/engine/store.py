"""`Store`: a network's prefix cache, and arrays of states that grow and shrink with it."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.engine.forward import Forward
from fusewright.engine.paging.cache import PrefixCache
from fusewright.engine.paging.pool import Size
from fusewright.errors import OutOfMemory


class Shrunk(OutOfMemory):
    """The arrays could not grow, and stay as large as they were. The cache must start over."""


class Store:
    def __init__(self, forward: Forward, pools: Mapping[str, Size]):
        self._forward, self._pools = forward, dict(pools)
        self.start_over()

    def start_over(self) -> None:
        """With an empty cache."""
        forward = self._forward
        self.cache = PrefixCache(self._pools, forward.page_size, forward.backend.prefill_chunk)

    def make_room(self) -> None:
        """Grows the arrays until they have every page that the cache has given out."""
        for kind in self.cache.kinds:
            if kind.pool.count > (pages := self._forward.capacities[kind.name]):
                first, kept, limit = self._pools[kind.name]
                wanted = min(max(kind.pool.count, 2 * pages, first), limit)
                try:
                    self._forward.resize(kind.name, wanted)
                except OutOfMemory as error:
                    if kind.pool.count <= first and not pages:
                        raise
                    limit = max(pages, first)
                    self._pools[kind.name] = Size(first, min(kept, limit), limit)
                    raise Shrunk(error.problem) from None

    def rest(self) -> None:
        """Between calls, gives back the memory that a burst of them took."""
        for kind in self.cache.kinds:
            if kind.pool.rest():
                pages = max(kind.pool.count, self._pools[kind.name].first)
                self._forward.resize(kind.name, pages, kind.pool.count)
