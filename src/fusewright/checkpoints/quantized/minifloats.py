"""The methods whose weights are floats of 8 or 4 bits."""

from __future__ import annotations

import math
from collections.abc import Collection

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.quantized.matrices import ScaledMatrix, has_any, spellings
from fusewright.checkpoints.quantized.method import Find, QuantMethod
from fusewright.checkpoints.tensor_files import reshaped
from fusewright.formats.scaled import Block


def block_in(config: Settings, key: str) -> Block:
    if not config.has(key):
        return None
    outputs, inputs = config.listed(key, int, length=2)
    if min(outputs, inputs) < 1:
        raise config.error(key, "must hold two positive integers")
    return outputs, inputs


class Fp8(QuantMethod):
    """DeepSeek's, Qwen's and AutoFP8's. Whatever a scale is called, it multiplies the codes."""

    name = "fp8"

    def __init__(self, config: Settings):
        super().__init__(config)
        config.choice("fmt", ["e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"], "e4m3")
        config.choice("scale_fmt", ["float", "ue8m0"], "float")
        config.choice("activation_scheme", ["dynamic", "static", "tensor"], "dynamic")
        self._block = block_in(config, "weight_block_size")

    @staticmethod
    def _scales(module: str) -> list[str]:
        more = f"{module}.scale", f"{module}.qscale_weight"
        return [*spellings(module, ["scale_inv", "scale"]), *more]

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        scales = self._scales(name.removesuffix(".weight"))
        return name in tensors and any(x in tensors for x in scales)

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        """DeepSeek V4 keeps its experts in MXFP4, under the same names."""
        matrix = ScaledMatrix(module, shape, find)
        scales = matrix.first(self._scales(module))
        if matrix.has_nibbles:
            return matrix.of_mxfp4(scales)
        if matrix.codes.dtype.kind in "iu":
            raise StoredWeight({"weight": matrix.codes}, shape).mismatch(" of float8")
        return matrix.of_bytes(scales, self._block)


class FbgemmFp8(QuantMethod):
    name = "fbgemm_fp8"

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        return has_any(name, ["scale"], tensors)

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        """Stacks are [experts, inputs, outputs], whichever way round their scales are saved."""
        matrix = ScaledMatrix(module, shape, find)
        scales = matrix.tensor("scale")
        if len(shape) == 3 and math.prod(scales.shape) == shape[0] * shape[2]:
            scales = reshaped(scales, (shape[0], 1, shape[2]))
        return matrix.of_bytes(scales)


class Mxfp4(QuantMethod):
    """gpt-oss's, whose stacks of experts are `_blocks` [..., groups, 16] and `_scales`."""

    name = "mxfp4"

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        return f"{name}_blocks" in tensors

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        def with_flat_rows(name: str, required: bool) -> StoredArray | None:
            if name != module:
                return find(name, required)
            blocks = find(f"{module}_blocks", True)
            assert blocks
            return reshaped(blocks, (*blocks.shape[:-2], math.prod(blocks.shape[-2:])))

        matrix = ScaledMatrix(module, shape, with_flat_rows)
        return matrix.of_mxfp4(matrix.first([f"{module}_scales"]))


class ModelOpt(QuantMethod):
    """NVIDIA's Model Optimizer. In a mix of algorithms, a matrix's tensors tell which it has."""

    name = "modelopt"
    _ALGORITHMS = "fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 nvfp4 w4a16_nvfp4 w8a16".split()

    def __init__(self, config: Settings):
        config = config.section("quantization") if config.has("quantization") else config
        super().__init__(config)
        each = [config]
        if config.choice("quant_algo", [*self._ALGORITHMS, "mixed_precision"]) == "mixed_precision":
            layers = config.section("quantized_layers")
            each = [*map(layers.section, layers.values)]
        for settings in each:
            settings.choice("quant_algo", self._ALGORITHMS)
            settings.refuse("pre_quant_scale", False)

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        return has_any(name, ["scale"], tensors)

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        matrix = ScaledMatrix(module, shape, find)
        if matrix.has_nibbles:
            return matrix.of_nvfp4(matrix.tensor("scale"), matrix.tensor("scale_2"), divides=False)
        return matrix.of_bytes(matrix.tensor("scale"), (128, 128))
