"""`fw.compare_models`: how far quantized models' predictions are from those of the float model."""

from __future__ import annotations

import gc
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from fusewright import progress
from fusewright.checkpoints.find import located
from fusewright.engine.built import is_built
from fusewright.engine.load import model_for
from fusewright.engine.model import About, Model, parts_of
from fusewright.engine.options import LoadOptions
from fusewright.errors import Error, quoted
from fusewright.feedback.device import Device
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import I32, Array
from fusewright.quantizer import texts
from fusewright.quantizer.divergence import divergences, log_probabilities
from fusewright.quantizer.texts import GivenText, Text
from fusewright.shortage import shortage_reported
from fusewright.tensor.arrange import take_along_axis
from fusewright.tensor.core import Tensor

USUAL_TOKENS, WINDOW = 4096, 512
Name: TypeAlias = str | os.PathLike[str]


class Cost(NamedTuple):
    """A model's predictions for each next token of a text, beside the float model's."""

    model: str
    bytes: int
    """Those of its files, or of its weights in memory if it was quantized as it loaded."""
    kl: float
    """The mean KL divergence from the float model, in nats."""
    kl_error: float
    """The standard error of that mean."""
    perplexity: float
    agreement: float
    """The share of positions at which both have the same likeliest token."""
    tokens: int


def compare_models(
    models: Name | Iterable[Name],
    against: Name,
    *,
    text: GivenText = None,
    tokens: int = USUAL_TOKENS,
    quantization: Any = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    target: str = "auto",
    threads: int | None = None,
) -> list[Cost]:
    """Gives a `Cost` for each of `models`, and last one for the float model `against`.

    `text` is a string or a `pathlib.Path`, of which the first `tokens` are used. By default the
    float model samples a text. `quantization`, `activations` and `kv_cache` are those of
    `load_model`, and apply to `models` alone. With a list of quantizations, each is tried.
    Activations are floats by default, but a built folder keeps those that it was built with.
    """
    names = [*models] if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    formats = quantization if isinstance(quantization, list | tuple) else [quantization]
    given, count = Text.checked(text), texts.checked_tokens(tokens)
    each = [{"quantization": x, "activations": activations, "kv_cache": kv_cache} for x in formats]
    if not names or not each:
        raise Error("there is no model to compare")
    for options in each:
        LoadOptions.checked(**options)
    for name in (*names, against):
        located(name)
    try:
        with shortage_reported(), tempfile.TemporaryFile() as spill:
            reference = _Reference(Device(target, threads), against, given, count, spill)
            costs = [reference.cost_of(name, **options) for name in names for options in each]
    except Error:  # A failure of the C compiler is an OSError too.
        raise
    except OSError as error:
        raise Error(f"cannot keep the float model's logits in a temporary file: {error}") from None
    return [*costs, reference.cost]


class _Reference:
    """The float model's log-probabilities wait in a file, so that one model is loaded at a time."""

    def __init__(
        self, device: Device, name: Name, text: Text | None, tokens: int, spill: IO[bytes]
    ):
        self._device, self._name, self._spill = device, name, spill
        model, about = self._loaded(name)
        self._vocabulary = about.checkpoint.active_vocabulary or about.vocabulary
        self._ids, length = model.tokenizer.get_vocab(), min(WINDOW, model.max_seq_len)
        if text:
            windows = text.first(model.tokenizer, tokens, length)
        else:
            windows = texts.sampled(model, self._vocabulary, tokens, length, [1]).tolist()
        self._windows = [x for x in windows if len(x) > 1]
        own = []
        for ids in progress.track(f"Running {name}", self._windows):
            texts.require_known(name, ids, self._vocabulary)
            exact = to_numpy(device(log_probabilities, "t v", self._logits(model, ids)))
            np.save(spill, exact)
            own.append(self._terms(exact, exact, ids))
        self.cost = _cost(str(name), _size(model, False), own)._replace(kl=0.0, kl_error=0.0)

    def cost_of(self, name: Name, **options: Any) -> Cost:
        gc.collect()  # The model before it may hold most of the device's memory.
        model, about = self._loaded(name, **options)
        self._require_alike(name, model, about)
        self._spill.seek(0)
        terms = [
            self._terms(np.load(self._spill), self._logits(model, ids), ids)
            for ids in progress.track(f"Running {name}", self._windows)
        ]
        format = options["quantization"]
        label = f"{name} ({getattr(format, 'name', format)})" if format else str(name)
        return _cost(label, _size(model, bool(format)), terms)

    def _loaded(
        self, name: Name, activations: str | None = None, **options: Any
    ) -> tuple[Model, About]:
        options |= {"target": self._device.target, "threads": self._device.threads, "draft": "none"}
        options["activations"] = activations or (None if is_built(name) else "float")
        model = model_for("text", name, **options)
        return model, parts_of(model)[1]

    def _require_alike(self, name: Name, model: Model, about: About) -> None:
        """Containers pad a vocabulary, and spell special tokens, each in their own way."""
        own = model.tokenizer.get_vocab()
        other = [token for token, number in self._ids.items() if own.get(token) != number]
        if about.vocabulary < self._vocabulary or len(other) > len(self._ids) / 100:
            cause = f"{about.vocabulary} tokens, not {self._vocabulary}"
            cause = f"another id for {quoted(min(other))}" if other else cause
            problem = f"{name} has another vocabulary than {self._name}: {cause}"
            raise Error(problem, hint="compare a model with the one that it was made from")
        if (most := model.max_seq_len) < (length := len(self._windows[0]) - 1):
            problem = f"{name} takes at most {most} tokens, but a window of the text has {length}"
            raise Error(problem, hint=f"give it a longer context, or use at most {most} tokens")

    def _logits(self, model: Model, ids: Sequence[int]) -> Array:
        return np.ascontiguousarray(model.logits(ids[:-1])[:, : self._vocabulary])

    def _terms(self, exact: Array, logits: Array, ids: Sequence[int]) -> Array:
        found = self._device(_terms, "t v, t v, t", exact, logits, np.array(ids[1:], I32))
        return np.array([*map(to_numpy, found)], float)


def _terms(exact: Tensor, logits: Tensor, following: Tensor) -> tuple[Tensor, ...]:
    losses = -take_along_axis(log_probabilities(logits), following[:, None])[:, 0]
    return divergences(exact, logits), losses, exact.argmax(-1) == logits.argmax(-1)


def _cost(name: str, size: int, terms: list[Array]) -> Cost:
    kl, losses, agrees = np.concatenate(terms, axis=1)
    if not np.isfinite(losses).all():
        raise Error(f"{name} gives logits that are not finite on this text")
    error, perplexity = kl.std(ddof=1) / math.sqrt(len(kl)), np.exp(losses.mean())
    mean, agreement = max(float(kl.mean()), 0), float(agrees.mean())
    return Cost(name, size, mean, float(error), float(perplexity), agreement, len(kl))


def _size(model: Model, is_quantized_here: bool) -> int:
    forward, about, _ = parts_of(model)
    files = [] if is_quantized_here else getattr(about.checkpoint, "files", [])
    return sum(x.stat().st_size for x in files) or forward.weight_bytes
