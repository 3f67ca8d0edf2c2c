"""Finds the weights that a network asks for, however a checkpoint has joined or stacked them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.checkpoint import (
    Checkpoint,
    Shape,
    StoredWeight,
    changed,
    section,
    stacked,
)
from fusewright.checkpoints.lora import Lora
from fusewright.ir.dtypes import Array

_OLDER_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class ExpertLayout(NamedTuple):
    """How a family stores all of a layer's experts in `gate_up_proj` and `down_proj`."""

    is_transposed: bool = False
    """Whether floats lie as [experts, inputs, outputs]."""
    is_interleaved: bool = False
    """Whether the outputs of gate and up alternate."""


class _Part(NamedTuple):
    whole: str
    sections: Sequence[int]
    number: int
    groups: int


class Lookup:
    def __init__(self, checkpoint: Checkpoint, loras: Sequence[Lora] = ()):
        self._checkpoint, self._loras = checkpoint, loras
        self._parts: dict[str, _Part] = {}
        self._defined: dict[str, StoredWeight] = {}
        self.other_names: Callable[[str], Sequence[str]] = lambda _: ()
        """A family whose checkpoints spell a name in several ways sets this."""

    def weight(self, name: str, shape: Shape, is_transposed: bool = False) -> StoredWeight:
        if name in self._defined:
            return self._defined[name]
        if part := self._parts.get(name):
            sizes = [*shape]
            sizes[-len(shape[-2:])] = sum(part.sections)
            whole = self.weight(part.whole, tuple(sizes), is_transposed)
            return self._checkpoint.as_part(name, section(whole, *part[1:]))
        if is_transposed:
            return self._checkpoint.transposed_weight(name, shape)
        return self._checkpoint.weight(self._stored_name(name) or name, shape)

    def has(self, name: str) -> bool:
        return name in self._defined or name in self._parts or bool(self._stored_name(name))

    def _stored_name(self, name: str) -> str | None:
        return next(filter(self._checkpoint.has_weight, (name, *self.other_names(name))), None)

    def skip(self, module: str) -> None:
        """Lets the checkpoint hold a module that the network has no use for."""
        for name in module, *self.other_names(module):
            self._checkpoint.skip(name)

    def define(self, name: str, weight: StoredWeight) -> None:
        """Makes `name` stand for a weight that was put together from stored ones."""
        self._defined[name] = weight

    def join(self, whole: str, parts: Mapping[str, int], groups: int = 1) -> None:
        """Says that the module `whole` may hold these modules, with so many outputs each.

        No weight changes if the first part is stored alone, or `whole` is not stored at all. For
        `groups`, see `checkpoint.section`.
        """
        if not self.has(f"{next(iter(parts))}.weight") and self.has(f"{whole}.weight"):
            self.split(whole, parts, groups)
        for lora in self._loras:  # It may have been trained on a checkpoint that joins them.
            lora.split(whole, parts, groups)

    def split(self, whole: str, parts: Mapping[str, int], groups: int = 1) -> None:
        """The same for parts that are stored in no other way."""
        for number, name in enumerate(parts):
            for suffix in ".weight", ".bias":
                self._parts[name + suffix] = _Part(
                    whole + suffix, [*parts.values()], number, groups
                )
        for lora in self._loras:
            lora.split(whole, parts, groups)

    def reordered(self, module: str, order: Array, of_inputs: bool = False) -> None:
        """Says that a stored output or input `i` is `order[i]` in transformers, for adapters."""
        for lora in self._loras:
            lora.reorder(module, order, of_inputs)

    def columns(self, name: str, sections: Sequence[int], count: int) -> list[str]:
        """Defines a vector for each column of a float matrix, and gives their names.

        A kernel then reads each one in order. Ranks share each of the `sections` of its rows.
        """
        whole = self.weight(name, (sum(sections), count))
        names = [f"{name}[{i}]" for i in range(count)]
        for i, each in enumerate(names):
            column = changed(whole, whole.shape[:1], partial(np.take, indices=i, axis=1))
            parts = {"values": replace(column.parts["values"], name=each)}
            self.define(each, replace(column, parts=parts, sections=sections))
        return names

    def experts(
        self, module: str, kind: str, shape: Shape, layout: ExpertLayout
    ) -> Mapping[str, Sequence[int]]:
        """Finds the "gate", "up" or "down" matrices of the experts in `module`.

        It gives the name of each weight that stacks some of them, and the experts that it has. Only
        experts that are stored alike can be stacked, so there may be more than one. A bias is then
        called `{module}.{kind}_proj.bias`, and has the shape [experts, outputs, 1].
        """
        name, count = f"{module}.{kind}_proj.weight", shape[0]
        for place in (
            () if self.has(name) else (module, module.replace(".mlp.", ".block_sparse_moe."))
        ):
            if self._find_stack(module, place, kind, shape, layout):
                break
            for own in f"{kind}_proj", _OLDER_NAMES[kind]:
                names = [f"{place}.{i}.{own}.weight" for i in range(count)]
                if any(map(self.has, names)):
                    return self._stacked(name, [self.weight(x, shape[1:]) for x in names])
        return {name: range(count)}

    def _find_stack(
        self, module: str, place: str, kind: str, shape: Shape, layout: ExpertLayout
    ) -> bool:
        """Defines the weight and the bias of a kind, if one tensor in `place` has all experts'."""
        block, (count, outputs, inputs) = place.removesuffix(".experts"), shape
        alone = [f"{place}.{kind}_proj", *[f"{block}.output_linear.weight"] * (kind == "down")]
        joined = [f"{place}.gate_up_proj", f"{block}.input_linear.weight"] * (kind != "down")
        if not (whole := next(filter(self.has, alone + joined), None)):
            return False
        sections = [outputs] * (1 + (whole in joined))
        groups = outputs if layout.is_interleaved else 1
        found = {"weight": self.weight(whole, (count, sum(sections), inputs), layout.is_transposed)}
        if self.has(f"{whole}_bias"):
            found["bias"] = self.weight(f"{whole}_bias", (count, sum(sections), 1))
        for suffix, weight in found.items():
            own = section(weight, sections, kind == "up", groups) if whole in joined else weight
            self.define(f"{module}.{kind}_proj.{suffix}", own)
        return True

    def _stacked(self, name: str, experts: list[StoredWeight]) -> dict[str, list[int]]:
        alike: dict[str, list[int]] = {}
        for number, expert in enumerate(experts):
            alike.setdefault(repr(expert.layout), []).append(number)
        stacks = {f"{name}, from {numbers[0]}": numbers for numbers in alike.values()}
        for stack, numbers in stacks.items():
            self.define(stack, stacked_weights([experts[i] for i in numbers]))
        return stacks


def stacked_weights(weights: Sequence[StoredWeight]) -> StoredWeight:
    """Weights that are stored alike, along a new first axis."""
    first = weights[0]
    parts = {name: stacked([weight.parts[name] for weight in weights]) for name in first.parts}
    return replace(first, parts=parts, shape=(len(weights), *first.shape))
