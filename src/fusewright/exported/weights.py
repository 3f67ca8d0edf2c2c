"""Finds a module's parameters in a checkpoint, as transformers would, and reads none of them.

Names on disk may differ from the module's. transformers has a table of renamings, and of
conversions such as "stack each expert's gate, stack each up, and concatenate the two". Its own code
matches the names here. The conversions become views of the stored tensors, which so stay packed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fusewright.checkpoints.checkpoint import Shape, StoredWeight, swapped
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.checkpoints.lookup import stacked_weights
from fusewright.errors import Error
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.graph import Input
from fusewright.ir.index import as_index
from fusewright.models.context import ForwardContext
from fusewright.tensor.arrange import concat
from fusewright.tensor.core import Tensor


@dataclass
class _Source:
    """The stored tensors that make some parameters, by the pattern that their names match."""

    converter: Any = None
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    targets: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Wanted:
    """A tensor on its way from the checkpoint to a parameter."""

    name: str
    source: _Source
    shape: Shape
    depth_axis: int
    role: str
    is_exact: bool
    pattern: str = ""


class Weights:
    def __init__(self, ctx: ForwardContext, checkpoint: HuggingFaceFolder, module: Any):
        self._ctx, self._checkpoint, self._module = ctx, checkpoint, module
        self._tensors = module.state_dict(keep_vars=True)
        self._shapes = checkpoint.stored_shapes
        self._sources: dict[str, _Source] = {}
        self._read: set[str] = set()
        self.sections: dict[str, list[int]] = {}
        """For a matrix that is several stored ones, the number of outputs of each."""
        self._match_names()

    def _match_names(self) -> None:
        table = get_model_conversion_mapping(self._module)
        renamings = [x for x in table if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in table if isinstance(x, loading.WeightConverter)]
        by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
        within = self._module.base_model_prefix, self._tensors
        # A quantized matrix is several tensors, of which none need have the name `weight`.
        matrices = {re.sub(r"\.[^.]*$", ".weight", name) for name in self._shapes}
        names = {*self._shapes, *filter(self._checkpoint.has_weight, matrices)}
        for stored in sorted(names, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(stored, renamings, converters, *within)
            if name not in self._tensors and stored in self._tensors:
                name, pattern = stored, None
            if name not in self._tensors:
                continue
            source = self._sources.setdefault(name, _Source(by_pattern.get(pattern)))
            source.names[pattern or ""].append(stored)
            if source.converter and not source.targets:
                first, *_ = patterns = source.converter.target_patterns
                source.targets = [name.replace(first, x) for x in patterns]
                self._sources |= dict.fromkeys(source.targets, source)

    def skip_others(self) -> None:
        """Lets the checkpoint hold what the module has and text never needs, or what it drops."""
        ignored = getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ()
        dropped = [x for x in self._shapes if any(re.search(y, x) for y in ignored)]
        known = {x for each in self._sources.values() for y in each.names.values() for x in y}
        for name in {x.removesuffix(".weight") for x in {*dropped, *known} - self._read}:
            self._checkpoint.skip(name)

    def has(self, name: str) -> bool:
        return name in self._sources

    def values(self, name: str) -> Array:
        """The values of a buffer that the checkpoint holds."""
        source, shape = self._sources[name], tuple(self._tensors[name].shape)
        if source.converter:
            raise Error(f"{self._checkpoint.path}: the buffer {name} would need a conversion")
        stored = source.names[""][0]
        weight = self._checkpoint.weight(stored, shape)
        if weight.format or weight.parts["values"].shape != shape:
            raise weight.mismatch()
        return np.asarray(weight.parts["values"])

    def tensor(
        self, name: str, depth_axis: int = -1, role: str = "", is_exact: bool = False
    ) -> Tensor:
        """The parameter, in the module's shape. Matmuls sum over its `depth_axis`."""
        own = self._tensors[name]
        if not self._checkpoint.files:  # Before the download, only the structure is checked.
            return Tensor(Input(shape=tuple(map(as_index, own.shape)), dtype=F32, position=0))
        tied = (other for other, x in self._tensors.items() if x is own and self.has(other))
        if not (found := name if self.has(name) else next(tied, None)):
            raise self._checkpoint.lacks(name)
        source = self._sources[found]
        wanted = _Wanted(
            found, source, tuple(own.shape), depth_axis, role, is_exact, next(iter(source.names))
        )
        return self._converted(wanted, source.converter.operations if source.converter else ())

    def _converted(self, wanted: _Wanted, operations: Sequence[Any]) -> Tensor:
        """The result of the last operation. Each one says what it needs from those before it."""
        names, shape = wanted.source.names[wanted.pattern], wanted.shape
        if not operations:
            return self._stored(wanted, names[:1], is_stack=False)
        *before, last = operations
        axis = getattr(last, "dim", 0) % len(shape)

        def operand(size: int = shape[axis], **changes: Any) -> Tensor:
            resized = (*shape[:axis], size, *shape[axis + 1 :])
            return self._converted(replace(replace(wanted, shape=resized), **changes), before)

        match type(last).__name__:
            case "MergeModulelist" if not before and not axis:
                return self._stored(wanted, names, is_stack=True)
            case "Concatenate" if last.num_shards_attribute is None:
                patterns = wanted.source.converter.source_patterns
                sizes = self._sizes(wanted, patterns, axis - len(shape))
                if axis - len(shape) == -3 - wanted.depth_axis:
                    self.sections[wanted.name] = sizes
                parts = [operand(x, pattern=y) for x, y in zip(sizes, patterns, strict=True)]
                return concat(parts, axis=axis)
            case "Chunk" | "Split" if getattr(last, "num_shards_attribute", None) is None:
                targets = wanted.source.targets
                sizes = [self._tensors[x].shape[axis] for x in targets]
                start = sum(sizes[: targets.index(wanted.name)])
                place = (*[slice(None)] * axis, slice(start, start + shape[axis]))
                return operand(sum(sizes))[place]
            case "Inkling2UnpadVocab" if names[0] in self._shapes:
                return operand(max(self._shapes[names[0]][0], shape[0]))[: shape[0]]
            case "Interleave":
                halves = (2, -1) if last.inverse else (-1, 2)
                split = operand().reshape(*shape[:axis], *halves, *shape[axis + 1 :])
                return split.swapaxes(axis, axis + 1).reshape(shape)
            case "Transpose" if last.check_dims and self._shapes.get(names[0]) == shape:
                return operand()
            case "Transpose" if {x % len(shape) - len(shape) for x in (last.dim0, last.dim1)} == {
                -1,
                -2,
            }:
                return operand(shape=swapped(shape), depth_axis=-3 - wanted.depth_axis).mT
        problem = f"needs transformers' conversion {type(last).__name__}, which is not supported"
        raise Error(f"{self._checkpoint.path}: the tensor {names[0]} {problem}")

    def _sizes(self, wanted: _Wanted, patterns: Sequence[str], axis: int) -> list[int]:
        """The sizes of a concatenation's parts. Quantized ones are taken to be equal."""
        if missing := [x for x in patterns if not wanted.source.names[x]]:
            raise self._checkpoint.lacks(f"{missing[0]} of {wanted.name}")
        shapes = [self._shapes.get(wanted.source.names[x][0], ()) for x in patterns]
        stored = [x[axis] if len(x) >= -axis else 0 for x in shapes]
        whole = wanted.shape[axis]
        if sum(stored) == whole:
            return stored
        return [(whole + i) // len(patterns) for i in range(len(patterns))]

    def _stored(self, wanted: _Wanted, names: Sequence[str], is_stack: bool) -> Tensor:
        """One stored tensor, or a stack of them. It is bound as [..., outputs, inputs]."""
        shape, turns = wanted.shape, wanted.depth_axis == -2
        if len(wanted.source.names[wanted.pattern]) != (count := shape[0] if is_stack else 1):
            found = ", ".join(wanted.source.names[wanted.pattern][:3])
            problem = f"config.json calls for {count} tensors for {wanted.name}"
            raise Error(f"{self._checkpoint.path}: {problem}, but there are others: {found}")
        for number, name in enumerate(names if is_stack else ()):
            if f".{number}." not in name:
                raise self._checkpoint.lacks(wanted.pattern.replace("*", str(number)))
        each = [self._matrix(name, shape[is_stack:], turns) for name in names]
        if unlike := [x for x, y in zip(names, each, strict=True) if y.layout != each[0].layout]:
            problem = f"{names[0]} and {unlike[0]} are stored differently, and cannot be stacked"
            raise Error(f"{self._checkpoint.path}: {problem}")
        weight, key = stacked_weights(each) if is_stack else each[0], f"{names[0]}, as bound"
        self._ctx.stored.define(key, weight)
        tensor = self._ctx.weight(key, *weight.shape, role=wanted.role, is_exact=wanted.is_exact)
        return tensor.mT if turns else tensor

    def _matrix(self, name: str, shape: Shape, turns: bool) -> StoredWeight:
        self._read.add(name)
        if not turns:
            return self._checkpoint.weight(name, shape)
        weight = self._checkpoint.transposed_weight(name, swapped(shape))
        # Arrays are bound once for each name, and the same one may be read the other way too.
        parts = {role: replace(x, name=f"{x.name}.T") for role, x in weight.parts.items()}
        return replace(weight, parts=parts)
