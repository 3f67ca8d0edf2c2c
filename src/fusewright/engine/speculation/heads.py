"""Compiles a checkpoint's multi-token head, and runs it on its model's hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright.backends.interface import Backend
from fusewright.checkpoints.lora import Loras
from fusewright.driver.executable import Executable, runner_of
from fusewright.engine.forward import Forward, Prediction, Span
from fusewright.engine.inputs import Inputs
from fusewright.engine.model_cache import cached_executable
from fusewright.engine.source import ModelSource
from fusewright.errors import Error
from fusewright.models.decoder import Decoder
from fusewright.models.multi_token import MultiTokenHead
from fusewright.models.state import KEPT, PAGE


def head_of(source: ModelSource) -> MultiTokenHead:
    network, checkpoint = source.network, source.checkpoint
    hint = 'use draft="lookup", or a draft model'
    if not isinstance(network, Decoder) or not (layouts := network.head_layouts()):
        kind = network.config.values.get("model_type")
        raise Error(f"no multi-token head is supported for {checkpoint.path}, a {kind}", hint=hint)
    for layout in layouts:
        if checkpoint.has_weight(f"{layout.projection}.weight"):
            return MultiTokenHead(network, layout)
    raise Error(f"{checkpoint.path} was saved without a multi-token head", hint=hint)


def head_executable(source: ModelSource, model: Executable, backend: Backend) -> Executable:
    """The embedding and the output matrix stay the very arrays of `model`."""
    options = source.options._replace(adapters={})
    own = source._replace(network=head_of(source), options=options, loras=Loras(), has_head=False)
    identity = "multi-token head", source.identity(backend)
    return cached_executable(
        identity, backend, partial(own.build, backend), runner_of(model).weights
    )


class HeadForward(Forward):
    """A span whose `pages` have KEPT reads the model's states there. Any other reads its own."""

    def __init__(self, compiled: Executable, model: Forward):
        super().__init__(compiled)
        self._model = model

    def run(self, spans: Sequence[Span]) -> Prediction:
        if self._arrays.get(KEPT) is not (kept := self._model.kept):  # It has been resized.
            self._arrays[KEPT] = kept
            self._recordings.clear()
        return super().run(spans)

    def _inputs(self, spans: Sequence[Span], blocks: int) -> Inputs:
        inputs = super()._inputs(spans, blocks)
        pages = [
            x.pages[KEPT][at // PAGE] if KEPT in x.pages else -1
            for x in spans
            for at in range(x.start, x.start + len(x.tokens))
        ]
        inputs.add(f"{KEPT}.pages", pages)
        return inputs
