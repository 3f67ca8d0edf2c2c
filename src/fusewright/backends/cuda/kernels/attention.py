"""Decode attention: flash attention for few rows, with split-KV (flash decoding).

A block takes up to eight rows, which with GQA are the heads that share their keys. Each warp goes
through its own tiles of 16 keys with its own online softmax, and each thread gets just the
elements that it gives the tensor cores (`key_tiles`). So the main loop has no barrier.

The scores are `Q @ K.T`, which leaves lane t of quad g with the keys 2t, 2t + 1, 2t + 8 and 2t + 9
of row g. That is just how an MMA takes its right operand, so the result is computed transposed, as
`V.T @ P.T`. The same lane loads the values of those four keys, and pairs them along the keys.

At the end the warps merge their states through shared memory. If several blocks share the keys, the
last to arrive then merges theirs. In base 2, the states (max 3, sum 2, acc 10) and (max 1, sum 4,
acc 8) merge with the weights 1 and 2**(1 - 3), and the result is (10 + 8 / 4) / (2 + 4 / 4) = 4.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.backends.codegen.span import Span
from fusewright.backends.cuda.kernels.attention_configs import HEADER, KEYS, WARPS, AttentionConfig
from fusewright.backends.cuda.kernels.builder import QUAD, VECTOR, CudaBuilder
from fusewright.backends.cuda.kernels.key_tiles import KeyTiles, Place
from fusewright.backends.simt.vectors import lane
from fusewright.backends.triton.attention_configs import PIECES, rounds_weights
from fusewright.backends.triton.configs import split_count
from fusewright.ir import build, dtypes
from fusewright.ir.dtypes import F32, U32
from fusewright.ir.expr import Expr, find
from fusewright.ir.index import ONE, Index, ceil_div, clamp, linearize, product
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Attention

MAX_KV_SPLITS = 64
MERGED = 12
"""How many blocks' states a thread loads at once."""


def emit_attention(k: CudaBuilder, part: Attention, config: AttentionConfig) -> None:
    grid = {"batch": part.batch.extent, "row_tile": ceil_div(part.row.extent, config.rows)}
    grid["col_tile"] = part.column.extent // config.columns
    blocks = product(grid.values())
    most = clamp(ceil_div(part.key.extent, KEYS * WARPS), MAX_KV_SPLITS)
    kv_splits = split_count(blocks, config.blocks, most)
    k.headers.append("softmax.h")
    k.comment(f"Decode attention: each of {WARPS} warps takes its own tiles of {KEYS} keys.")
    threads = k.mma_place()
    wanted, extents = _wanted(part), {**grid, "kv_split": kv_splits}
    if starts_early := wanted is build.TRUE:
        tasks = k.early_tasks(**extents)
    else:
        tasks = k.sparse_tasks(
            lambda batch, *_: substitute(wanted, {part.batch: batch}), config.most_blocks, **extents
        )
    with tasks as (*point, kv_split):
        (batch, row_tile, col_tile), number = point, linearize(point, [*grid.values()])
        rows = Span.block(part.row, row_tile, config.rows)
        at = {part.batch: batch, part.row: k.nearest("row", rows, threads[1])}
        count = 1 + k.let("last_split", kv_splits - 1, clamp(kv_splits.upper, MAX_KV_SPLITS))
        place = Place(at, col_tile * config.columns, kv_split, count, *threads)
        _Block(k, part, config, place, rows, number).emit(starts_early)
    k.counters = blocks * clamp(kv_splits - 1, 1)
    k.scratch = k.counters * kv_splits * config.rows * (HEADER + config.columns)


def _wanted(part: Attention) -> Expr:
    """False for a batch that stores nothing, such as a token that a ragged attention has tiled."""
    first, *others = (x.only_if for x in part.stores)
    is_shared = all(x is first for x in others) and not find(Op.HOLE, first)
    return first if is_shared and first.free <= {part.batch} else build.TRUE


class _Block:
    def __init__(
        self,
        k: CudaBuilder,
        part: Attention,
        config: AttentionConfig,
        place: Place,
        rows: Span,
        number: Index,
    ):
        """`number` is the same for the blocks that split the keys."""
        self._k, self._part, self._config, self._place = k, part, config, place
        self._rows, self._number, self._tiles = rows, number, KeyTiles(k, part, config, place)
        self._pieces, self._unit = (1, 1) if rounds_weights(part) else PIECES[part.operands]

    def emit(self, starts_early: bool) -> None:
        k, part, place, tiles = self._k, self._part, self._place, self._tiles
        if starts_early:
            tiles.prefetch()
            k.pdl_wait()
        query: list[str] = []

        def compute_query() -> None:
            for depth in tiles.depths:
                value = substitute(part.query, {**place.at, part.depth: depth + lane(VECTOR)})
                query.extend(k.pairs("query", value, part.operands))

        k.load_early(*(substitute(x, place.at) for x in (part.keys, part.values)))
        own = tiles.key_range(part.start, part.stop)
        with k.below((place.kv_split, own.used_splits)):
            k.line("OnlineSoftmax softmax;")
            sums = [k.mma_sums("acc") for _ in range(self._config.columns // KEYS)]
            with tiles.each(own, compute_query) as (first, words):
                self._accumulate(self._scores(first, own.stop, query, words[:2]), words[2:], sums)
            self._merge(sums, own.used_splits)
        if k.all_below((place.kv_split, own.used_splits)):
            k.line("else __nanosleep(500);  // It holds its slot a little, as `hold_slot` does.")

    def _scores(self, first: Index, stop: Index, query: list[str], keys: list[list[str]]) -> str:
        k, part, scores = self._k, self._part, []
        k.comment("Score the keys.")
        dots = [k.mma_sums("qk") for _ in keys]
        for name, words in zip(dots, keys, strict=True):
            for i in range(0, len(words), 2):
                k.mma(name, [query[i], "0", query[i + 1], "0"], words[i : i + 2], part.operands)
        for i, key in enumerate(self._tiles.scored):
            at = {**self._place.at, part.key: self._tiles.key(first, key, stop)}
            dot = k.named(f"{dots[i // 2]}[{i % 2}]", F32)
            score = Rewriter(at, exact=dict.fromkeys(find(Op.HOLE, part.score), dot))(part.score)
            scores.append(
                f"{k.index(first + key)} < {k.index(stop)} ? {k.value(score)} : -INFINITY"
            )
        return k.variable("scores", F32, f"f32x4({', '.join(scores)})", 4)

    def _accumulate(self, scores: str, values: list[list[str]], sums: list[str]) -> None:
        k, dtype = self._k, self._part.operands
        short = dtypes.SHORT_NAMES[dtype]
        k.comment("A slot that no row sees may never have been written, and 0 times NaN is NaN.")
        seen = [
            k.variable("is_seen", U32, f"seen({scores}.at[{i}], {scores}.at[{i + 1}])")
            for i in (0, 2)
        ]
        k.comment("Online softmax, and then the weighted sum of the values.")
        decay = k.variable("decay", F32, f"softmax.add({scores})")
        rows = (k.index((2 * self._place.quad_lane + i) * QUAD) for i in (0, 1))
        decays = [k.variable("decay", F32, f"shuffle({decay}, {row})") for row in rows]
        if self._unit != 1:
            k.assign(scores, f"{scores} * {self._unit}.0f")
        weights = []
        for piece in range(self._pieces):
            if piece:  # What the last piece's rounding left over.
                k.assign(scores, f"{scores} - from_{short}(to_{short}({scores}))")
            pairs = (f"pair_{short}({scores}.at[{i}], {scores}.at[{i + 1}])" for i in (0, 2))
            weights.append([k.variable("probs", U32, x) for x in pairs])
        for name, *words in zip(sums, *values, strict=True):
            k.line(" ".join(f"{name}[{i}] *= {decays[i % 2]};" for i in range(4)))
            left = [
                k.variable(
                    "turned", U32, f"{side}_halves({words[i]}, {words[i + 1]}) & {seen[i // 2]}"
                )
                for i in (0, 2)
                for side in ("low", "high")
            ]
            for right in weights:
                k.mma(name, left, right, dtype)

    def _merge(self, sums: list[str], used: Index) -> None:
        k, config = self._k, self._config
        k.comment("The warps leave their states in shared memory.")
        pitch = HEADER + config.columns
        states = k.tile("states", F32, WARPS, config.rows, pitch)
        header = k.variable("header", F32, "softmax.finished()", 2)
        with k.below((self._place.quad_lane, 1), (self._place.quad, config.rows)):
            k.store(states(self._place.warp, self._place.quad, lane(2)), header)
        columns = [x + i for x in self._tiles.columns for i in range(0, config.width, 2)]
        for side in (0, 1):
            with k.below((row := 2 * self._place.quad_lane + side, self._rows.count)):
                for name, column in zip(sums, columns, strict=True):
                    pair = f"f32x2({name}[{side}], {name}[{side + 2}])"
                    k.store(states(self._place.warp, row, HEADER + column + lane(2)), pair)
        k.sync()
        size, first = config.rows * pitch, self._number * self._place.kv_splits
        for row, column in self._cells():
            source = f"&{k.array(states.buffer)}[{k.index(row * pitch)}]"
            k.line(f"merged.merge<{WARPS}>({source}, {k.index(column)}, {size}, {WARPS});")
            with k.when("" if used is ONE else f"{k.index(used)} == 1"):
                self._finish(row, column)
            if used is not ONE:
                place = k.index((first + self._place.kv_split) * size + row * pitch)
                k.line(f"else merged.store(&scratch[{place}], {k.index(column)});")
        if used is ONE:
            return
        k.comment("Split-KV: the last block to arrive merges the states of all.")
        count = k.index(used)
        with k.when(f"{count} > 1 && arrives_last(&counters[{k.index(self._number)}], {count})"):
            for row, column in self._cells():
                source = f"&scratch[{k.index(first * size + row * pitch)}]"
                k.line(f"merged.merge<{MERGED}>({source}, {k.index(column)}, {size}, {count});")
                self._finish(row, column)

    def _cells(self) -> Iterator[tuple[Index, Index]]:
        """A loop over this thread's rows and vectors of columns, each with an empty state."""
        k, vectors = self._k, self._config.columns // 4
        with k.spread("cell", self._rows.count * vectors) as cell:
            k.line("Partial merged;")
            yield cell // vectors, cell % vectors * 4

    def _finish(self, row: Index, column: Index) -> None:
        k, part = self._k, self._part
        k.comment("Divide by the softmax's sum, and run the epilogue.")
        result = k.variable("result", F32, f"merged.result({self._unit})", 4)
        at = {**self._place.at, part.row: k.nearest("row", self._rows, row)}
        at[part.column] = self._place.first_column + column + lane(4)
        k.finish(part.stores, at, [k.named(result, F32, lane(4))])
