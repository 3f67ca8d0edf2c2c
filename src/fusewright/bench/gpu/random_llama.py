"""Checkpoints of published models' shapes, with random weights in q4f16_0."""

from __future__ import annotations

import re
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.bench.weights import random_array
from fusewright.checkpoints.checkpoint import Checkpoint, Shape, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.formats.define import format_named
from fusewright.ir.dtypes import F16, U32, Array, DType

SETTINGS = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_LLAMA = SETTINGS | {"model_type": "llama", "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "8B": _LLAMA,
    "1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64},
    "0.6B": _LLAMA
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 16},
}
"""Llama-3-8B, Llama-3.2-1B and Qwen3-0.6B. Here each has a head apart from its embedding."""


@cache
def _array(role: str, shape: Shape, dtype: DType) -> Array:
    """All layers have the same values, which saves time. Each still gets its own memory."""
    values = random_array(shape, dtype, zlib.crc32(role.encode()))
    if len(shape) == 1:
        return np.asarray(values * 40 + 0.8)
    # Codes are half a step above zero on average, which scales of both signs cancel.
    return values if dtype == U32 else np.asarray(values - np.float16(0.0045))


class RandomLlama(Checkpoint):
    is_narrow = True

    def __init__(self, shape: str = "8B") -> None:
        self.path, self.files = Path(f"a random model of {shape}"), []
        self.config = Settings(SHAPES[shape], self.path)

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        def stored(shape: Shape, dtype: DType) -> StoredArray:
            read = partial(_array, re.sub(r"\d+", "", name), shape, dtype)
            return StoredArray(self.path, name, shape, dtype, read)

        if len(shape) == 1:
            return StoredWeight({"values": stored(shape, F16)}, shape)
        outputs, inputs = shape
        words, scales = stored((inputs // 8, outputs), U32), stored((inputs // 32, outputs), F16)
        return StoredWeight({"words": words, "scales": scales}, shape, format_named("q4f16_0"))
