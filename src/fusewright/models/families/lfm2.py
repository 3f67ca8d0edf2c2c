"""LFM2: most layers have a short gated convolution in place of attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, Branch, Decoder, Layer
from fusewright.models.families.granite import gguf_kv_heads
from fusewright.models.layers import (
    Mlp,
    ShortConvolution,
)
from fusewright.models.layers.convolution import MAX_TAPS

CONVOLUTION = "conv"


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    kinds = [CONVOLUTION if x else FULL for x in header.layers_with("shortconv.conv")]
    return {"layer_types": kinds, "block_auto_adjust_ff_dim": False}


_GGUF = GgufDialect(
    keys={"norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"},
    tensors={
        "embedding_norm": "token_embd_norm output_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        **{f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")},
        **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
        "self_attn.out_proj": "attn_output",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
    },
    settings=_gguf_settings,
)


class Lfm2(Decoder):
    DEFAULTS = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    GGUF = {"lfm2": _GGUF}
    wrappers_are_tied = True
    WRAPPERS = ("lfm2_vl",)
    final_norm, epsilon_name = "model.embedding_norm", "norm_eps"

    def __init__(self, config: Settings):
        super().__init__(config)
        self.tied = config.flag("tie_embedding", self.tied)

    def branches(self, i: int) -> Sequence[Branch]:
        config, layers = self.config, range(self.layer_count)
        attending = config.listed("full_attn_idxs", int, [*layers])
        implied = [FULL if x in attending else CONVOLUTION for x in layers]
        mlp = Branch(Mlp(self.width, inputs=("w1", "w3"), output="w2"), "feed_forward", "ffn_norm")
        if self.layer_kinds(implied, [FULL, CONVOLUTION])[i] == FULL:
            return Branch(self.attention(i), "self_attn", "operator_norm"), mlp
        taps, bias = config.count("conv_L_cache", 3, MAX_TAPS), config.flag("conv_bias")
        return Branch(ShortConvolution(self.hidden_size, taps, bias), "conv", "operator_norm"), mlp

    def attention(self, i: int) -> Layer:
        return self.plain_attention._replace(
            norm=self.norm,
            norm_names=("q_layernorm", "k_layernorm"),
            output="out_proj",
            bias=False,
            output_bias=False,
        )

    @cached_property
    def width(self) -> int:
        config = self.config
        width = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
        if not config.flag("block_auto_adjust_ff_dim", True):
            return width
        if not config.has("block_ffn_dim_multiplier"):
            return 2 * width // 3
        step = config.count("block_multiple_of", 256)
        return (
            math.ceil(int(config.number("block_ffn_dim_multiplier") * (2 * width // 3)) / step)
            * step
        )

    def gguf_form(self) -> GgufForm:
        taps = self.config.count("conv_L_cache", 3)
        return GgufForm("lfm2", {**gguf_kv_heads(self), "shortconv.l_cache": taps})
