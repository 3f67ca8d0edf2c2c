"""The quantization methods of Hugging Face folders: which tensors make up a matrix, and how."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, Stored, Weight
from fusewright.checkpoints.config import Settings
from fusewright.errors import SourceWarning
from fusewright.formats.define import format_named

Parts: TypeAlias = dict[str, Stored]


class Method:
    """Made from `quantization_config`, which it refuses if it asks for anything unsupported."""

    name: str
    groups: str
    """The field that gives each input's group, if there is one."""

    def __init__(self, config: Settings):
        self.format = format_named(self.name)
        self.group_sizes = [config.values.get("group_size", config.values.get("q_group_size"))]

    def options(self, parts: Parts, shape: Shape) -> dict[str, Any]:
        return {}

    def packing(self, parts: Parts, shape: Shape) -> tuple[int, int]:
        """The fewest outputs, and inputs, that fill whole words."""
        raise NotImplementedError

    def weight(self, find: Callable[[str, bool], Stored | None], shape: Shape) -> Weight:
        """`find` takes a field's name, and whether it must be there."""
        found = {name: find(name, field.required) for name, field in self.format.fields.items()}
        parts = {name: stored for name, stored in found.items() if stored}
        scales = next(x for name, x in parts.items() if "scale" in name)
        count, depth = (*scales.shape, 1, 1)[self.name == "compressed_tensors"], shape[-1]
        stated = (x for x in self.group_sizes if isinstance(x, int) and x > 0)
        size = next((x for x in stated if -(-depth // x) == count), depth // (count or 1) or 1)
        if (order := parts.get(self.groups)) and order.shape != (depth,):
            raise Weight(parts, shape).mismatch()
        if order and np.array_equal(order, np.arange(depth) // size):
            del parts[self.groups]
        options = {"group_size": size, **self.options(parts, shape)}
        (outputs, inputs), common = self.packing(parts, shape), []
        if count == 1 or self.groups in parts:
            common = [name for name in parts if "groups" in self.format.fields[name].shape]
        grain = outputs, inputs if common else math.lcm(inputs, size)
        return Weight(parts, shape, self.format, options, grain=grain, common=common)


def _filling(bits: int) -> int:
    return 32 // math.gcd(32, bits)


class Gptq(Method):
    name, groups = "gptq", "g_idx"

    def __init__(self, config: Settings):
        super().__init__(config)
        key = "checkpoint_format" if config.values.get("checkpoint_format") else "format"
        self._version = 1 + (config.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq_v2")
        config.choice("bits", ["2", "3", "4", "8"])
        config.choice("pack_dtype", ["int32"], "int32")
        config.refuse("is_marlin_format", False)
        config.refuse("adapter")
        config.refuse("rotation")
        self._borrows = "gptqmodel" in str(config.section("meta").values.get("quantizer")).lower()
        self._doubts = self._version == 1 and not self._borrows

    def options(self, parts: Parts, shape: Shape) -> dict[str, Any]:
        zeros, bits = parts["qzeros"], self._bits(parts, shape)
        if self._doubts and bits in (2, 3, 4, 8):
            ones = np.unpackbits(np.ascontiguousarray(zeros).view(np.uint8), bitorder="little")
            if ones[: ones.size // bits * bits].reshape(-1, bits).all(axis=1).any():
                self._doubts = False
                problem = f"{zeros.file}: {zeros.name} has a zero point that v1 stores ambiguously"
                hint = "prefer a gptq_v2 checkpoint"
                warnings.warn(SourceWarning(problem, hint=hint), stacklevel=1)
        return {"version": self._version, "borrows": self._borrows}

    def packing(self, parts: Parts, shape: Shape) -> tuple[int, int]:
        return (_filling(self._bits(parts, shape)),) * 2

    @staticmethod
    def _bits(parts: Parts, shape: Shape) -> int:
        return 32 * (*parts["qzeros"].shape, 0, 0)[1] // shape[0]


class Awq(Method):
    name, groups = "awq", ""

    def __init__(self, config: Settings):
        super().__init__(config)
        config.choice("version", ["gemm"], config.choice("format", ["gemm"], "gemm"))
        config.choice("bits", ["4"], config.choice("w_bit", ["4"], "4"))
        config.refuse("zero_point", True)

    def packing(self, parts: Parts, shape: Shape) -> tuple[int, int]:
        return 8, 1


class CompressedTensors(Method):
    name, groups = "compressed_tensors", "weight_g_idx"

    def __init__(self, config: Settings):
        super().__init__(config)
        config.choice("format", ["pack-quantized"])
        config.refuse("kv_cache_scheme")
        config.refuse("transform_config", {})
        config.section("sparsity_config").choice("format", ["dense"], "dense")
        self._bits, self._symmetric, groups = [], True, config.section("config_groups")
        for group in map(groups.section, groups.values):
            weights = group.section("weights")
            group.refuse("input_activations", hint="only weights may be quantized")
            group.refuse("output_activations")
            weights.choice("type", ["int"], "int")
            weights.choice("strategy", ["group", "channel"], "group")
            self._bits.append(int(weights.choice("num_bits", list("12345678"), "8")))
            self._symmetric &= weights.flag("symmetric", True)
            self.group_sizes.append(weights.values.get("group_size"))
        if not self._bits:
            raise config.error("config_groups", "is missing")

    def options(self, parts: Parts, shape: Shape) -> dict[str, Any]:
        words, depth = parts["weight_packed"].shape[-1:], shape[-1]

        def fits(bits: int) -> bool:
            """Codes cross the edges of words, or in older files do not."""
            return words in ((-(-depth * bits // 32),), (-(-depth // (32 // bits)),))

        if (bits := next(filter(fits, self._bits), None)) is None:
            raise Weight(parts, shape).mismatch()
        return {"bits": bits, "depth": depth}

    def packing(self, parts: Parts, shape: Shape) -> tuple[int, int]:
        bits = self.options(parts, shape)["bits"]
        crosses = parts["weight_packed"].shape[-1] == -(-shape[-1] * bits // 32)
        # A share must be long enough for its size to tell the older packing from the newer.
        run = _filling(bits) if crosses else math.lcm(32, 32 // bits)
        return 1 if self._symmetric else run, run

    def weight(self, find: Callable[[str, bool], Stored | None], shape: Shape) -> Weight:
        weight, zeros = super().weight(find, shape), "weight_zero_point"
        if self._symmetric:
            parts = {name: x for name, x in weight.parts.items() if name != zeros}
            return replace(weight, parts=parts)
        find(zeros, len(self._bits) == 1)
        return weight


def method_of(config: Settings, default: str | None = None) -> Method:
    methods = {"gptq": Gptq, "awq": Awq, "compressed-tensors": CompressedTensors}
    return methods[config.choice("quant_method", list(methods), default)](config)
