"""Runs a traced model in the reference interpreter, in steps that mix several sequences."""

import numpy as np

import fusewright as fw
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.engine.tracing import ModelTracer
from fusewright.models.state import PAGE

SEQUENCES, BLOCKS = 3, 2


class Interpreted:
    """Sequence i has pages i * BLOCKS onward. States start as noise, which must never show."""

    def __init__(self, folder, **options):
        source = ModelSource.of(folder, LoadOptions.checked(**options))
        self.tracer = ModelTracer(source.checkpoint, source.format)
        self.program = self.tracer.trace(source.network, False, source.is_long)
        self._arrays = {i: np.asarray(x) for i, x in self.tracer.bind.items()}
        noise = np.random.default_rng(0)
        for i in self.tracer.states:
            state = self.program.parameters[i]
            shape = SEQUENCES * BLOCKS, *(x.offset for x in state.shape[1:])
            self._arrays[i] = noise.uniform(1, 9, shape).astype(state.dtype)

    def step(self, *spans):
        """The logits of all tokens. A span is (sequence, its first position, token ids)."""
        owners = np.int32([sequence for sequence, _, _ in spans])
        lengths = [len(ids) for _, _, ids in spans]
        positions = np.concatenate([start + np.arange(len(ids)) for _, start, ids in spans])
        given = {
            "tokens": np.concatenate([ids for _, _, ids in spans]),
            "positions": positions,
            "wanted": np.arange(sum(lengths))[::-1],
            "sampled": [0],
            "sequences": np.repeat(np.arange(len(spans)), lengths),
            "pages": np.repeat(owners, lengths) * BLOCKS + positions // PAGE,
            "table": owners[:, None] * BLOCKS + np.arange(BLOCKS),
            "offsets": np.cumsum([0, *lengths]),
            "slots": owners,
        }
        arguments = [
            self._arrays[i] if i in self._arrays else np.int32(given[x.name.split(".")[-1]]).copy()
            for i, x in enumerate(self.program.parameters)
        ]
        logits, _, *states = fw.evaluate(self.program, *arguments)
        self._arrays |= dict(zip(self.tracer.states, states, strict=True))
        return logits[::-1]
