"""Qwen2, Qwen3 and Qwen3 MoE, also as the text towers of their vision models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.models.decoder import FULL, SLIDING, Decoder, Layer
from fusewright.models.layers import (
    Attention,
    Experts,
    MixtureOfExperts,
    Router,
)
from fusewright.models.layers.rope import rope_section


def gguf_sections(config: Settings, default: Sequence[int] = ()) -> dict[str, list[int]]:
    """How many of multimodal RoPE's pairs each of four axes has, if the model has that RoPE."""
    sections = rope_section(config).listed("mrope_section", int, [*default])
    return {"rope.dimension_sections": [*sections, 0, 0, 0][:4]} if sections else {}


class Qwen2(Decoder):
    """Llama with biases on Q, K and V, and optionally a sliding window in its later layers."""

    DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768}
    GGUF = dict.fromkeys(["qwen2", "qwen2vl"], GgufDialect())

    def attention(self, i: int) -> Attention:
        return self.windowed(i)._replace(bias=True, output_bias=False)

    def windowed(self, i: int) -> Attention:
        config = self.config
        slides = config.flag("use_sliding_window") and config.has("sliding_window")
        first = config.number("max_window_layers", 0) if slides else self.layer_count
        implied = [SLIDING if x >= first else FULL for x in range(self.layer_count)]
        kind = self.layer_kinds(implied, [FULL, SLIDING] if slides else [FULL])[i]
        return self.plain_attention._replace(window=self.window(kind))

    def gguf_form(self) -> GgufForm | None:
        sections = gguf_sections(self.config)
        return GgufForm("qwen2vl", sections) if sections else GgufForm("qwen2")


class Qwen2Vl(Qwen2):
    DEFAULTS = {
        **Qwen2.DEFAULTS,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
    }
    WRAPPERS = "qwen2_vl", "qwen2_5_vl"


class Qwen3(Qwen2):
    """Qwen2 with an RMSNorm on each head of Q and K, and biases only if the settings ask."""

    DEFAULTS = {**Qwen2.DEFAULTS, "head_dim": 128}
    GGUF = dict.fromkeys(["qwen3", "qwen3vl"], GgufDialect())

    def attention(self, i: int) -> Attention:
        return self.windowed(i)._replace(norm=self.norm)

    def gguf_form(self) -> GgufForm | None:
        sections = gguf_sections(self.config)
        return GgufForm("qwen3vl", sections) if sections else GgufForm("qwen3")


class Qwen3Vl(Qwen3):
    DEFAULTS = {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 128000}
    WRAPPERS = ("qwen3_vl",)


def gguf_experts(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    dense = [i for i, x in enumerate(header.layers_with("ffn_gate_inp")) if not x]
    return {"mlp_only_layers": dense, "norm_topk_prob": True}


class Qwen3Moe(Qwen3):
    DEFAULTS = {
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 32768,
    }
    GGUF = dict.fromkeys(["qwen3moe", "qwen3vlmoe"], GgufDialect(settings=gguf_experts))

    def windowed(self, i: int) -> Attention:
        slides = self.config.flag("use_sliding_window") and self.config.has("sliding_window")
        return self.plain_attention._replace(window=self.window(SLIDING if slides else FULL))

    def mlp(self, i: int) -> Layer:
        config = self.config
        if i in config.listed("mlp_only_layers", int, []) or (i + 1) % config.count(
            "decoder_sparse_step", 1
        ):
            return self.plain_mlp
        router = Router.read(config, normalizes=config.flag("norm_topk_prob"))
        return MixtureOfExperts(
            router, Experts(router.experts, config.count("moe_intermediate_size"), self.activation)
        )

    def gguf_form(self) -> GgufForm | None:
        self.require_no_dense_layer()
        return GgufForm("qwen3moe")

    def require_no_dense_layer(self) -> None:
        if not all(self.parts(Router)):
            problem = "or decoder_sparse_step leaves a layer without experts, unlike in llama.cpp"
            raise self.config.error("mlp_only_layers", problem)
