"""Qwen3-Next and Qwen3.5: three layers of gated delta net to one of gated attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GGUF_LATE_NORM, GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.ir.dtypes import Array
from fusewright.models.decoder import FULL, LINEAR, Branch, HeadLayout, Layer
from fusewright.models.families.qwen import Qwen3Moe, gguf_experts, gguf_sections
from fusewright.models.layers import (
    Attention,
    GatedDeltaNet,
    MixtureOfExperts,
    Mlp,
)

_OFFSET_NORMS = r"(?<!linear_attn\.)norm\.weight$"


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
    undo={_OFFSET_NORMS: lambda x: x - 1, "A_log$": lambda x: np.log(-x)},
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

    def head_layouts(self) -> Sequence[HeadLayout]:
        branches = super().branches(self.layer_count - 1)  # With full attention.
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        own = HeadLayout(*norms, "mtp.fc", {"mtp.layers.0": branches}, "mtp.norm")
        return own, HeadLayout.after_layers(self.layer_count, branches)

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

    def gguf_form(self) -> GgufForm | None:
        self.require_no_dense_layer()
        return self._gguf_form("qwen3next")._replace(joined=("in_proj_qkv", "in_proj_ba"))

    def _gguf_form(self, architecture: str) -> GgufForm:
        net, mixture = GatedDeltaNet.read(self.config), self.part(MixtureOfExperts)
        keys = {
            "ssm.conv_kernel": net.taps,
            "ssm.state_size": net.key_size,
            "ssm.group_count": net.key_heads,
            "ssm.time_step_rank": net.value_heads,
            "ssm.inner_size": net.value_heads * net.value_size,
            "attention.recurrent_layers": [x == LINEAR for x in self.kinds],
            "full_attention_interval": [*self.kinds, FULL].index(FULL) + 1,
            "expert_shared_feed_forward_length": mixture
            and mixture.shared
            and mixture.shared.width,
        }
        changes = {_OFFSET_NORMS: lambda x: x + 1, "A_log$": lambda x: -np.exp(x)}
        return GgufForm(architecture, keys, GGUF_LATE_NORM, ("in_proj_qkv",), changes)

    def _tiled_gguf_form(self, architecture: str) -> GgufForm:
        """Qwen3.5's files order the value heads as `GatedDeltaNet.is_tiled` says."""
        form, net = self._gguf_form(architecture), GatedDeltaNet.read(self.config)

        def tiled(size: int, axis: int, x: Array) -> Array:
            """The heads, of `size` entries each, come last along the axis."""
            order = np.arange(x.shape[axis])
            heads = order[-net.value_heads * size :]
            heads[:] = heads.reshape(net.key_heads, -1, size).swapaxes(0, 1).flatten()
            return x.take(order, axis)

        changes = {
            r"linear_attn\.(in_proj_(qkv|z)|conv1d)\.": partial(tiled, net.value_size, 0),
            r"linear_attn\.(in_proj_[ab]\.|A_log|dt_bias)": partial(tiled, 1, 0),
            r"linear_attn\.out_proj\.": partial(tiled, net.value_size, 1),
        }
        return form._replace(
            keys={**form.keys, **gguf_sections(self.config, [11, 11, 10])},
            changes={**form.changes, **changes},
            may_differ=("is_tiled",),
        )


class Qwen35(Qwen3Next):
    DEFAULTS = {**Qwen3Next.DEFAULTS, "num_key_value_heads": 4}
    GGUF = {"qwen35": _GGUF}
    WRAPPERS = ("qwen3_5",)

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp

    def gguf_form(self) -> GgufForm:
        return self._tiled_gguf_form("qwen35")


class Qwen35Moe(Qwen3Next):
    DEFAULTS = {**Qwen3Next.DEFAULTS, "num_local_experts": 256, "num_experts_per_tok": 8}
    WRAPPERS = ("qwen3_5_moe",)

    def __init__(self, config: Settings):
        fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        super().__init__(config.with_values(fixed))

    def gguf_form(self) -> GgufForm:
        return self._tiled_gguf_form("qwen35moe")
