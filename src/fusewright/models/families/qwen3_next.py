"""Qwen3-Next and Qwen3.5: three layers of gated delta net to one of gated attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, LINEAR, Branch, Layer
from fusewright.models.families.qwen import Qwen3Moe, gguf_experts
from fusewright.models.layers import (
    Attention,
    GatedDeltaNet,
    MixtureOfExperts,
    Mlp,
)


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    kinds = [LINEAR if x else FULL for x in header.layers_with("ssm_out")]
    return gguf_experts(header, found) | {
        "layer_types": kinds,
        "linear_value_head_dim": header.ssm_head_size,
        "linear_value_heads_are_tiled": header.prefix != "qwen3next.",
    }


_GGUF = GgufDialect(
    keys={
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    },
    tensors={
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_qkv_z": "attn_qkv_gate",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_b_a": "ssm_beta_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
    settings=_gguf_settings,
    undo={r"(?<!linear_attn\.)norm\.weight$": lambda x: x - 1, "A_log$": lambda x: np.log(-x)},
)


class Qwen3Next(Qwen3Moe):
    DEFAULTS = {
        "head_dim": 256,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
    GGUF = {"qwen3next": _GGUF, "qwen35moe": _GGUF}
    norm_offset, rope_may_be_partial = 1, True
    supported_kinds: Sequence[str] = FULL, LINEAR

    def branches(self, i: int) -> Sequence[Branch]:
        attention, mlp = super().branches(i)
        if self.kinds[i] == LINEAR:
            attention = attention._replace(
                layer=GatedDeltaNet.read(self.config), name="linear_attn"
            )
        return attention, mlp

    @cached_property
    def kinds(self) -> list[str]:
        implied = self.periodic(self.config.count("full_attention_interval", 4), LINEAR)
        return self.layer_kinds(implied, self.supported_kinds)

    def attention(self, i: int) -> Attention:
        return self.plain_attention._replace(norm=self.norm, is_gated=True)

    def mlp(self, i: int) -> Layer:
        if not isinstance(routed := super().mlp(i), MixtureOfExperts):
            return routed
        shared = Mlp(self.config.count("shared_expert_intermediate_size"), self.activation)
        return routed._replace(shared=shared, shared_name="shared_expert", shared_is_gated=True)


class Qwen35(Qwen3Next):
    DEFAULTS = {**Qwen3Next.DEFAULTS, "num_key_value_heads": 4}
    GGUF = {"qwen35": _GGUF}
    WRAPPERS = ("qwen3_5",)

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp


class Qwen35Moe(Qwen3Next):
    DEFAULTS = {**Qwen3Next.DEFAULTS, "num_local_experts": 256, "num_experts_per_tok": 8}
    WRAPPERS = ("qwen3_5_moe",)

    def __init__(self, config: Settings):
        fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        super().__init__(config.with_values(fixed))
