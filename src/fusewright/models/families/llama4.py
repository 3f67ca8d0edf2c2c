"""Llama 4: attention in chunks, between layers that see everything and have no RoPE."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.checkpoints.lookup import ExpertLayout
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, Branch, Decoder, Layer
from fusewright.models.families.llama import gguf_rope_layers, rope_layers
from fusewright.models.layers import (
    Experts,
    MixtureOfExperts,
    Mlp,
    Rope,
    Router,
)
from fusewright.models.layers.attention import Temperature
from fusewright.tensor.pointwise import sigmoid

CHUNKED = "chunked_attention"


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """Files lack the size of a chunk, and whether Q and K have norms. Maverick's do not."""
    has_chunks = header.optional_count("attention.sliding_window") or not header.has(
        "attention.sliding_window"
    )
    return gguf_rope_layers(header, found) | {
        "attention_chunk_size": header.count("attention.sliding_window", 8192)
        if has_chunks
        else None,
        "moe_layers": [i for i, x in enumerate(header.layers_with("ffn_gate_inp")) if x],
        "use_qk_norm": found.get("num_local_experts") != 128,
    }


_KINDS = "gate", "up", "down"
_GGUF = GgufDialect(
    keys={
        "intermediate_size": "expert_feed_forward_length",
        "intermediate_size_mlp": "feed_forward_length",
    },
    tensors={
        "feed_forward.router": "ffn_gate_inp",
        **{f"feed_forward.{x}_proj": f"ffn_{x}" for x in _KINDS},
        **{f"feed_forward.experts.{x}_proj": f"ffn_{x}_exps" for x in _KINDS},
        **{f"feed_forward.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in _KINDS},
    },
    settings=_gguf_settings,
)


class Llama4(Decoder):
    DEFAULTS = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "attention_chunk_size": 8192,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
    }
    GGUF = {"llama4": _GGUF}
    WRAPPERS = ("llama4",)

    def branches(self, i: int) -> Sequence[Branch]:
        attention, mlp = super().branches(i)
        return attention, mlp._replace(name="feed_forward")

    def attention(self, i: int) -> Layer:
        config, has_rope = self.config, rope_layers(self.config, self.layer_count)
        implied = [CHUNKED if x and config.has("attention_chunk_size") else FULL for x in has_rope]
        is_chunked = self.layer_kinds(implied, [FULL, CHUNKED])[i] == CHUNKED
        window = config.count("attention_chunk_size") if is_chunked else None
        own = self.plain_attention._replace(window=window, is_chunked=is_chunked)
        if has_rope[i]:
            norm = self.norm if config.flag("use_qk_norm", True) else None
            return own._replace(rope=self.rope, norm=norm, norm_names=(None, None))
        # Early configs give a number here, which counts as true.
        is_tuned = config.values.get("attn_temperature_tuning", True)
        tuning = Temperature(config.number("attn_scale", 0.1), config.count("floor_scale", 8192), 1)
        return own._replace(rope=None, temperature=tuning if is_tuned else None)

    @cached_property
    def rope(self) -> Rope:
        return Rope.read(self.config, self.plain_attention.size, False).interleaved()

    def mlp(self, i: int) -> Layer:
        config, step = self.config, self.config.count("interleave_moe_layer_step", 1)
        if i not in config.listed("moe_layers", int, [*range(step - 1, self.layer_count, step)]):
            return Mlp(config.count("intermediate_size_mlp"), self.activation)
        router = Router.read(config, scoring=sigmoid, normalizes=False, module="router")
        layout, shared = ExpertLayout(is_transposed=True), self.plain_mlp
        experts = Experts(
            router.experts, shared.width, self.activation, layout=layout, weighs_inputs=True
        )
        return MixtureOfExperts(router, experts, shared, "shared_expert")

    def gguf_form(self) -> GgufForm:
        """llama.cpp takes every n-th layer to have experts."""
        has_experts = [x is not None for x in self.parts(Router)]
        step = [*has_experts, True].index(True) + 1
        if has_experts != [(i + 1) % step == 0 for i in range(self.layer_count)]:
            raise self.config.error("moe_layers", "are not evenly spaced, as they are in llama.cpp")
        keys = {
            "interleave_moe_layer_step": step,
            "feed_forward_length": self.config.count("intermediate_size_mlp"),
        }
        return GgufForm("llama4", keys, has_rope_factors=True)
