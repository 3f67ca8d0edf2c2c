"""Llama, and SmolLM3, which leaves RoPE out of some layers."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.models.decoder import FULL, SLIDING, Decoder, Layer


def _with_experts(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": "mixtral"} if found.get("num_local_experts") else {}


class Llama(Decoder):
    """Pre-norm layers of RMSNorm, attention with GQA and RoPE, and a SwiGLU MLP."""

    GGUF = {"llama": GgufDialect(settings=_with_experts, permutes_heads=True)}

    def __init__(self, config: Settings):
        config.refuse("rope_interleaved", False)
        super().__init__(config)

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp._replace(bias=self.config.flag("mlp_bias"))

    def gguf_form(self) -> GgufForm:
        return GgufForm("llama", has_rope_factors=True)


def rope_layers(config: Settings, count: int) -> list[bool]:
    """Whether each layer has RoPE. Despite its name, that is what `no_rope_layers` says."""
    if config.values.get("no_rope_layers"):
        return [*map(bool, config.listed("no_rope_layers", int, length=count))]
    return [(i + 1) % config.count("no_rope_layer_interval", 4) != 0 for i in range(count)]


def gguf_rope_layers(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": [*map(int, header.pattern_of("attention.rope_pattern", 4))]}


class SmolLm3(Llama):
    DEFAULTS = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    GGUF = {"smollm3": GgufDialect(settings=gguf_rope_layers, permutes_heads=True)}

    def attention(self, i: int) -> Layer:
        has_rope = rope_layers(self.config, self.layer_count)
        slides = self.config.flag("use_sliding_window") and self.config.has("sliding_window")
        implied = [SLIDING if slides and not x else FULL for x in has_rope]
        kind = self.layer_kinds(implied, [FULL, SLIDING] if slides else [FULL])[i]
        plain = self.plain_attention
        return plain._replace(rope=plain.rope if has_rope[i] else None, window=self.window(kind))

    def gguf_form(self) -> GgufForm:
        return GgufForm("smollm3")
