"""MiniMax-M2: experts in every layer, and one norm over all heads of Q and of K."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.models.decoder import Decoder, Layer
from fusewright.models.families.deepseek import gguf_router, gguf_router_keys
from fusewright.models.layers import (
    Experts,
    MixtureOfExperts,
    Router,
)
from fusewright.tensor.pointwise import sigmoid


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    if gguf_router(header)["routed_scaling_factor"] != 1:
        raise header.error("expert_weights_scale", "is not supported")
    return {}


_GGUF = GgufDialect(
    keys={"intermediate_size": "expert_feed_forward_length"},
    tensors={"mlp.e_score_correction_bias": "exp_probs_b.bias"},
    settings=_gguf_settings,
)


class MiniMaxM2(Decoder):
    DEFAULTS = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    GGUF = {"minimax-m2": _GGUF}
    rope_may_be_partial = True

    def __init__(self, config: Settings):
        part = config.count("rotary_dim", size := config.count("head_dim")) / size
        super().__init__(config.with_defaults({"partial_rotary_factor": part}))

    def attention(self, i: int) -> Layer:
        return self.plain_attention._replace(
            norm=self.norm, norms_all_heads=True, bias=False, output_bias=False
        )

    def mlp(self, i: int) -> Layer:
        router = Router.read(self.config, scoring=sigmoid, choice_bias="e_score_correction_bias")
        return MixtureOfExperts(
            router, Experts(router.experts, self.plain_mlp.width, self.activation)
        )

    def gguf_form(self) -> GgufForm:
        router = self.part(Router)
        assert router
        return GgufForm("minimax-m2", gguf_router_keys(router), needs_head=True)
