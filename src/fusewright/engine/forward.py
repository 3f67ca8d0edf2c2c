"""Runs steps of a compiled model, and holds the arrays of its states.

A step has one *span* of tokens for each of its sequences: a chunk of a prompt, or one token to
decode and any draft after it. The program takes them as a flat list. All its inputs are int32:

    tokens        [tokens]              an id, or -1 - i for the token at `sampled[i]`
    positions     [tokens]              its position in its sequence
    sequences     [tokens]              its span
    wanted        [n]                   the tokens that need logits
    sampled       [any]                 the last step's tokens, which the host may not have read
    KIND.pages    [tokens]              the page that a token is written to
    KIND.table    [sequences, blocks]   the block table
    offsets       [sequences + 1]       where each span starts, for recurrent states
    slots         [sequences]           the page of its recurrent states
    adapters      [sequences]           its LoRA adapter, counted from 1, or 0 for none

A decode step is replayed from a recording, which on a GPU is a CUDA graph. There its spans are
padded to one of a few counts. Padding reads and writes page 0, which no sequence owns. A step with
drafts replays the same graphs, with empty spans to make up the count.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.backends.interface import Asynchronous, Memory
from fusewright.driver.executable import Executable, runner_of
from fusewright.engine.inputs import Inputs
from fusewright.engine.parallel.stages import Stages, donated
from fusewright.errors import OutOfMemory, human_bytes
from fusewright.explain.report import Report
from fusewright.ir.dtypes import I32
from fusewright.ir.signature import Parameter
from fusewright.models.state import FULL, PAGE, RECURRENT
from fusewright.tensor.trace import spec

Compiled: TypeAlias = Executable | Stages
"""A model's forward pass: the whole of it, or one rank's under tensor parallelism."""

MAX_SEQUENCES = 256
BUCKETS = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, MAX_SEQUENCES
DRAFTED_ROWS = 32
"""A host keeps its latest recordings of steps with drafts, up to so many tokens in all."""
MIN_CAPACITY = 1024
"""A block table covers this many tokens, times a power of two."""


class Span(NamedTuple):
    tokens: Sequence[int]
    start: int
    """The position of its first token."""
    pages: Mapping[str, Sequence[int]]
    """By kind of state, the sequence's page for each block of tokens."""
    wanted: int = 1
    """How many of its last tokens need logits."""
    adapter: int = 0
    is_decoding: bool = False
    """Whether it is no part of a prompt, even if it has several tokens."""


class Copy(NamedTuple):
    """Of a page, in every state of a kind. Only its first `tokens` matter."""

    kind: str
    source: int
    target: int
    tokens: int


class Prediction(NamedTuple):
    """What follows each wanted token, and then any padding. The next step may overwrite it."""

    logits: Memory
    """float32 [tokens, vocabulary]."""
    best: Memory
    """int64 [tokens]: the arg-max over the tokens that may be chosen."""


class _Recording(NamedTuple):
    inputs: Memory
    replay: Callable[[], None]
    prediction: Prediction


class Forward:
    page_size = PAGE

    def __init__(self, compiled: Compiled):
        self.compiled = compiled
        self.collectives = compiled.collectives if isinstance(compiled, Stages) else None
        self.is_mirrored = self.collectives is not None
        """Whether other ranks have engines of their own, which are given the same requests."""
        self._runner = runner = compiled if isinstance(compiled, Stages) else runner_of(compiled)
        if isinstance(runner, Stages):
            parameters, states = runner.parameters, runner.states
        else:
            parameters, states = [*runner.signature.parameters], donated(runner)
        self.backend, self._names = self._runner.backend, [x.name for x in parameters]
        self._has_adapters = "adapters" in self._names
        self.runs_ahead = isinstance(self.backend, Asynchronous)
        """Whether a step can be queued before the host has read the tokens that it takes."""
        self._states: dict[str, list[Parameter]] = {}
        for state in states:
            self._states.setdefault(self._kind_of(state), []).append(state)
        self.capacities = dict.fromkeys(self._states, 0)
        """By kind, the pages that its arrays have now. Page 0 does not count."""
        self._padding = Span([0], 0, dict.fromkeys(self._states, (0,) * (MAX_SEQUENCES // PAGE)))
        self._arrays: dict[str, Memory] = {}
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        """By their tokens, spans, rows of logits and blocks."""

    @property
    def page_bytes(self) -> dict[str, int]:
        """By kind, what a page takes in all its states."""
        return {
            kind: sum(math.prod(self._shape(x, 0)[1:]) * x.dtype.itemsize for x in states)
            for kind, states in self._states.items()
        }

    @property
    def weight_bytes(self) -> int:
        return sum(x.nbytes for x in self._runner.weights)

    @property
    def kept(self) -> Memory:
        """The pages of hidden states, in a model that keeps them for its multi-token head."""
        return self._arrays[self._states[FULL][-1].name]

    def resize(self, kind: str, pages: int, kept: int | None = None) -> None:
        """Replaces the arrays of a kind one by one, so that little is held twice.

        With `kept`, only so many pages keep their contents.
        """
        kept = min(self.capacities[kind], pages if kept is None else kept)
        self._recordings.clear()
        try:
            self._arrays.setdefault("sampled", self.backend.copy(np.zeros(MAX_SEQUENCES, I32)))
            for state in self._states[kind]:
                array = self.backend.reserve(self._shape(state, pages), state.dtype)
                if self.capacities[kind]:
                    self._move(array, self._arrays[state.name], kept)
                self._arrays[state.name] = array
        except MemoryError:
            for state in self._states[kind]:
                self._arrays.pop(state.name, None)
            self.capacities[kind], needed = 0, pages * self.page_bytes[kind]
            problem = f"a KV cache of {pages * self.page_size} tokens does not fit in memory"
            problem += f": it needs {needed} bytes ({human_bytes(needed)})"
            raise OutOfMemory(problem, hint="choose a smaller max_seq_len") from None
        self.capacities[kind] = pages

    def copy(self, page: Copy) -> None:
        for state in self._states[page.kind]:
            array = self._arrays[state.name]
            target, source = (array[i : i + 1] for i in (page.target, page.source))
            self.backend.assign(target, source)

    def feed(self, tokens: Memory, count: int) -> None:
        """Keeps a step's first sampled tokens for the next, with no wait for them."""
        self.backend.assign(self._arrays["sampled"][:count], tokens[:count])

    def run(self, spans: Sequence[Span]) -> Prediction:
        if self._is_replayed(spans):
            return self._replay(spans)
        with self.lockstep("step", [(x.tokens, x.start, x.wanted, x.adapter) for x in spans]):
            return Prediction(*self.compiled(*self.arguments(spans))[:2])

    def arguments(self, spans: Sequence[Span]) -> list[Memory]:
        inputs = self._inputs(spans, self._blocks(spans))
        return self._arguments(self.backend.copy(inputs.packed), inputs)

    def explain(self, tokens: int, capacity: int) -> Report:
        """The plan of a step that adds so many tokens to one sequence, or one chunk of them."""
        pages, chunk = -(-capacity // self.page_size), min(tokens, self.backend.prefill_chunk)
        span = Span([0] * chunk, 0, dict.fromkeys(self._states, [0] * pages))
        specs = {name: spec(x, I32) for name, x in self._inputs([span], pages).shapes.items()}
        specs["sampled"] = spec([1], I32)
        for state in (x for each in self._states.values() for x in each):
            specs[state.name] = spec(self._shape(state, pages), state.dtype)
        return self.compiled.explain(*(specs[name] for name in self._names))

    def lockstep(self, *purpose: object) -> AbstractContextManager[None]:
        """Under tensor parallelism, raises an error on every rank unless all have one purpose."""
        return self.collectives.lockstep(*purpose) if self.collectives else nullcontext()

    def _kind_of(self, state: Parameter) -> str:
        return state.name.partition(".")[0]

    def _shape(self, state: Parameter, pages: int) -> list[int]:
        return [pages + 1, *(x.offset for x in state.shape[1:])]

    def _move(self, new: Memory, old: Memory, pages: int) -> None:
        self.backend.assign(new[: pages + 1], old[: pages + 1])

    def _blocks(self, spans: Sequence[Span]) -> int:
        longest = max(x.start + len(x.tokens) for x in spans)
        return -(-max(1 << (longest - 1).bit_length(), MIN_CAPACITY) // self.page_size)

    def _is_replayed(self, spans: Sequence[Span]) -> bool:
        if all(len(x.tokens) == 1 == x.wanted for x in spans):
            return True
        if _rows(spans) > MAX_SEQUENCES or not all(x.is_decoding for x in spans):
            return False
        # Even an empty span would have a recurrent state, so those steps are not padded.
        return len(spans) == 1 or not (self.runs_ahead and RECURRENT in self._states)

    def _padded(self, spans: Sequence[Span]) -> Sequence[Span]:
        """For a GPU, with as many tokens, spans and rows of logits as the next bucket has."""
        rows = _rows(spans)
        if not self.runs_ahead or (rows > len(spans) and RECURRENT in self._states):
            return spans
        padded = [*spans, *[self._padding] * (BUCKETS[bisect_left(BUCKETS, rows)] - rows)]
        if rows > len(spans):
            padded += [self._padding._replace(tokens=[], wanted=0)] * (rows - len(spans))
            padded[-1] = padded[-1]._replace(wanted=rows - sum(x.wanted for x in spans))
        return padded

    def _replay(self, spans: Sequence[Span]) -> Prediction:
        blocks, spans = self._blocks(spans), self._padded(spans)
        key = _rows(spans), len(spans), sum(x.wanted for x in spans), blocks
        recording = self._recordings.pop(key, None) or self._record(spans, blocks)
        self._recordings[key] = recording  # The latest comes last.
        inputs = self._inputs(spans, blocks)
        self.backend.assign(recording.inputs, inputs.packed)
        if self.collectives:
            with self.lockstep("decode", inputs.packed.tobytes()):
                recording.replay()
        else:
            recording.replay()
        return recording.prediction

    def _record(self, spans: Sequence[Span], blocks: int) -> _Recording:
        self._drop_recordings(_rows(spans), len(spans))
        # Recording may run the step, which must not advance a recurrent state.
        blank = [self._padding._replace(tokens=[0] * len(x.tokens), wanted=x.wanted) for x in spans]
        inputs = self._inputs(blank, blocks)
        placed = self.backend.copy(inputs.packed)
        replay, results = self._runner.record(*self._arguments(placed, inputs))
        return _Recording(placed, replay, Prediction(*results[:2]))

    def _drop_recordings(self, rows: int, spans: int) -> None:
        """Each holds its logits and temporaries, and under tensor parallelism each stage's."""
        if self.runs_ahead and not self.collectives:
            dropped = [*self._recordings][: 1 - len(BUCKETS)]
        elif rows == spans:
            dropped = [x for x in self._recordings if x[0] == x[1]][:-2]
        else:
            drafted = [x for x in self._recordings if x[0] > x[1]][::-1]
            totals = accumulate(x[0] for x in drafted)
            dropped = [x for x, n in zip(drafted, totals, strict=True) if rows + n > DRAFTED_ROWS]
        for key in dropped:
            del self._recordings[key]

    def _inputs(self, spans: Sequence[Span], blocks: int) -> Inputs:
        """It avoids NumPy, whose calls are slow once a step has emptied the CPU's caches."""
        tokens, positions, sequences, wanted = (list[int]() for _ in range(4))
        offsets = [0]
        for i, span in enumerate(spans):
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            sequences += [i] * len(span.tokens)
            wanted += range(len(tokens) - span.wanted, len(tokens))
            offsets.append(len(tokens))
        inputs = Inputs(
            tokens=tokens, positions=positions, sequences=sequences, wanted=wanted or [0]
        )
        if self._has_adapters:
            inputs.add("adapters", [x.adapter for x in spans])
        for kind in self._states:
            rows = [x.pages[kind] for x in spans]
            if kind == RECURRENT:
                inputs.add("offsets", offsets)
                inputs.add("slots", [row[0] for row in rows])
            else:
                places = zip(sequences, positions, strict=True)
                inputs.add(f"{kind}.pages", [rows[i][at // PAGE] for i, at in places])
                inputs.add_rows(f"{kind}.table", [row[:blocks] for row in rows], blocks)
        return inputs

    def _arguments(self, placed: Memory, inputs: Inputs) -> list[Memory]:
        values = self._arrays | inputs.views(placed)
        return [values[name] for name in self._names]


def _rows(spans: Sequence[Span]) -> int:
    return sum(len(x.tokens) for x in spans)
