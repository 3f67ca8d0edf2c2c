"""Phi-3, Phi-3.5 and Phi-4: Llama with joined projections, and often with LongRoPE."""

from __future__ import annotations

from fusewright.checkpoints.config import ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm
from fusewright.models.decoder import Decoder, Layer
from fusewright.models.layers.rope import rope_section

_GGUF = GgufDialect(
    tensors={"mlp.gate_up_proj": "ffn_up"},
    settings=lambda header, _: {
        "sliding_window": header.optional_count("attention.sliding_window")
    },
)


class Phi3(Decoder):
    DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096}
    GGUF = {"phi3": _GGUF}
    rope_may_be_partial = True

    def __init__(self, config: Settings):
        rope = rope_section(config).values
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names.
            config = config.with_values({"rope_scaling": {**rope, "rope_type": "longrope"}})
        super().__init__(config)

    def attention(self, i: int) -> Layer:
        window = self.config.optional_count("sliding_window")
        is_reached = 0 < window < self.max_positions
        return self.plain_attention._replace(
            window=window if is_reached else None, bias=False, output_bias=False
        )

    def gguf_form(self) -> GgufForm:
        keys = {"attention.sliding_window": self.config.optional_count("sliding_window")}
        return GgufForm("phi3", keys, joined=("qkv_proj", "gate_up_proj"), has_rope_factors=True)
