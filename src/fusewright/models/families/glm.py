"""GLM-4.5 to 4.7: DeepSeek's experts, under attention with GQA and RoPE on half of each head."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.gguf_dialect import GGUF_LATE_NORM, GgufDialect, GgufForm, GgufHeader
from fusewright.models.decoder import Layer
from fusewright.models.families.deepseek import SharedExperts, gguf_router


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    return gguf_router(header) | {"use_qk_norm": any(header.layers_with("attn_q_norm"))}


class Glm4Moe(SharedExperts):
    DEFAULTS = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    }
    GGUF = {"glm4moe": GgufDialect(settings=_gguf_settings)}
    rope_may_be_partial = True

    def attention(self, i: int) -> Layer:
        norm = self.norm if self.config.flag("use_qk_norm") else None
        return self.plain_attention._replace(norm=norm, output_bias=False)

    def gguf_form(self) -> GgufForm:
        return GgufForm("glm4moe", self.gguf_experts(), GGUF_LATE_NORM)
