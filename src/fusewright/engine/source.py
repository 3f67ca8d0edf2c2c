"""From a checkpoint to one executable, which serves prefill and decode at every length."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from fusewright import progress
from fusewright.backends.compiled_plan import CompiledPlan
from fusewright.backends.interface import Backend, Compiler, Memory
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.find import find
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.checkpoints.lora import Loras
from fusewright.driver.compile import build
from fusewright.driver.executable import Executable
from fusewright.engine.assemble import assembled
from fusewright.engine.forward import Compiled, Forward
from fusewright.engine.model import About, Model
from fusewright.engine.model_cache import cached_executable
from fusewright.engine.options import LoadOptions
from fusewright.engine.title import formats_of, title
from fusewright.engine.tracing import ModelTracer
from fusewright.errors import Error, held_warnings
from fusewright.exported.network import Exported
from fusewright.formats import BUILT_IN
from fusewright.formats.mixes import Mix, Quantization
from fusewright.ir.graph import fingerprint
from fusewright.models import architecture, has_architecture, is_built_in
from fusewright.models.network import Network
from fusewright.tensor.trace import spec, trace

DEFAULT_SEQ_LEN = 8192
Purpose: TypeAlias = Literal["text", "chat"] | None
"""What the caller needs beside logits. A model that lacks it fails before its download."""


class ModelSource(NamedTuple):
    """Everything that a model's executable is compiled from, but for the target."""

    checkpoint: Checkpoint
    network: Network
    format: Quantization | None
    """The format to quantize to. None keeps the weights as the checkpoint has them."""
    max_seq_len: int
    options: LoadOptions = LoadOptions()
    loras: Loras = Loras()
    has_head: bool = False
    """Whether it keeps its last hidden states, for a multi-token head."""

    @classmethod
    def of(
        cls, model: str | os.PathLike[str], options: LoadOptions, purpose: Purpose = None
    ) -> ModelSource:
        """Finds the checkpoint, and downloads it if need be."""

        loras = Loras(options.adapters)  # A bad adapter is refused before the model's download.

        def vet(preview: Checkpoint) -> None:
            source = cls._of(preview, options)
            _vet(str(model), preview, source.format, purpose)
            if isinstance(source.network, Exported):  # Only a trace tells whether it can compile.
                ModelTracer(preview, None).trace(source.network, False, source.is_long)

        return cls._of(find(model, options.revision, vet), options)._replace(loras=loras)

    @classmethod
    def _of(cls, checkpoint: Checkpoint, options: LoadOptions) -> ModelSource:
        format, max_seq_len = options.format, options.max_seq_len
        network = _network(checkpoint)
        if format:
            held = format.formats(network.hidden_size) if isinstance(format, Mix) else [format]
            format = None if any(map(checkpoint.is_in, held)) else format
        if options.adapters and isinstance(network, Exported):
            network.refuse("adapters")
        if options.adapters and checkpoint.is_rescaled:
            problem = "was quantized with scales moved between its weights, so no adapter fits it"
            hint = "quantize the model with --no-rescale, or merge the adapter first"
            raise Error(f"{checkpoint.path} {problem}", hint=hint)
        if max_seq_len and max_seq_len > network.max_positions:
            limit = f"the model's max_position_embeddings is {network.max_positions}"
            if network.config.values.get("max_position_embeddings") != network.max_positions:
                limit = f"the model takes at most {network.max_positions} tokens"
            raise Error(f"max_seq_len is {max_seq_len}, but {limit}", hint="choose at most that")
        usual = min(network.max_positions, network.short_length or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)
        return cls(checkpoint, network, format, max_seq_len or usual, options)

    @property
    def is_long(self) -> bool:
        return self.max_seq_len > (self.network.short_length or self.max_seq_len)

    @property
    def title(self) -> str:
        return title(self.checkpoint.path, formats_of(self.checkpoint, self.format))

    @property
    def adapter_names(self) -> list[str]:
        """In the order of their numbers, which count from 1."""
        return [*self.options.adapters]

    def activations(self, compiler: Compiler) -> str:
        is_quantized = self.format is not None or self.checkpoint.is_quantized
        usual = "int8" if compiler.has_int8 and is_quantized else "float"
        return self.options.activations or usual

    def is_invariant(self, compiler: Compiler) -> bool:
        return self.options.invariant or compiler.always_invariant

    def identity(self, compiler: Compiler) -> object:
        """The model's part of the key of its compiled form in the cache."""
        format = self.format and _format_identity(self.format, self.network.hidden_size)
        kinds = format, self.options.kv_cache, self.activations(compiler)
        return (
            self.checkpoint.identity,
            self.loras.identity,
            self._equations(),
            self.has_head,
            *kinds,
            self.is_invariant(compiler),
        )

    def _equations(self) -> object:
        """A user's network may change under the same name, so it is known by what it computes."""
        if is_built_in(self.network):
            return self.is_long
        if isinstance(self.network, Exported):
            return self.is_long, self.network.version
        with held_warnings():
            return fingerprint(self._tracer().trace(self.network, False, self.is_long))

    def _tracer(self) -> ModelTracer:
        return ModelTracer(self.checkpoint, self.format, self.loras, self.options.kv_cache)

    def executable(self, backend: Backend) -> Executable:
        def make() -> tuple[CompiledPlan, Iterable[Memory]]:
            compiled, weights = self.build(backend)
            return compiled, and_then_wait(weights)

        def and_then_wait(weights: Iterable[Memory]) -> Iterator[Memory]:
            """Kernels compile in the background while the weights are read."""
            yield from weights
            shown.enter_context(progress.stage("Finishing the kernels"))

        with ExitStack() as shown:
            return cached_executable(self.identity(backend), backend, make)

    def model(self, compiled: Compiled, invariant: bool) -> Model:
        sizes = self.network.vocabulary, self.max_seq_len
        about = About(self.checkpoint, self.title, *sizes, invariant, self.adapter_names)
        return assembled(partial(Forward, compiled), about, self.options)

    def build(self, backend: Backend) -> tuple[CompiledPlan, Iterable[Memory]]:
        """Compiles the model. Each weight is read and repacked as the iterable yields it."""
        tracer, activations = self._tracer(), self.activations(backend)
        with progress.stage("Tracing the model"):
            program = tracer.trace(self.network, backend.prefers_fp16, self.is_long, self.has_head)
        with progress.stage(f"Compiling for {backend.name}"):
            options = tracer.bind, tracer.states, True, activations, self.options.invariant
            compiled, weights = build(program, backend, *options, tracer.cuts)
            backend.prepare(compiled.kernels)

        def with_progress() -> Iterator[Memory]:
            places = (x.storage for launch in compiled.plan.launches for x in launch.operands)
            count = len({x for x in places if x.kind == "weight"})
            title = "Quantizing" if self.format else "Reading weights"
            yield from progress.track(title, weights, count)

        return compiled, with_progress()


def _network(checkpoint: Checkpoint) -> Network:
    """A model file if there is one, and otherwise transformers' own code."""
    config = checkpoint.config
    is_named = isinstance(config.values.get("model_type"), str)
    if isinstance(checkpoint, HuggingFaceFolder) and is_named and not has_architecture(config):
        return Exported(checkpoint)
    return architecture(config)


def _vet(name: str, preview: Checkpoint, format: Quantization | None, purpose: Purpose) -> None:
    """Raises early the errors that would otherwise come only after the weights' download."""
    is_quantized = preview.is_quantized and not any(x.startswith("q0") for x in preview.formats)
    if format and is_quantized:
        hint = "leave `quantization` out to run it as it is, or load a float checkpoint"
        raise Error(f"{name} is quantized already, and not to {format.name}", hint=hint)
    if purpose:
        _ = preview.tokenizer
    if purpose == "chat" and not preview.template:
        raise Error(f"{name} has no chat template", hint="use generate, or an instruct model")


def _format_identity(format: Quantization, width: int) -> object:
    """A user's format may change under the same name, so it is known by what it computes."""
    if isinstance(format, Mix) or format in BUILT_IN.values():
        return format.name
    # An encoder need only take the model's own sizes, such as those that its groups divide.
    return fingerprint(trace(lambda x: format.decode(format.encode(x)), spec((width, width))))
