"""gpt-oss: attention sinks, windows in every other layer, and experts with a clamped SwiGLU."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import GGUF_LATE_NORM, GgufDialect, GgufForm, GgufHeader
from fusewright.checkpoints.lookup import ExpertLayout
from fusewright.models.decoder import FULL, SLIDING, Decoder, Layer
from fusewright.models.families.gemma import gguf_layer_kinds, gguf_windows
from fusewright.models.families.mistral import yarn_by_default
from fusewright.models.layers import (
    Activation,
    Experts,
    MixtureOfExperts,
    Router,
)
from fusewright.models.layers.rope import rope_section
from fusewright.tensor.pointwise import sigmoid


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """The published files do not say that its YaRN is not truncated."""
    rope = found["rope_scaling"] | {"truncate": header.flag("rope.scaling.yarn_truncate", False)}
    return gguf_layer_kinds(header, 2) | {"rope_scaling": rope}


_GGUF = GgufDialect(
    keys={"intermediate_size": "expert_feed_forward_length"},
    tensors={
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    },
    settings=_gguf_settings,
)


class GptOss(Decoder):
    DEFAULTS = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    GGUF = {"gpt-oss": _GGUF}

    def __init__(self, config: Settings):
        super().__init__(
            yarn_by_default(config, factor=32, truncate=False, **{ORIGINAL_LENGTH: 4096})
        )

    def attention(self, i: int) -> Layer:
        kind = self.layer_kinds(self.periodic(2, SLIDING), [FULL, SLIDING])[i]
        return self.plain_attention._replace(window=self.window(kind), has_sinks=True)

    def mlp(self, i: int) -> Layer:
        config = self.config
        router = Router.read(config, bias=True, module="router")
        slope = config.number("swiglu_alpha", 1.702)
        glu = Activation(
            lambda x: x * sigmoid(x * slope), limit=config.number("swiglu_limit", 7), offset=1
        )
        layout = ExpertLayout(is_transposed=True, is_interleaved=True)
        return MixtureOfExperts(
            router, Experts(router.experts, self.plain_mlp.width, glu, bias=True, layout=layout)
        )

    def gguf_form(self) -> GgufForm:
        keys = gguf_windows(self, 2)
        keys["rope.scaling.yarn_truncate"] = rope_section(self.config).flag("truncate", True)
        return GgufForm("gpt-oss", keys, GGUF_LATE_NORM, needs_head=True)
