"""The comparisons. fusewright's side goes through `Model.generate`, from text to text."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.cpu.cores import usable_cores
from fusewright.bench import ceilings, speculation
from fusewright.bench.llama_cpp.processes import LlamaBench, OpenVino, busy_process, launch
from fusewright.bench.llama_cpp.server import llama_server
from fusewright.bench.timing import Result, medians, seconds
from fusewright.concurrency import cached_property
from fusewright.engine.load import load_model
from fusewright.engine.model import Model
from fusewright.errors import Error

PROMPT, TOKENS, CACHED, BATCH, SHORT_PROMPT = 512, 128, 4096, 8, 10
IDLE_SECONDS, READS, PEAKS = 1.0, 25, 9
PEER, OPENVINO, RATE = "llama.cpp", "OpenVINO", "tokens/s"
ROWS, STEPS = (1, 2, 4, 8), 16


def _uncached(model: Model, prompt: str | list[str], max_tokens: int) -> object:
    """With a new salt, the prefix cache spares it nothing that the peer computes."""
    return model.generate(prompt, max_tokens=max_tokens, cache_salt=os.urandom(16).hex())


class Comparison:
    def __init__(
        self,
        file: str,
        program: str,
        backend: CpuBackend,
        activations: str | None,
        rounds: int,
        draft: str | None = None,
    ):
        self._program, self._rounds, self._draft = program, rounds, draft
        self._file, self._name, self._backend = file, Path(file).stem, backend
        self._activations, self._in_turn = activations, partial(medians, rounds)
        self._peer = LlamaBench(program, file, backend.threads)
        self._openvino = OpenVino(file, backend.threads)

    @property
    def parts(self) -> dict[str, Callable[[], Iterator[Result]]]:
        every = (
            self.prefill,
            self.decode,
            self.cached,
            self.batch,
            self.rows,
            self.crowded,
            self.idle,
        )
        return {x.__name__: x for x in (*every, self.start, self.memory, self.lookup, self.draft)}

    def prefill(self) -> Iterator[Result]:
        text = self._prompt(PROMPT)
        tokens, call = self._length(text), partial(_uncached, self._model, text, max_tokens=1)
        call()
        matmuls = [x for x in self._model.explain(tokens).kernels if "matmul" in x.kind]
        products = "int8" if any("to int8" in y for x in matmuls for y in x.notes) else "f32"
        peers = (partial(x.rate, tokens, 0) for x in (self._peer, self._openvino))
        peak = ceilings.peak(self._backend, products)
        ours, *theirs, most = self._in_turn(
            lambda: tokens / seconds(call), *peers, lambda: medians(PEAKS, peak)[0]
        )
        yield from self._beside_peers("prefill", ours, *theirs)
        done = ours / tokens * sum(x.flops for x in matmuls)
        yield Result(f"{self._name}, products", "GOP/s", done / 1e9, f"{products} peak", most / 1e9)

    def decode(self) -> Iterator[Result]:
        peers = (partial(x.rate, 0, TOKENS) for x in (self._peer, self._openvino))
        ceiling = ceilings.read_rate(self._backend)
        ours, *theirs, read = self._in_turn(
            self._decoding(self._model), *peers, lambda: medians(READS, ceiling)[0]
        )
        yield from self._beside_peers("decode", ours, *theirs)
        # The other kernels' bytes count the whole KV cache and embedding, of which little is read.
        step = sum(x.bytes_read for x in self._model.explain().kernels if "matmul" in x.kind)
        yield Result(f"{self._name}, weights", "GB/s", ours * step / 1e9, "read rate", read / 1e9)

    def cached(self) -> Iterator[Result]:
        text = self._prompt(CACHED)
        first = next(n for n in count(1) if self._model.generate(text, max_tokens=n) or n == TOKENS)

        def after_the_first_piece() -> float:
            pieces = self._model.stream(text, max_tokens=first + TOKENS)
            next(pieces, None)
            return TOKENS / seconds(lambda: deque(pieces, 0))

        peer = partial(self._peer.rate, 0, TOKENS, "-d", self._length(text))
        ours, theirs = self._in_turn(after_the_first_piece, peer)
        yield Result(f"{self._name}, decode after {CACHED}", RATE, ours, PEER, theirs)

    def batch(self) -> Iterator[Result]:
        many, one = self._in_turn(self._decoding(self._model, BATCH), self._decoding(self._model))
        yield Result(f"{self._name}, batch of {BATCH}", RATE, many, "one prompt", one)

    def rows(self) -> Iterator[Result]:
        """Steps of a few sequences, which cost about what a step with a draft does."""
        rates = self._in_turn(*(self._decoding(self._model, x, STEPS) for x in ROWS))
        one, *others = (1e3 * rows / rate for rows, rate in zip(ROWS, rates, strict=True))
        for rows, step in zip(ROWS[1:], others, strict=True):
            name = f"{self._name}, step of {rows} rows"
            yield Result(name, "ms", step, "one row", one, less_is_better=True)

    def crowded(self) -> Iterator[Result]:
        threads, alone = 2 * usable_cores(), self._decoding(self._model)

        def beside() -> float:
            with busy_process():
                return alone()

        usual, *rates = self._in_turn(alone, self._decoding(self._load(threads)), beside)
        for case, rate in zip((f"{threads} threads", "beside a busy process"), rates, strict=True):
            yield Result(f"{self._name}, decode, {case}", RATE, rate, "usual decode", usual)

    def idle(self) -> Iterator[Result]:
        self._model.generate(self._prompt(SHORT_PROMPT), max_tokens=2)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        used = time.process_time() - before
        yield Result(f"{self._name}, idle", "CPU ms", used * 1e3, "the wait", IDLE_SECONDS * 1e3)

    def start(self) -> Iterator[Result]:
        command = self._command(SHORT_PROMPT, 1)
        peer = self._peer.command(SHORT_PROMPT, 0, "--no-warmup")

        def cold() -> float:
            with tempfile.TemporaryDirectory() as folder:
                return launch(command, FUSEWRIGHT_CACHE=folder).first_output

        launch(command)
        *ours, theirs = self._in_turn(
            lambda: launch(command).first_output, cold, lambda: launch(peer).first_output
        )
        for cache, waited in zip(("warm", "empty"), ours, strict=True):
            name = f"{self._name}, first token, {cache} cache"
            yield Result(name, "ms", waited * 1e3, PEER, theirs * 1e3, less_is_better=True)

    def memory(self) -> Iterator[Result]:
        command = self._command(PROMPT, TOKENS)
        theirs = launch(self._peer.command(0, 0, "-pg", f"{PROMPT},{TOKENS}")).peak_bytes
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("empty", "warm"):
                ours = launch(command, FUSEWRIGHT_CACHE=folder).peak_bytes
                name = f"{self._name}, peak memory, {cache} cache"
                yield Result(name, "MB", ours / 1e6, PEER, theirs / 1e6, less_is_better=True)

    def lookup(self) -> Iterator[Result]:
        return speculation.gains(
            self._load(self._backend.threads, "lookup"), self._name, self._rounds
        )

    def draft(self) -> Iterator[Result]:
        """Each side's speed with the draft model, and its gain over its own plain decoding."""
        if not self._draft or not Path(self._draft).is_file():
            raise Error("this benchmark needs --draft, with the GGUF file of a smaller model")
        model = self._load(threads := self._backend.threads, self._draft)
        usual = "-m", self._file, "-t", threads, "-ngl", 0, "-np", 1, "-c", 1024
        drafting = "-md", self._draft, "--spec-type", "draft-simple", "-td", threads, "-ngld", 0
        with (
            llama_server(self._program, usual) as plain,
            llama_server(self._program, [*usual, *drafting]) as drafted,
        ):
            for name, prompt in speculation.FREE.items():
                case, name = speculation.Case(model, *prompt), f"{self._name}, {name}"
                ours = (partial(case.rate, x) for x in (True, False))
                theirs = (partial(x, case.ids, speculation.TOKENS) for x in (drafted, plain))
                on, off, peer_on, peer_off = self._in_turn(*ours, *theirs)
                yield Result(f"{name}, {case.counts}", RATE, on, PEER, peer_on)
                yield Result(f"{name}, gain", "%", 100 * on / off, PEER, 100 * peer_on / peer_off)

    @cached_property
    def _model(self) -> Model:
        return self._load(self._backend.threads)

    def _load(self, threads: int, draft: str = "none") -> Model:
        target = self._backend.name
        model = load_model(
            self._file, target=target, threads=threads, activations=self._activations, draft=draft
        )
        if draft == "none":  # Like llama-bench, it never ends early.
            model._checkpoint.end_tokens = frozenset()
        return model

    def _beside_peers(self, work: str, ours: float, *theirs: float) -> Iterator[Result]:
        for peer, rate in zip((PEER, OPENVINO), theirs, strict=True):
            if rate:
                yield Result(f"{self._name}, {work}", RATE, ours, peer, rate)

    def _command(self, prompt: int, tokens: int) -> list[object]:
        flags = {"max-tokens": tokens, "target": self._backend.name}
        flags |= {
            "threads": self._backend.threads,
            "activations": self._activations,
            "draft": "none",
        }
        given = (f"--{name}={value}" for name, value in flags.items() if value)
        program = sys.executable, "-m", "fusewright", "generate"
        return [*program, os.path.abspath(self._file), self._prompt(prompt), *given]

    def _decoding(
        self, model: Model, prompts: int = 1, tokens: int = TOKENS
    ) -> Callable[[], float]:
        """A prompt of one word is one step, so each token takes a step, as the peer's do."""
        texts = [self._prompt(0, seed) for seed in range(prompts)]
        call = partial(_uncached, model, texts if prompts > 1 else texts[0])
        call(max_tokens=2)
        return lambda: prompts * tokens / seconds(partial(call, max_tokens=tokens))

    def _length(self, text: str) -> int:
        return len(self._model.tokenizer.encode(text).ids)

    def _prompt(self, tokens: int, seed: int = 0) -> str:
        """Random words that make `tokens` tokens, or one word if that is 0."""
        if (needed := tokens + TOKENS + 2) > self._model.max_seq_len:
            problem = f"this benchmark needs {needed} tokens"
            problem += f", but the model's limit is {self._model.max_seq_len}"
            raise Error(problem, hint="choose the others with --only")
        tokenizer, random = self._model.tokenizer, np.random.default_rng(seed)
        ids = random.integers(tokenizer.get_vocab_size(), size=(8 * tokens + 64, 1)).tolist()
        words = [x for x in tokenizer.decode_batch(ids) if x.isascii() and x.strip().isalpha()]
        if not tokens:
            return str(words[0])
        text = "".join(words)
        return text[: tokenizer.encode(text).offsets[:tokens][-1][1]]
