"""From a checkpoint to one executable, which serves prefill and decode at every length."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any

from fusewright import progress
from fusewright.backends.interface import Backend, Memory
from fusewright.driver.compile import build, check_activations
from fusewright.driver.executable import Built
from fusewright.driver.quantize import quantize
from fusewright.driver.store import cached
from fusewright.driver.targets import backend_for
from fusewright.engine.model import Model
from fusewright.errors import Error
from fusewright.formats import Format, format_named
from fusewright.ir.dtypes import F16, F32, I32, Array
from fusewright.ir.signature import Parameter
from fusewright.models.checkpoint import Checkpoint, find
from fusewright.models.config import Settings
from fusewright.models.llama import Llama
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import dim, spec, spec_of, trace_parameters

ARCHITECTURES = {"llama": Llama}
DEFAULT_SEQ_LEN = 8192


def load_model(
    model: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    target: str = "auto",
    max_seq_len: int | None = None,
    threads: int | None = None,
    activations: str | None = None,
) -> Model:
    """Compile a model from the Hugging Face hub or a folder of safetensors.

    `quantization=None` keeps the checkpoint's precision. `max_seq_len` counts the prompt and its
    continuation; it defaults to the model's own limit, or 8192 if that is less.
    """
    format = None if quantization is None else format_named(quantization)
    check_activations(activations)
    if max_seq_len is not None and (not isinstance(max_seq_len, Integral) or max_seq_len < 1):
        raise Error(f"max_seq_len must be a positive integer, but got {max_seq_len!r}")
    backend, checkpoint = backend_for(target, threads), find(model)
    config = Settings(checkpoint.config, checkpoint.config_path)
    network = ARCHITECTURES[config.choice("model_type", list(ARCHITECTURES))].read(config)
    config.refuse("quantization_config", hint="load the float checkpoint, with a quantization")
    if max_seq_len and max_seq_len > network.longest:
        limit = f"the model's max_position_embeddings is {network.longest}"
        raise Error(f"max_seq_len is {max_seq_len}, but {limit}", hint="choose at most that")
    make = partial(_build, checkpoint, network, format, backend)
    executable = cached((checkpoint.identity, format and format.name), backend, make)
    length = int(max_seq_len or min(network.longest, DEFAULT_SEQ_LEN))
    return Model(executable, checkpoint, network.vocabulary, length)


def _build(
    checkpoint: Checkpoint, network: Llama, format: Format | None, backend: Backend
) -> tuple[Built, Iterable[Memory]]:
    shapes = dict(network.tensors())
    arrays: dict[str, tuple[Array, ...]] = {}
    for name in progress.track("Quantizing" if format else "Reading weights", shapes):
        array = checkpoint.tensor(name, shapes[name])
        arrays[name] = quantize(array.T, format.name) if format and array.ndim == 2 else (array,)
    floats = (
        x.dtype for name, parts in arrays.items() if len(shapes[name]) == 2 for x in parts[-1:]
    )
    precision = next(floats)

    def step(tokens: Tensor, positions: Tensor, wanted: Tensor, *rest: Tensor) -> Any:
        stored, weights = iter(rest[len(cache) :]), {}
        for name, shape in shapes.items():
            parts = [next(stored) for _ in arrays[name]]
            packed = format and len(shape) == 2
            weights[name] = format.decode(*parts)[: shape[1]].T if format and packed else parts[0]
        inputs = precision if backend.multiplies_halves else F32
        logits, filled = network.forward(
            weights, inputs, tokens, positions, wanted, rest[: len(cache)]
        )
        return logits, logits.argmax(axis=-1), *filled

    rows, slots = spec([dim("tokens", min=1)], I32), dim("slots", min=1)
    layer = spec([network.key_heads, slots, network.head_size], F32 if precision == F32 else F16)
    cache = [Parameter(f"cache{i}", *layer) for i in range(2 * network.layers)]
    bind = {f"{name}:{i}": x for name, parts in arrays.items() for i, x in enumerate(parts)}
    parameters = [
        *(Parameter(name, *rows) for name in ("tokens", "positions")),
        Parameter("wanted", *spec([dim("wanted", min=1)], I32)),
        *cache,
        *(Parameter(name, *spec_of(array)) for name, array in bind.items()),
    ]
    with progress.stage(f"Compiling for {backend.name}"):
        program = trace_parameters(type(network).__name__, step, parameters)
        built, weights = build(program, backend, bind, [x.name for x in cache], strict=True)
        backend.load(built.kernels)
    return built, weights
