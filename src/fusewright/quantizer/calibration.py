"""The passes of a calibration, each of which takes text through the model a stage at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from fusewright import progress
from fusewright.backends.interface import Memory
from fusewright.feedback.device import Device
from fusewright.formats.define import Format
from fusewright.ir.dtypes import Array
from fusewright.quantizer.fitting import Fitter
from fusewright.quantizer.rescaling import Move, moves, rescaling, scales_for
from fusewright.quantizer.stages import Stages, Stream, WeightOf
from fusewright.quantizer.store import Saved, Store
from fusewright.quantizer.traced import TracedModel
from fusewright.quantizer.weights import Weights


class _Walk:
    """A stream that moves only when it is needed, so that steps from an earlier run cost little."""

    def __init__(self, stages: Stages, windows: Array, weight_of: WeightOf):
        self._stages, self._weight_of = stages, weight_of
        self._stream, self._done = Stream(windows, {}), 0

    def after(self, number: int) -> Stream:
        while self._done <= number:
            self._stream = self._stages.run(self._done, self._stream, self._weight_of)
            self._done += 1
        return self._stream


class Calibration:
    def __init__(self, device: Device, model: TracedModel, weights: Weights, names: list[str]):
        """`names` are those of the arrays to calibrate."""
        self.device, self.model, self.weights, self.names = device, model, weights, names
        self.stages = Stages(device, model, model.sites(names))

    def rescale(self, store: Store, windows: Array) -> None:
        """Finds the scales to move between weights. All later passes see the rescaled model."""
        walk = _Walk(self.stages, windows, self.weights.floats)
        levels = {site.x: i for i, x in enumerate(self.stages.each) for site in x.sites}

        def make(move: Move) -> dict[str, Array]:
            stream = walk.after(levels[move.site.x])
            return {"scales": scales_for(self.device, self.weights, move, stream)}

        found = [x for x in moves(self.model, self.names) if x.site.x in levels]
        scaled = [
            (move, store.step(move.readers, partial(make, move))["scales"]())
            for move in progress.track("Rescaling", sorted(found, key=lambda x: levels[x.site.x]))
        ]
        self.weights = Weights(self.device, self.weights.arrays, rescaling(self.model, scaled))

    def quantized(
        self,
        title: str,
        store: Store,
        windows: Array,
        formats: Mapping[str, Format],
        corrects: bool,
    ) -> Saved:
        """The blocks of each array. Unless it `corrects`, every matrix sees the float model."""
        weights, blocks = self.weights, Saved()
        fitter = Fitter(self.device, self.model, weights, formats)

        def so_far(name: str) -> Memory:
            if name not in blocks:
                return weights.floats(name)
            return weights.decoded(name, formats[name], blocks[name]())

        exact = _Walk(self.stages, windows, weights.floats)
        walk = _Walk(self.stages, windows, so_far) if corrects else exact

        def fit(number: int) -> dict[str, Array]:
            streams = walk.after(number), exact.after(number) if corrects else None
            each = (fitter.blocks(site, *streams) for site in self.stages.each[number].sites)
            return {name: x for made in each for name, x in made.items()}

        def encode(name: str) -> dict[str, Array]:
            return {name: weights.encoded(name, formats[name])}

        fitted = {name for stage in self.stages.each for x in stage.sites for name in x.names}
        steps: dict[object, Callable[[], dict[str, Array]]] = {}
        steps |= {name: partial(encode, name) for name in formats if name not in fitted}
        steps |= {i: partial(fit, i) for i in range(len(self.stages.each) - 1)}
        for name, make in progress.track(title, steps.items()):
            blocks |= store.step(name, make)
        return blocks
