"""The quantization methods of Hugging Face folders: which tensors make up a matrix, and how.

Only weights are read as quantized. Where a checkpoint would also round its activations or its KV
cache, the model keeps those in its own types, which computes what the rounding approximates.
Anything else that a quantizer did to the activations, such as smoothing or a rotation that is not
folded into the weights, is refused.
"""

from __future__ import annotations

import re

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.quantized.bitsandbytes import BitsAndBytes
from fusewright.checkpoints.quantized.compressed import CompressedTensors
from fusewright.checkpoints.quantized.matrices import transposed
from fusewright.checkpoints.quantized.method import QuantMethod
from fusewright.checkpoints.quantized.minifloats import FbgemmFp8, Fp8, ModelOpt, Mxfp4
from fusewright.checkpoints.quantized.packed import LAYOUT_KEYS, Awq, Gptq
from fusewright.errors import quoted

__all__ = ["FILES", "ROUNDING_ONLY", "QuantMethod", "method_of", "transposed"]

FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""The files of settings that quantizers write beside config.json, and the method of each."""
ROUNDING_ONLY = re.compile(
    r"[._]((input|output)_(global_)?(scale(_ub)?|zero_point)|activation_scale|qscale_act)$"
    r"|\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
"""The names of tensors that say only how to round activations or the KV cache."""
_METHODS: dict[str, type[QuantMethod]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Fp8,
    "fbgemm_fp8": FbgemmFp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "bitsandbytes": BitsAndBytes,
}


def method_of(
    config: Settings, beside: Settings | None = None, *, default: str | None
) -> QuantMethod:
    """A quantizer's own file may say more about the layout than its part of config.json."""
    key = next(filter(config.has, ("quant_method", "method")), "quant_method")
    if config.has("load_in_4bit") or config.has("load_in_8bit"):
        default = "bitsandbytes"  # Early files name no method.
    name = config.choice(key, [*_METHODS], default)
    if beside:
        for key in filter(config.has, filter(beside.has, LAYOUT_KEYS)):
            if beside.values[key] != config.values[key]:
                raise beside.error(key, f"is {quoted(beside.values[key])}, unlike config.json's")
        more = filter(beside.has, (*LAYOUT_KEYS, "meta", "dynamic", "adapter", "rotation"))
        config = config.with_defaults({key: beside.values[key] for key in more})
    if name == "modelopt" and beside and beside.has("quantization"):
        config = beside
    return _METHODS[name](config)
