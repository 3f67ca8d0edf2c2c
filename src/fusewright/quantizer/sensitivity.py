"""Measures how much each array's rounding moves the model's predictions.

Each array in turn is quantized while all the others stay in floats, and a short text gives the KL
divergence. These variants of the model agree up to the array, so each branches off the float
model's stream there. Many go through the later stages together, which reads the weights once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from fusewright import progress
from fusewright.backends.interface import Memory
from fusewright.formats.define import Format
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import Array
from fusewright.quantizer.calibration import Calibration
from fusewright.quantizer.divergence import divergences, log_probabilities
from fusewright.quantizer.stages import Stream, WeightOf
from fusewright.quantizer.store import Saved, Store

TOGETHER = 48
"""The variants whose streams are held at once."""


def sensitivities(
    calibration: Calibration,
    store: Store,
    windows: Array,
    formats: Mapping[str, Format],
    blocks: Saved,
) -> dict[str, float]:
    """For each array, the mean KL divergence if it alone is replaced by its `blocks`."""
    read = dict.fromkeys(name for stage in calibration.stages.each for name in stage.weights)
    names, found = [x for x in read if x in formats], dict[str, float]()
    groups = [names[i : i + TOGETHER] for i in range(0, len(names), TOGETHER)]
    for group in progress.track("Measuring sensitivities", groups):
        measure = partial(_measured, calibration, windows, formats, blocks, group)
        found |= {name: float(x()) for name, x in store.step(group, measure).items()}
    return found


def _measured(
    calibration: Calibration,
    windows: Array,
    formats: Mapping[str, Format],
    blocks: Saved,
    names: Sequence[str],
) -> dict[str, Array]:
    device, stages, weights = calibration.device, calibration.stages, calibration.weights

    def variant(own: str, floats: WeightOf, name: str) -> Memory:
        return weights.decoded(own, formats[own], blocks[own]()) if name == own else floats(name)

    exact, streams, found = Stream(windows, {}), dict[str, Stream](), {}
    for number, stage in enumerate(stages.each):
        floats = cache(weights.floats)
        streams |= {x: exact for x in stage.weights if x in names and x not in streams}
        exact = stages.run(number, exact, floats)
        if not stage.sites:
            wanted = device(log_probabilities, "t v", exact.values[stages.logits])
        for name in streams:
            stream = stages.run(number, streams[name], partial(variant, name, floats))
            if stage.sites:
                streams[name] = stream
            else:
                terms = device(divergences, "t v, t v", wanted, stream.values[stages.logits])
                found[name] = np.maximum(to_numpy(terms).mean(), 0)
    return found
