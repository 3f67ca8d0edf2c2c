"""`fw.quantize_model`: from a float checkpoint to a calibrated GGUF file or a folder for vLLM."""

from __future__ import annotations

import gc
import hashlib
import math
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusewright import paths, progress
from fusewright.checkpoints import layout
from fusewright.checkpoints.checkpoint import Checkpoint, Shape
from fusewright.checkpoints.find import find
from fusewright.engine.load import load_model
from fusewright.engine.tracing import outline_of
from fusewright.errors import Error, SourceWarning, quoted, warn
from fusewright.feedback.device import Device
from fusewright.feedback.hessian import BLOCK
from fusewright.files.atomic import replacing, require_replaceable
from fusewright.formats.define import Format
from fusewright.formats.mixes import MIXES
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import Array
from fusewright.models import architecture
from fusewright.quantizer import budget, texts
from fusewright.quantizer.calibration import Calibration
from fusewright.quantizer.goal import USUAL_TYPE, Goal
from fusewright.quantizer.sensitivity import sensitivities
from fusewright.quantizer.store import Saved, Store
from fusewright.quantizer.texts import GivenText, Text
from fusewright.quantizer.traced import TracedModel
from fusewright.quantizer.weights import Weights
from fusewright.shortage import shortage_reported
from fusewright.writers.compressed_tensors import CompressedTensorsOutput
from fusewright.writers.gguf import GgufOutput
from fusewright.writers.source import network_of

USUAL_TOKENS = 8192, 32768
"""The default is 8 tokens for each input of the widest matrix, within these limits. It is 4 for a
budget, which needs the time for its sensitivities."""
WINDOW, NOISY = 256, 8
"""The tokens in a window. Of sampled text, one window in so many is random."""
PROBE_WINDOWS, PROBE_LENGTH = 2, 80
"""The text on which each array's sensitivity is measured."""


class Written(NamedTuple):
    """What `fw.quantize_model` has made."""

    path: Path
    bytes: int
    bits: float
    """The mean for a weight of the quantized matrices, scales included."""
    types: dict[str, str]
    """The format of each quantized tensor."""
    tokens: int
    """How many it was calibrated on."""


def quantize_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    type: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    text: GivenText = None,
    tokens: int | None = None,
    seed: int = 0,
    calibrate: bool = True,
    rescale: bool = True,
    target: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
) -> Written:
    """Quantizes a float model, and writes a GGUF file or a folder of compressed-tensors.

    - `type` is one of llama.cpp's, such as "Q4_K_M", which is the default. "W4A16" and "W8A16"
      write a folder.
    - `bits` or `size`, such as "92MB", is a budget that each tensor shares by its sensitivity.
    - `text` is the calibration text, or a `pathlib.Path` of it. By default the model samples one,
      from `seed`. About `tokens` of it are used.
    - Without `calibrate`, no text is used, and each weight is rounded to the nearest.
    - Without `rescale`, no scales move between weights, so that the model's LoRA adapters fit.
    """
    path = paths.as_path(output)
    goal, given = Goal.checked(path, type, bits, size), Text.checked(text)
    count = None if tokens is None else texts.checked_tokens(tokens)
    if not isinstance(seed, Integral) or isinstance(seed, bool) or seed < 0:
        raise Error(f"seed must be an integer, not negative, but got {quoted(seed)}")
    for name, flag in {"calibrate": calibrate, "rescale": rescale}.items():
        if not isinstance(flag, bool):
            raise Error(f"{name} must be True or False, but got {quoted(flag)}")
    if not calibrate and (given or count or not goal.type):
        needs = "a text" if given or count else "a budget, which is spent by measured sensitivity"
        raise Error(f"calibration is turned off, but is needed for {needs}")
    _require_free(path, goal)
    with shortage_reported():
        device = Device(target, threads)
        source = find(model, revision, _vet)
        paths.require_distinct(path, [*source.files, *layout.files_of(source.path)])
        try:
            with tempfile.TemporaryFile(dir=path.resolve().parent) as spill:
                store = Store((source.identity, goal.is_gguf, device.backend.fingerprint), spill)
                job = _Job(device, store, source, goal, calibrate and rescale)
                if calibrate:
                    job.calibrate(given, count, int(seed))
                return job.write(path)
        except Error:  # A failure of the C compiler is an OSError too.
            raise
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror or error}") from None


def _require_free(path: Path, goal: Goal) -> None:
    """Raises what writing would raise. A folder's files are never replaced."""
    require_replaceable(path)
    if goal.is_gguf and path.is_dir():
        raise Error(f"cannot write {path}: it is a folder")
    if not goal.is_gguf and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"cannot write {path}: it exists already", hint="name a new or empty folder")


def _vet(preview: Checkpoint) -> None:
    if preview.is_quantized:
        raise Error("the model is quantized already", hint="name the model in floats")
    architecture(preview.config)


class _Job:
    def __init__(
        self, device: Device, store: Store, source: Checkpoint, goal: Goal, rescales: bool
    ):
        self._device, self._store, self._source, self._goal = device, store, source, goal
        self._rescales = rescales
        kind = GgufOutput if goal.is_gguf else CompressedTensorsOutput
        self._output = output = kind(source, goal.type or USUAL_TYPE, rescales)
        self._network = network_of(output.checkpoint)
        self._model = model = TracedModel(output.checkpoint, self._network)
        self._members = {
            x: [y.name for y in each.members] or [x] for x, each in model.arrays.items()
        }
        """The tensors of each array. It stacks several if experts are stored one by one."""
        known = {x for names in self._members.values() for x in names}
        self._arrays = model.arrays | {x: y for x, y in output.tensors.items() if x not in known}
        self._members |= {name: [name] for name in self._arrays.keys() - self._members}
        self._shapes = {x: y.shape for x, y in self._arrays.items() if self._may_quantize(x)}
        if not self._shapes:
            raise Error(f"{source.path} has no matrix with a multiple of {BLOCK} inputs")
        self._weights, self._blocks, self._tokens = Weights(device, self._arrays), Saved(), 0
        self._formats = self._of_type(False) if goal.type else {}
        if not goal.type:
            self._spare = goal.spare(self._shapes, lambda x: self._output.size(self._by_tensor(x)))

    def _may_quantize(self, name: str) -> bool:
        tensors = self._output.tensors
        inputs, names = self._arrays[name].shape[-1:], self._members[name]
        is_held = all(x in tensors and tensors[x].shape[-1:] == inputs for x in names)
        is_allowed = is_held and all(map(self._output.may_quantize, names))
        return is_allowed and name not in self._model.exact and not inputs[0] % BLOCK

    def _by_tensor(self, formats: Mapping[str, Format]) -> dict[str, Format]:
        return {tensor: x for name, x in formats.items() for tensor in self._members[name]}

    def _of_type(self, is_calibrated: bool) -> dict[str, Format]:
        if isinstance(self._output, CompressedTensorsOutput):
            return dict.fromkeys(self._shapes, self._output.format)
        mix, head = MIXES[self._output.kind], self._model.ends.get("head")
        outline = outline_of(self._network)._replace(is_calibrated=is_calibrated)
        each = {x: mix.format_for(x, y[-1], x == head, outline) for x, y in self._shapes.items()}
        return {name: x for name, x in each.items() if x}

    def calibrate(self, text: Text | None, tokens: int | None, seed: int) -> None:
        """At 8 bits, rounding costs so little that there is nothing to gain."""
        if self._goal.type and all(map(_has_8_bits, self._formats.values())):
            if text or tokens:
                problem = f"{self._goal.type} gives each matrix 8 bits, so it is not calibrated"
                warn(SourceWarning(problem, hint="leave out text and tokens, which are not used"))
            return
        windows = self._windows(text, tokens, seed)
        store = self._store.within(hashlib.sha256(windows.tobytes()).hexdigest(), windows.shape)
        store = store.within(self._rescales)
        calibration = Calibration(self._device, self._model, self._weights, [*self._shapes])
        some = windows[: math.ceil(len(windows) / 2)]
        if self._rescales:
            calibration.rescale(store.within("rescaling"), some)
        if self._goal.type:
            self._formats = self._of_type(True)
        else:
            held_out = windows[-PROBE_WINDOWS:, :PROBE_LENGTH]
            measured = self._sensitivities(calibration, store.within("probe"), some, held_out)
            self._formats = budget.spent(self._spare, self._shapes, measured)
            self._output.kind = _nearest_type(self._formats, self._shapes)
        store = store.within([(name, x.name) for name, x in self._formats.items()])
        self._blocks = calibration.quantized("Quantizing", store, windows, self._formats, True)
        self._weights, self._tokens = calibration.weights, windows.size

    def _windows(self, text: Text | None, tokens: int | None, seed: int) -> Array:
        widest = max(shape[-1] for shape in self._shapes.values())
        usual = widest * (8 if self._goal.type else 4)
        count = tokens or min(max(usual, USUAL_TOKENS[0]), USUAL_TOKENS[1])
        network, device = self._network, self._device
        length = min(WINDOW, network.max_positions, network.short_length or WINDOW)
        if text:
            windows = text.spread(self._source.tokenizer, count, length)
            texts.require_known(self._source.path, windows, network.vocabulary)
            return windows

        tokenizer, noisy = self._source.tokenizer, count // length // NOISY
        start = texts.start_of(tokenizer)

        def sample() -> dict[str, Array]:
            options: dict[str, Any] = {"target": device.target, "threads": device.threads}
            options |= {"quantization": "Q8_0", "max_seq_len": length}
            options |= {"invariant": True, "draft": "none"}
            model, fluent = load_model(self._source.path, **options), count - noisy * length
            return {"ids": texts.sampled(model, network.vocabulary, fluent, length, [0, seed])}

        key = "text", count, seed, start, tokenizer.get_vocab_size(), self._source.generation
        windows = self._store.step(key, sample)["ids"]()
        gc.collect()  # The sampling model's memory is needed.
        return texts.with_noise(windows, network.vocabulary, len(start), noisy, [2, seed])

    def _sensitivities(
        self, calibration: Calibration, store: Store, windows: Array, held_out: Array
    ) -> dict[str, float]:
        """An array that the network does not read, as a multi-token head's, counts as usual."""
        formats = {name: budget.PROBE for name in self._shapes if name in self._model.arrays}
        blocks = calibration.quantized("Trying 4 bits", store, windows, formats, False)
        found = sensitivities(calibration, store, held_out, formats, blocks)
        sizes = {name: math.prod(shape) for name, shape in self._shapes.items()}
        usual = statistics.median(x / sizes[name] for name, x in found.items())
        return {name: found.get(name, usual * size) for name, size in sizes.items()}

    def write(self, path: Path) -> Written:
        formats = self._by_tensor(self._formats)
        tensors, weights = self._output.tensors, self._weights
        owners = {x: (name, i) for name, each in self._members.items() for i, x in enumerate(each)}

        @lru_cache(4)  # A layer's experts may alternate between their stacks.
        def made(name: str) -> Array:
            if name in self._formats:
                saved = self._blocks.get(name)
                return saved() if saved else weights.encoded(name, self._formats[name])
            stored = self._arrays[name]
            return to_numpy(weights.rescaled(name, stored if stored.members else tensors[name]))

        def read(tensor: str) -> Array:
            name, number = owners[tensor]
            if name not in self._formats and not weights.is_rescaled(name):
                return np.asarray(tensors[tensor])
            if self._arrays[name].members:
                return np.asarray(made(name)[number])
            return made.__wrapped__(name).reshape(*tensors[tensor].shape[:-1], -1)

        has_moved = any(map(weights.is_rescaled, self._arrays))
        self._output.is_rescaled = has_moved or self._source.is_rescaled
        with progress.stage(f"Writing {path}"), replacing(path) as partial:
            self._output.write(partial, formats, read)
            _require_free(path, self._goal)  # Files may have come into the folder meanwhile.
        mean = _mean_bits(self._formats, self._shapes)
        types = {name: x.name for name, x in formats.items()}
        return Written(path, self._output.size(formats), mean, types, self._tokens)


def _has_8_bits(format: Format) -> bool:
    return format.block_bytes >= (format.values_per_block or 1)


def _mean_bits(formats: Mapping[str, Format], shapes: Mapping[str, Shape]) -> float:
    data = sum(budget.nbytes(shapes[name], x) for name, x in formats.items())
    return 8 * data / sum(math.prod(shapes[name]) for name in formats)


def _nearest_type(formats: Mapping[str, Format], shapes: Mapping[str, Shape]) -> str:
    """For the file's header: that of the format which has the most weights."""
    counts: Counter[str] = Counter()
    for name, format in formats.items():
        counts[format.name] += math.prod(shapes[name])
    return MIXES[counts.most_common(1)[0][0]].name
