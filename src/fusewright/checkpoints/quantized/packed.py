"""The methods that pack integer codes into 32-bit words, with a scale for each group."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.quantized.method import Find, QuantMethod
from fusewright.errors import SourceWarning, warn
from fusewright.formats.define import format_named
from fusewright.ir.dtypes import is_integer

Parts: TypeAlias = dict[str, StoredArray]
LAYOUT_KEYS = ["checkpoint_format", "format"]


class QuantScheme(NamedTuple):
    """What the settings say of one matrix."""

    group_size: object
    act_order: bool = False
    """Whether a tensor must give each input's group."""
    bits: int = 0
    is_symmetric: bool = False
    is_float: bool = False
    block: tuple[int, int] | None = None


class PackedMethod(QuantMethod):
    """Its name is also that of its format, whose fields are named as the tensors are."""

    groups: str
    """The field that gives each input's group under act-order, if the method has one."""

    def __init__(self, config: Settings):
        super().__init__(config)
        self.format = format_named(self.name)

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        module = name.removesuffix(".weight")
        return name != module and any(f"{module}.{x}" in tensors for x in self.format.fields)

    def scheme(self, module: str) -> QuantScheme:
        """GPTQModel's `dynamic` holds patterns, and the first that matches changes the settings."""
        dynamic, values = self.config.section("dynamic"), self.config.values
        for key in dynamic.values:
            if self.config.pattern("dynamic", re.sub("^[-+]:", "", key)).match(module):
                own = dynamic.section(key)
                if key.startswith("-:"):
                    raise self.config.error("dynamic", f"leaves {module} out, but it is quantized")
                own.refuse("adapter")
                values = {**values, **own.values}
                break
        size = values.get("group_size", values.get("q_group_size"))
        act_order = values.get("desc_act") is True and not values.get("static_groups")
        return QuantScheme(size, act_order and size != -1)

    def fields(self, scheme: QuantScheme) -> dict[str, bool]:
        """The format's fields that are read, and whether each is required."""
        each = self.format.fields.items()
        return {name: x.required or (name == self.groups and scheme.act_order) for name, x in each}

    def options(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> dict[str, Any]:
        """The options of the format's `decode`, beside the group size."""
        return {}

    def packing(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> tuple[int, int]:
        """The fewest outputs, and inputs, that fill whole words."""
        raise NotImplementedError

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        """Collects a module's tensors. The shape of the scales overrules a wrong group size."""
        scheme = self.scheme(module)
        found = {name: find(f"{module}.{name}", x) for name, x in self.fields(scheme).items()}
        parts = {name: stored for name, stored in found.items() if stored}
        scales = next(x for name, x in parts.items() if "scale" in name)
        count, depth = (*scales.shape, 1, 1)[self.name == "compressed_tensors"], shape[-1]
        size = scheme.group_size
        if not isinstance(size, int) or size < 1 or -(-depth // size) != count:
            size = depth // (count or 1) or 1
        if order := parts.get(self.groups):
            if order.shape != (depth,) or not is_integer(order.dtype):
                raise StoredWeight(parts, shape).mismatch()
            groups = np.asarray(order)
            # compressed-tensors fills an order that it has not used with -1.
            if np.array_equal(groups, np.arange(depth) // size) or (groups == -1).all():
                del parts[self.groups]
            elif (outside := groups[(groups < 0) | (groups >= count)]).size:
                raise order.error(f"names the group {outside[0]}, but {scales.name} has {count}")
        options = {"group_size": size, **self.options(scheme, parts, shape)}
        (outputs, inputs), unsplit_parts = self.packing(scheme, parts, shape), []
        if count == 1 or self.groups in parts:
            unsplit_parts = [name for name in parts if "groups" in self.format.fields[name].shape]
        granularity = outputs, inputs if unsplit_parts else math.lcm(inputs, size)
        weight = StoredWeight(parts, shape, self.format, options)
        return replace(weight, granularity=granularity, unsplit_parts=unsplit_parts)


def _one_choice(config: Settings, names: list[str], supported: list[str]) -> str:
    """A setting with several names, which must agree. The first supported value is the default."""
    found = {name: config.choice(name, supported) for name in names if config.has(name)}
    if len(set(found.values())) > 1:
        raise config.error(" and ".join(found), f"disagree: {' and '.join(found.values())}")
    return next(iter(found.values()), supported[0])


def codes_filling_words(bits: int) -> int:
    """The fewest codes that fill whole 32-bit words: 8 of 4 bits, or 32 of 3 bits."""
    return 32 // math.gcd(32, bits)


class Gptq(PackedMethod):
    name, groups = "gptq", "g_idx"

    def __init__(self, config: Settings):
        super().__init__(config)
        self._version = 1 + (_one_choice(config, LAYOUT_KEYS, ["gptq", "gptq_v2"]) == "gptq_v2")
        config.choice("bits", ["2", "3", "4", "8"])
        config.choice("pack_dtype", ["int32"], "int32")
        config.refuse("is_marlin_format", False)
        config.refuse("adapter")
        config.refuse("rotation")
        self._borrows = "gptqmodel" in str(config.section("meta").values.get("quantizer")).lower()
        self._checks_zeros = self._version == 1 and not self._borrows

    def options(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> dict[str, Any]:
        """Version 1 stores each zero point less 1, so a stored code of all ones is ambiguous."""
        zeros, bits = parts["qzeros"], self._bits(parts, shape)
        if self._checks_zeros and bits in (2, 3, 4, 8):
            ones = np.unpackbits(np.ascontiguousarray(zeros).view(np.uint8), bitorder="little")
            if ones[: ones.size // bits * bits].reshape(-1, bits).all(axis=1).any():
                self._checks_zeros = False
                problem = f"{zeros.file}: {zeros.name} has a zero point that v1 stores ambiguously"
                hint = "prefer a gptq_v2 checkpoint"
                warn(SourceWarning(problem, hint=hint))
        return {"version": self._version, "borrows": self._borrows}

    def packing(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> tuple[int, int]:
        return (codes_filling_words(self._bits(parts, shape)),) * 2

    @staticmethod
    def _bits(parts: Parts, shape: Shape) -> int:
        return 32 * (*parts["qzeros"].shape, 0, 0)[1] // shape[0]


class Awq(PackedMethod):
    name, groups = "awq", ""

    def __init__(self, config: Settings):
        super().__init__(config)
        _one_choice(config, ["version", *LAYOUT_KEYS], ["gemm"])
        _one_choice(config, ["bits", "w_bit"], ["4"])
        config.choice("pack_dtype", ["int32"], "int32")
        if config.values.get("backend") == "llm-awq":
            raise config.error("backend", "is 'llm-awq', whose layout is not supported")
        config.refuse("adapter")
        config.refuse("rotation")
        config.refuse("zero_point", True)

    def packing(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> tuple[int, int]:
        return 8, 1
