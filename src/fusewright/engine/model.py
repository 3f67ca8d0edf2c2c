"""`Model`: what `fw.load_model` returns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from fusewright.driver.executable import Executable
from fusewright.driver.report import Report
from fusewright.engine import sequence, text
from fusewright.engine.sampling import Sampler, require
from fusewright.errors import Error
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import I32, Array
from fusewright.models.checkpoint import Checkpoint

MAX_TOKENS = 128


class Model:
    """A compiled language model. Calls may overlap: each gets a KV cache of its own."""

    def __init__(self, executable: Executable, checkpoint: Checkpoint, vocabulary: int, slots: int):
        self._executable, self._checkpoint = executable, checkpoint
        self._vocabulary, self._slots = vocabulary, slots
        self._idle: list[sequence.Sequence] = []

    @property
    def target(self) -> str:
        return self._executable.target

    @property
    def max_seq_len(self) -> int:
        return self._slots

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's `tokenizers.Tokenizer`."""
        return self._checkpoint.tokenizer

    def logits(self, token_ids: Any) -> Array:
        """float32 [len(token_ids), vocabulary]. Row i predicts the token after the i-th."""
        tokens = self._accept(token_ids)
        with self._sequence() as state:
            return state.logits(tokens)

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
    ) -> str:
        """The continuation of plain text. It is greedy unless `temperature` is above 0.

        It ends at the model's end token, before a `stop` string, after `max_tokens`, or when
        `max_seq_len` is reached.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        return "".join(self._continue(prompt, max_tokens, sampler, stop))

    def stream(
        self,
        prompt: str,
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
    ) -> Iterator[str]:
        """What `generate` gives, piece by piece."""
        return self._continue(prompt, max_tokens, Sampler(temperature, top_k, top_p, seed), stop)

    def explain(self, tokens: int = 1) -> Report:
        """The plan of one step over so many tokens: 1 is a decode step."""
        require("tokens", tokens, Integral, 1, self._slots)
        return sequence.explain(self._executable, self._slots, tokens)

    def __repr__(self) -> str:
        return f"<Model {self._checkpoint.folder} on {self.target}>"

    def _continue(self, prompt: str, limit: int, sampler: Sampler, stop: Any) -> Iterator[str]:
        if not isinstance(prompt, str):
            raise Error(f"the prompt must be a string, but got a {type(prompt).__name__}")
        require("max_tokens", limit, Integral, 0)
        several = isinstance(stop, Iterable) and not isinstance(stop, str)
        stops = list(stop) if several else [] if stop is None else [stop]
        if not all(isinstance(each, str) and each for each in stops):
            raise Error(f"stop must be one or more strings, none of them empty, but got {stop!r}")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid text, at character {error.start}") from None
        ids = self.tokenizer.encode(prompt).ids if prompt else []
        tokens = self._tokens(self._accept(ids), limit, sampler, self._checkpoint.end_tokens)
        return text.until(stops, text.pieces(self.tokenizer, ids, tokens))

    def _tokens(
        self, prompt: Array, limit: int, sampler: Sampler, ends: Collection[int] = ()
    ) -> Iterator[int]:
        with self._sequence() as state:
            token = None
            # The last token needs no slot, so even a prompt that fills the cache gets one.
            for _ in range(min(limit, max(self._slots - len(prompt), 1))):
                token = sampler(state.prefill(prompt) if token is None else state.decode(token))
                if token in ends:
                    return
                yield token

    def _accept(self, token_ids: Any) -> Array:
        try:
            ids = to_numpy(token_ids)
        except ValueError:
            raise Error("token ids must be one list of integers") from None
        if not ids.size:
            raise Error("the prompt is empty", hint="give the model some text to continue")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            got = f"{ids.dtype} of shape {ids.shape}"
            raise Error(f"token ids must be one list of integers, but got {got}")
        if len(ids) > self._slots:
            problem = f"the prompt has {len(ids)} tokens, but max_seq_len is {self._slots}"
            raise Error(problem, hint="shorten it, or load the model with a larger max_seq_len")
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise Error(f"token id {outside[0]} is outside the vocabulary of {self._vocabulary}")
        return ids.astype(I32)

    @contextmanager
    def _sequence(self) -> Iterator[sequence.Sequence]:
        try:
            state = self._idle.pop()
        except IndexError:
            state = sequence.Sequence(self._executable, self._slots)
        state.length = 0
        try:
            yield state
        finally:
            self._idle.append(state)
