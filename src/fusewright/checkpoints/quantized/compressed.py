"""compressed-tensors, whose groups of matrices may each have another scheme and layout."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import Shape, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.quantized.matrices import ScaledMatrix, has_any
from fusewright.checkpoints.quantized.method import Find
from fusewright.checkpoints.quantized.minifloats import block_in
from fusewright.checkpoints.quantized.packed import (
    PackedMethod,
    Parts,
    QuantScheme,
    codes_filling_words,
)
from fusewright.ir.dtypes import I8

_LAYOUTS = [
    f"{x}-quantized" for x in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]
_STRATEGIES = ["group", "channel", "tensor", "tensor_group", "block"]


class CompressedTensors(PackedMethod):
    name, groups = "compressed_tensors", "weight_g_idx"

    def __init__(self, config: Settings):
        super().__init__(config)
        layout = config.choice("format", [*_LAYOUTS, "mixed-precision"])
        config.refuse("moe_sparsity_config")
        config.refuse("transform_config", {})
        config.section("sparsity_config").choice("format", ["dense"], "dense")
        self._ignored, groups = config.listed("ignore", str, []), config.section("config_groups")
        self._schemes: dict[str, QuantScheme] = {}
        for group in map(groups.section, groups.values):
            if group.has("weights"):  # The others round only activations.
                group.choice("format", _LAYOUTS, layout)
                scheme = self._scheme_of(group.section("weights"))
                self._schemes |= dict.fromkeys(group.listed("targets", str), scheme)
        if not self._schemes:
            raise config.error("config_groups", "is missing")

    @staticmethod
    def _scheme_of(weights: Settings) -> QuantScheme:
        is_float = weights.choice("type", ["int", "float"], "int") == "float"
        weights.refuse("dynamic", False)
        if is_float:
            weights.refuse("symmetric", True)
        size = weights.values.get("group_size")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = weights.choice("strategy", _STRATEGIES, implied)
        is_grouped = strategy.endswith("group")
        return QuantScheme(
            weights.count("group_size") if is_grouped else -1,
            is_grouped and weights.values.get("actorder") in (True, "group", "dynamic"),
            int(weights.choice("num_bits", list("48" if is_float else "12345678"), "8")),
            weights.flag("symmetric", True),
            is_float,
            block_in(weights, "block_structure") if strategy == "block" else None,
        )

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        return has_any(name, ["packed", "scale"], tensors)

    def scheme(self, module: str) -> QuantScheme:
        """A module's own name comes first, then patterns in sorted order, and then its class."""
        kind = "Embedding" if module.endswith(("embed_tokens", "embed_in")) else "Linear"

        def matches(key: str, targets: list[str]) -> list[str]:
            patterns = sorted(x for x in targets if x.startswith("re:"))
            matched = [x for x in patterns if self.config.pattern(key, x[3:]).match(module)]
            return [x for x in (module, *matched, kind) if x in targets]

        if matches("ignore", self._ignored):
            raise self.config.error("ignore", f"covers {module}, but it is quantized")
        found = matches("config_groups", [*self._schemes])
        # Modules get new names between versions of transformers. One scheme leaves no doubt.
        if not found and len(set(self._schemes.values())) > 1:
            raise self.config.error(
                "config_groups", f"has no target for {module}, which is quantized"
            )
        return self._schemes[[*found, *self._schemes][0]]

    def fields(self, scheme: QuantScheme) -> dict[str, bool]:
        fields = super().fields(scheme) | {"weight_zero_point": True}
        return {
            name: x for name, x in fields.items() if "zero" not in name or not scheme.is_symmetric
        }

    def options(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> dict[str, Any]:
        bits, depth, size = scheme.bits, shape[-1], scheme.group_size
        assert isinstance(size, int)
        # Codes cross the edges of words, or in older files do not.
        words = (-(-depth * bits // 32),), (-(-depth // (32 // bits)),)
        size = size if size > 0 else depth
        groups = (-(-depth // size),)
        if (
            parts["weight_packed"].shape[-1:] not in words
            or parts["weight_scale"].shape[-1:] != groups
        ):
            raise StoredWeight(parts, shape).mismatch(f" at {bits} bits, in groups of {size}")
        return {"bits": bits, "depth": depth}

    def packing(self, scheme: QuantScheme, parts: Parts, shape: Shape) -> tuple[int, int]:
        crosses = parts["weight_packed"].shape[-1] == -(-shape[-1] * scheme.bits // 32)
        # A shard must be long enough for its size to tell the older packing from the newer.
        run = codes_filling_words(scheme.bits) if crosses else math.lcm(32, 32 // scheme.bits)
        return 1 if scheme.is_symmetric else run, run

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        scheme = self.scheme(module)
        # The same integers may be packed into words, or have a byte each.
        plain = find(f"{module}.weight", False) or find(module, False)
        if scheme.is_float or (plain and plain.dtype == I8):
            weight = _scaled(ScaledMatrix(module, shape, find), scheme, shape)
        else:
            weight = super().weight(module, shape, find)
        find(f"{module}.weight_zero_point", False)  # Some symmetric files keep one, of zeros.
        stated = find(f"{module}.weight_shape", False)
        if stated and not np.array_equal(stated, shape):
            raise stated.error(f"is not {list(shape)}, which the model's settings call for")
        return weight


def _scaled(matrix: ScaledMatrix, scheme: QuantScheme, shape: Shape) -> StoredWeight:
    scales, size = matrix.tensor("scale"), scheme.group_size
    assert isinstance(size, int)
    if scheme.is_float and scheme.bits == 4:
        if size == 32:
            return matrix.of_mxfp4(scales)
        return matrix.of_nvfp4(scales, matrix.tensor("global_scale"), divides=True)
    if (matrix.codes.dtype == I8) == scheme.is_float:
        kind = "float8" if scheme.is_float else "int8"
        raise StoredWeight({"weight": matrix.codes}, shape).mismatch(f" of {kind}")
    zeros = None if scheme.is_symmetric else matrix.tensor("zero_point")
    return matrix.of_bytes(scales, (1, size) if size > 0 else scheme.block, zeros)
