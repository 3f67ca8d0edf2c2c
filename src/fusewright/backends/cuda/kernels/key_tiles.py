"""The keys and values of a decode attention: which tiles fall to a warp, and how they arrive.

Plain 16-bit keys and values come through a pipeline in shared memory. Each warp has its own, and
copies whole cache lines at a time. Any others, such as a quantized cache's, are computed from
global memory by the threads that need them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fusewright.backends.cuda.kernels.attention_configs import (
    KEY_PADDING,
    KEYS,
    VALUE_PADDING,
    WARPS,
    AttentionConfig,
)
from fusewright.backends.cuda.kernels.builder import (
    MMA_ROWS,
    QUAD,
    VECTOR,
    WARP,
    CudaBuilder,
    lies_in_pairs,
)
from fusewright.backends.simt.builder import Tile
from fusewright.backends.simt.vectors import lane
from fusewright.ir import build
from fusewright.ir.dtypes import U32
from fusewright.ir.expr import Expr, find, loaded_atoms, walk
from fusewright.ir.index import ZERO, Index, Var, ceil_div, clamp, var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Attention

PREFETCHED_TILES, CACHE_LINE = 2, 128


class Place(NamedTuple):
    """Where a thread stands in its block, and the block in the launch."""

    at: Mapping[Var, Index]
    """Its batch, and its quad's row."""
    first_column: Index
    kv_split: Index
    kv_splits: Index
    warp: Index
    quad: Index
    quad_lane: Index


class KeyRange(NamedTuple):
    """Tiles are dealt in turn to the warps of `used_splits` blocks."""

    first: Index
    """The first key of this warp's first tile."""
    stop: Index
    """No row sees a key from here on."""
    used_splits: Index

    @property
    def step(self) -> Index:
        return self.used_splits * WARPS * KEYS


class _Array(NamedTuple):
    """The keys or the values, of which a block takes `length` steps along `axis` from `first`."""

    value: Expr
    axis: Var
    first: Index
    length: int
    own: tuple[Index, ...]
    """Where this thread's vectors of `width` steps start."""
    width: int
    padding: int


class KeyTiles:
    def __init__(self, k: CudaBuilder, part: Attention, config: AttentionConfig, place: Place):
        self._k, self._part, self._config, self._place = k, part, config, place
        depth, self._in_warp = part.depth.extent.offset, place.quad * QUAD + place.quad_lane
        self.depths = tuple(x + place.quad_lane * VECTOR for x in range(0, depth, QUAD * VECTOR))
        """Where this thread's vectors of a key start, and those of its row's query."""
        firsts = range(0, config.columns, MMA_ROWS * config.width)
        self.columns = tuple(x + place.quad * config.width for x in firsts)
        """The same for a value, in the block's columns."""
        values = part.values, part.column, place.first_column, config.columns
        self._arrays = (
            _Array(part.keys, part.depth, ZERO, depth, self.depths, VECTOR, KEY_PADDING),
            _Array(*values, self.columns, config.width, VALUE_PADDING),
        )

    def prefetch(self) -> None:
        """Lengths and block tables may not be written yet. A wrong guess only wastes a prefetch."""
        k, part, place = self._k, self._part, self._place
        with k.phase("Prefetch the first keys and values into L2 while the previous launch runs."):
            own = self.key_range(_unchecked(part.start), _unchecked(part.stop))
            end = clamp(own.stop, own.first + PREFETCHED_TILES * own.step)
            with k.below((place.kv_split, own.used_splits)), self._loop(own, end) as first:
                key = self.key(first, self._in_warp % KEYS, own.stop)
                for array in self._arrays:
                    self._prefetch_row(array, key)

    def _prefetch_row(self, array: _Array, key: Index) -> None:
        """Two threads share a key, and take its cache lines in turn."""
        k = self._k
        for load in find(Op.LOAD, _unchecked(array.value)):
            line = CACHE_LINE // load.dtype.itemsize
            for i in range(0, array.length * ({array.axis, self._part.key} <= load.free), 2 * line):
                step = clamp(i + self._in_warp // KEYS * line, array.length - 1)
                k.line(
                    f"prefetch_l2({k.address(self._at(array._replace(value=load), key, step))});"
                )

    def key_range(self, start: Expr, stop: Expr) -> KeyRange:
        k, place = self._k, self._place
        k.comment("Find the keys that any of these rows can see, and how many blocks share them.")
        first = self._extreme("key_start", start, "LEAST") // KEYS * KEYS
        end = self._extreme("key_stop", stop, "GREATEST")
        others = clamp(ceil_div(clamp(end - first), WARPS * KEYS) - 1, place.kv_splits - 1)
        used = 1 + k.let("other_splits", others, place.kv_splits)
        return KeyRange(first + (place.kv_split * WARPS + place.warp) * KEYS, end, used)

    def key(self, first: Index, offset: Index, stop: Index) -> Index:
        """A key of the tile at `first`, or else the last before `stop`."""
        return first + self._k.let("key", clamp(offset, stop - 1 - first), KEYS)

    def _first_key(self, tile: Index | str) -> Index:
        """It is spelled from the tile's number, so that all its keys share a look-up of a page."""
        return self._k.let("key_tile", tile, ceil_div(self._part.key.extent, KEYS)) * KEYS

    @property
    def scored(self) -> list[Index]:
        """The four keys of a tile whose scores this thread gets, and whose values it loads."""
        return [x + 2 * self._place.quad_lane + i for x in (0, MMA_ROWS) for i in (0, 1)]

    @contextmanager
    def each(
        self, own: KeyRange, meanwhile: Callable[[], None]
    ) -> Iterator[tuple[Index, list[list[str]]]]:
        """A loop over tiles. It gives the first key, and pairs of two keys and of four values.

        `meanwhile` emits what comes before the loop, while the first tiles are on their way.
        """
        k, part, any_key = self._k, self._part, ZERO + var("any_key", self._part.key.extent)
        some = (
            self._at(x, any_key, var("vector", 2) * VECTOR + lane(VECTOR)) for x in self._arrays
        )
        if self._config.stages > 1 and all(lies_in_pairs(x, part.operands, VECTOR) for x in some):
            with k.tiles(), self._pipelined(own, meanwhile) as tile:
                yield tile
            k.sync()  # What follows reuses the pipeline's shared memory.
            return
        meanwhile()
        with self._loop(own, own.stop) as first:
            k.comment("Compute a tile of keys and of values.")
            words = []
            for array, key in self._own_rows():
                row = self.key(first, key, own.stop)
                vectors = (self._at(array, row, x + lane(array.width)) for x in array.own)
                words.append(
                    [y for x in vectors for y in k.pairs("kv", x, part.operands, array.width)]
                )
            k.line("__syncwarp();  // Or else the values' loads would wait for the keys.")
            yield first, words

    @contextmanager
    def _pipelined(
        self, own: KeyRange, meanwhile: Callable[[], None]
    ) -> Iterator[tuple[Index, list[list[str]]]]:
        k, place, stages = self._k, self._place, self._config.stages
        pitches = {x: (2 * x.length + x.padding) // 4 for x in self._arrays}
        rings = {x: k.tile("ring", U32, stages, WARPS, KEYS, n) for x, n in pitches.items()}

        def request(first: Index, stage: Index) -> None:
            with k.below((first, own.stop)):
                first = self._first_key(first // KEYS)
                for array, ring in rings.items():
                    self._copy(array, ring, stage, first, own.stop)
            k.line("cp_async_commit();")

        k.comment(f"Request the first {stages} tiles.")
        with k.loop("stage", stages, sealed=True) as stage:
            request(own.first + stage * own.step, stage)
        meanwhile()
        following = k.index_variable("next_stage", "0")
        with self._loop(own, own.stop) as first:
            k.comment("Take a tile of keys and of values from the pipeline, and request another.")
            k.line(f"cp_async_wait<{stages - 1}>();")
            k.line("__syncwarp();")
            stage, words = k.let("current", following, stages), []
            for array, row in self._own_rows():
                count = array.width // 2
                loads = (
                    rings[array](stage, place.warp, row, x // 2 + lane(count)) for x in array.own
                )
                words.append([word for load in loads for word in k.components(load, count)])
            k.line("__syncwarp();")
            request(first + stages * own.step, stage)
            k.assign(following, f"{following} == {stages - 1} ? 0 : {following} + 1")
            yield first, words

    def _copy(self, array: _Array, ring: Tile, stage: Index, first: Index, stop: Index) -> None:
        k, count = self._k, array.length // VECTOR
        for number in (self._in_warp + i for i in range(0, KEYS * count, WARP)):
            row, step = number // count, number % count * VECTOR
            vector = self._at(array, self.key(first, row, stop), step + lane(VECTOR))
            (word,) = ring(stage, self._place.warp, row, step // 2).indices
            k.copy_async(ring, word, k.address(build.without_float_casts(vector)), 2 * VECTOR)

    def _own_rows(self) -> list[tuple[_Array, Index]]:
        """The two keys of a tile that this thread gives the tensor cores, and the four values."""
        keys, values = self._arrays
        own = [(keys, x + self._place.quad) for x in (0, MMA_ROWS)]
        return own + [(values, x) for x in self.scored]

    def _at(self, array: _Array, key: Index, step: Index) -> Expr:
        at = {**self._place.at, self._part.key: key, array.axis: array.first + step}
        return substitute(array.value, at)

    @contextmanager
    def _loop(self, own: KeyRange, end: Index) -> Iterator[Index]:
        k, name = self._k, self._k.name("tile")
        first, stop, step = map(k.index, (own.first // KEYS, ceil_div(end, KEYS), own.step // KEYS))
        with k.block(f"for (idx {name} = {first}; {name} < {stop}; {name} += {step})"):
            yield self._first_key(name)

    def _extreme(self, role: str, bound: Expr, function: str) -> Index:
        """The least or the greatest of a bound over the rows, within the keys."""
        k, length, varies = self._k, self._part.key.extent, self._part.row in bound.free
        value = substitute(bound, self._place.at)
        if (known := build.as_known_index(value)) is not None and not varies:
            return clamp(known, length)
        name = k.index_variable(role, f"TRUSTED({k.value(value)}, (i64){k.index(length)} + 1)")
        if varies:
            with k.block(f"{k.dialect.unroll} for (int gap = {QUAD}; gap < {WARP}; gap *= 2)"):
                k.assign(name, f"{function}({name}, shuffle_xor({name}, gap))")
        return k.let(role, name, length + 1)


def _unchecked(e: Expr) -> Expr:
    """`e` with its loaded indices clamped into range, so that none reports a fault."""
    atoms = loaded_atoms(x for each in walk(e) for x in each.indices)
    clamped = {x: build.to_index(_unchecked(x.value), x.limit, trusted=True) for x in atoms}
    return substitute(e, clamped)
