"""From a checkpoint to one executable, which serves prefill and decode at every length."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral

from fusewright import progress
from fusewright.backends.interface import Backend, Memory
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.find import find
from fusewright.driver.compile import build, check_activations
from fusewright.driver.executable import Built, Executable
from fusewright.driver.store import cached
from fusewright.driver.targets import backend_for
from fusewright.engine.model import Model
from fusewright.engine.program import Tracer
from fusewright.errors import Error
from fusewright.formats import BUILT_IN
from fusewright.formats.define import Format, format_named
from fusewright.ir.graph import Constant
from fusewright.models import architecture
from fusewright.models.transformer import Transformer
from fusewright.tensor.trace import spec, trace

DEFAULT_SEQ_LEN = 8192


def load_model(
    model: str | os.PathLike[str],
    *,
    quantization: str | Format | None = None,
    target: str = "auto",
    max_seq_len: int | None = None,
    threads: int | None = None,
    activations: str | None = None,
) -> Model:
    """Compile a model from the Hugging Face hub, a folder or a GGUF file.

    `quantization=None` keeps the checkpoint's weights as they are. `max_seq_len` counts the prompt
    and its continuation; it defaults to the model's own limit, or 8192 if that is less.
    `activations` is "int8" for quantized weights on a CPU unless it is given, and else "float".
    """
    format = None if quantization is None else format_named(quantization)
    if format and not format.can_encode:
        names = ", ".join(name for name, each in BUILT_IN.items() if each.can_encode)
        raise Error(f"{format.name} can be read, but not made", hint=f"quantize to one of {names}")
    activations = check_activations(activations)
    if max_seq_len is not None and (not isinstance(max_seq_len, Integral) or max_seq_len < 1):
        raise Error(f"max_seq_len must be a positive integer, but got {max_seq_len!r}")
    backend, checkpoint = backend_for(target, threads), find(model)
    if format and format.name in checkpoint.formats:
        format = None
    network = architecture(checkpoint.config)
    if max_seq_len and max_seq_len > network.longest:
        limit = f"the model's max_position_embeddings is {network.longest}"
        raise Error(f"max_seq_len is {max_seq_len}, but {limit}", hint="choose at most that")
    executable = executable_for(checkpoint, network, format, backend, activations)
    length = int(max_seq_len or min(network.longest, DEFAULT_SEQ_LEN))
    return Model(executable, checkpoint, network.vocabulary, length)


def executable_for(
    checkpoint: Checkpoint,
    network: Transformer,
    format: Format | None,
    backend: Backend,
    activations: str | None,
) -> Executable:
    suits = backend.multiplies_bytes and (format is not None or checkpoint.is_quantized)
    int8 = activations == "int8" if activations else suits
    make = partial(_build, checkpoint, network, format, backend, int8)
    identity = checkpoint.identity, format and _identity(format, network.width), int8
    return cached(identity, backend, make)


def _identity(format: Format, width: int) -> object:
    """A user's format may change under the same name, so it is known by what it computes."""
    if format in BUILT_IN.values():
        return format.name
    # An encoder need only take the model's own sizes, such as those that its groups divide.
    program = trace(lambda weight: format.decode(format.encode(weight)), spec((width, width)))
    return repr(program), [x.array.tobytes() for x in program.nodes if isinstance(x, Constant)]


def _build(
    checkpoint: Checkpoint,
    network: Transformer,
    format: Format | None,
    backend: Backend,
    int8: bool,
) -> tuple[Built, Iterable[Memory]]:
    tracer = Tracer(checkpoint, format)
    with progress.stage(f"Compiling for {backend.name}"):
        program = tracer.trace(network, backend.multiplies_halves)
        built, weights = build(program, backend, tracer.bind, tracer.caches, True, int8)
        backend.prepare(built.kernels)

    def shown() -> Iterator[Memory]:
        with progress.stage("Quantizing" if format else "Reading weights"):
            yield from weights

    return built, shown()
