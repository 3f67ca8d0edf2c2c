"""One rank's shard of a weight for tensor parallelism, cut from its packed arrays as they are.

Nothing is decoded or quantized again, so the ranks together compute with exactly the checkpoint's
values. Each array is cut along its own input or output axis, in proportion. Take 4-bit GPTQ with
4096 inputs in groups of 128, split by inputs over 2 ranks. Rank 1 owns inputs 2048 to 4095: rows
256 to 511 of `qweight`, which has 8 codes in a word, and rows 16 to 31 of `scales` and `qzeros`.

A cut must fall on the edge of a word and of a group, which `StoredWeight.granularity` states. Under
act-order any input may use any group, so every rank keeps all the scales and zero points. It also
keeps a scale that serves the whole of the axis that is cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight, stacked
from fusewright.errors import Error
from fusewright.ir.dtypes import Array


@dataclass(frozen=True)
class RankShard:
    """One of `count` equal parts of a weight's inputs, or else of its outputs."""

    rank: int
    count: int
    of_inputs: bool

    def axis(self, weight: StoredWeight) -> int:
        return -1 if self.of_inputs or len(weight.shape) == 1 else -2

    def ranges(self, weight: StoredWeight) -> list[range]:
        """The rank's inputs or outputs. Each section of a fused weight gives one range."""
        sections = (not self.of_inputs and weight.sections) or [weight.shape[self.axis(weight)]]
        pairs = zip(accumulate(sections, initial=0), sections, strict=False)
        sized = ((start, size // self.count) for start, size in pairs)
        return [range(x + self.rank * size, x + (self.rank + 1) * size) for x, size in sized]

    def refusal(self, weight: StoredWeight, groups: str) -> Error:
        size, kind = len(self.ranges(weight)[-1]), "inputs" if self.of_inputs else "outputs"
        problem = f"cannot be split over {self.count} ranks: a share of {size} {kind}"
        hint = "choose another number of ranks, or a format with smaller groups"
        return next(iter(weight.parts.values())).error(f"{problem} is not whole {groups}", hint)

    def of(self, weight: StoredWeight) -> StoredWeight:
        """The shard as a weight of its own. The arrays must already be known to fit its shape."""
        axis, ranges = self.axis(weight), self.ranges(weight)
        granularity = weight.granularity[self.of_inputs]
        if any(len(span) % granularity for span in ranges):
            assert weight.format
            raise self.refusal(weight, f"groups of {granularity} in {weight.format.name}")

        def part(name: str, stored: StoredArray) -> StoredArray:
            along = self._axis_in(weight, name)
            if along is None or (weight.format and stored.shape[along] == 1):
                return stored
            size, full = stored.shape[along], weight.shape[axis]
            scaled = [range(x.start * size // full, x.stop * size // full) for x in ranges]
            return _cut(stored, along, scaled)

        parts = {name: part(name, stored) for name, stored in weight.parts.items()}
        shape = resized(weight.shape, axis, sum(map(len, ranges)))
        options = {name: shape[-1] if name == "depth" else x for name, x in weight.options.items()}
        return replace(weight, parts=parts, shape=shape, options=options)

    def _axis_in(self, weight: StoredWeight, name: str) -> int | None:
        """The axis to cut in one of the arrays, or None to keep it whole.

        A format labels each axis with a formula. Those that start with N follow the outputs, and
        the others follow the inputs.
        """
        if weight.format is None:
            return self.axis(weight)
        if self.of_inputs and name in weight.unsplit_parts:
            return None
        labels = weight.format.arrays[name].shape
        found = (i for i, x in enumerate(labels) if str(x).startswith("N") != self.of_inputs)
        return next((i - len(labels) for i in found), None)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis:][1:]


def _cut(stored: StoredArray, axis: int, ranges: Sequence[range]) -> StoredArray:
    if stored.members:
        return stacked([_cut(member, axis, ranges) for member in stored.members])

    def read() -> Array:
        full = stored.read().swapaxes(axis, 0)
        pieces = [full[span.start : span.stop].swapaxes(axis, 0) for span in ranges]
        return np.ascontiguousarray(np.concatenate(pieces, axis))

    return replace(stored, shape=resized(stored.shape, axis, sum(map(len, ranges))), read=read)
