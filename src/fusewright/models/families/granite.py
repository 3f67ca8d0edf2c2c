"""Granite 3 and 4: multipliers on the embedding, the scores, each branch and the logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.checkpoints.config import MAX_HEAD_SIZE, MAX_NUMBER, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.ir.dtypes import Array
from fusewright.models.context import ForwardContext
from fusewright.models.decoder import FULL, LINEAR, Branch, Decoder, Layer
from fusewright.models.layers import (
    Attention,
    Experts,
    Mamba2,
    MixtureOfExperts,
    Mlp,
    Router,
)
from fusewright.models.layers.convolution import MAX_TAPS
from fusewright.models.layers.mamba import step_limits
from fusewright.tensor.core import Tensor

_GAINS = {"embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale"}
GGUF_MAMBA = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
GGUF_UNDO = {"A_log$": lambda x: np.log(-x)}


def gguf_mamba(mamba: Mamba2) -> dict[str, int]:
    return {
        "ssm.conv_kernel": mamba.taps,
        "ssm.state_size": mamba.state_size,
        "ssm.group_count": mamba.groups,
        "ssm.inner_size": mamba.heads * mamba.size,
        "ssm.time_step_rank": mamba.heads,
    }


def gguf_mamba_changes(mamba: Mamba2) -> dict[str, Callable[[Array], Array]]:
    return {
        r"\.A_log$": lambda x: -np.exp(x)[:, None],
        r"\.D$": lambda x: x[:, None],
        r"\.(mamba|mixer)\.norm\.weight$": lambda x: x.reshape(mamba.groups, -1),
    }


def gguf_kv_heads(network: Decoder) -> dict[str, list[int]]:
    """llama.cpp knows a layer with no attention by its 0."""
    return {"attention.head_count_kv": [x.kv_heads if x else 0 for x in network.parts(Attention)]}


def _gguf_gains(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """To llama.cpp, a gain that is absent or 0 means Llama's."""
    return {name: header.number(key, 0) or 1 for name, key in _GAINS.items()} | {
        "attention_multiplier": header.number("attention.scale", 0) or found["head_dim"] ** -0.5,
        "logits_scaling": header.number("logit_scale"),
    }


def _gguf_with_rope(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    header.refuse("rope.scaling.finetuned", True)  # Here, false turns RoPE off.
    if header.has_tensor(r"ffn_up\.weight") and not found.get("num_local_experts"):
        # Granite 4 calls its one MLP a shared expert.
        header.number("expert_shared_feed_forward_length", 0)
        return _gguf_gains(header, found) | {"intermediate_size": header.outputs("ffn_up")}
    return _gguf_gains(header, found)


def _gguf_hybrid(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    shared = "ffn_up_shexp" if found.get("num_local_experts") else "ffn_up"
    header.number("expert_shared_feed_forward_length", 0)
    return _gguf_gains(header, found) | {
        "layer_types": [LINEAR if x else FULL for x in header.layers_with("ssm_in")],
        "position_embedding_type": "rope" if header.flag("rope.scaling.finetuned", True) else None,
        "num_local_experts": header.optional_count("expert_count"),
        "shared_intermediate_size": header.outputs(shared),
        "mamba_d_head": header.ssm_head_size,
        "mamba_conv_bias": header.has_tensor(r"ssm_conv1d\.bias"),
    }


_GGUF = GgufDialect(
    {"logits_scaling": "logit_scale"}, settings=_gguf_with_rope, permutes_heads=True
)
_GGUF_HYBRID = GgufDialect(
    keys={
        "mamba_n_heads": "ssm.time_step_rank",
        "mamba_n_groups": "ssm.group_count",
        "mamba_d_state": "ssm.state_size",
        "mamba_d_conv": "ssm.conv_kernel",
    },
    tensors={
        **{f"mamba.{name}": own for name, own in GGUF_MAMBA.items()},
        **{f"shared_mlp.{x}_proj": f"ffn_{x}_shexp ffn_{x}" for x in ("gate", "up")},
        "shared_mlp.output_linear": "ffn_down_shexp ffn_down",
    },
    settings=_gguf_hybrid,
    undo=GGUF_UNDO,
    permutes_heads=True,
)


class Granite(Decoder):
    GGUF = {"granite": _GGUF}

    def __init__(self, config: Settings):
        super().__init__(config)
        self.embedding_gain = config.number("embedding_multiplier", 1)
        self.residual_gain = config.number("residual_multiplier", 1)
        self.logit_divisor = config.number("logits_scaling", 1)
        if self.logit_divisor < 1 / MAX_NUMBER:
            raise config.error("logits_scaling", "must be above 0")

    def attention(self, i: int) -> Attention:
        return self.plain_attention._replace(scale=self.config.number("attention_multiplier", 1))

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp._replace(bias=self.config.flag("mlp_bias"))

    def gguf_form(self) -> GgufForm:
        keys = {
            "attention.scale": self.config.number("attention_multiplier", 1),
            "embedding_scale": self.embedding_gain,
            "residual_scale": self.residual_gain,
            "logit_scale": self.logit_divisor,
        }
        return GgufForm(
            "granitemoe" if self.part(Router) else "granite", keys, has_rope_factors=True
        )


class GraniteMoe(Granite):
    DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
    GGUF = {"granitemoe": _GGUF}

    def mlp(self, i: int) -> Layer:
        router = Router.read(self.config)
        return MixtureOfExperts(
            router, Experts(router.experts, self.plain_mlp.width, self.activation)
        )


class _WithSharedMlp(NamedTuple):
    """Two modules of a layer that read one norm. Small models have only the second."""

    routed: Layer | None
    shared: Mlp

    @property
    def sharded_sizes(self) -> dict[str, int]:
        own = {"shared_intermediate_size": self.shared.width}
        return {**self.routed.sharded_sizes, **own} if self.routed else own

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        y = self.shared(ctx, x, f"{name.removesuffix('mlp')}shared_mlp")
        return self.routed(ctx, x, name) + y if self.routed else y


class GraniteHybrid(GraniteMoe):
    """Granite 4, in which most layers have Mamba-2 in place of attention."""

    GGUF = {"granitehybrid": _GGUF_HYBRID}

    def branches(self, i: int) -> Sequence[Branch]:
        attention, mlp = super().branches(i)
        if self.layer_kinds([LINEAR] * self.layer_count, [FULL, LINEAR])[i] == LINEAR:
            attention = attention._replace(layer=self.mamba, name="mamba")
        return attention, mlp

    def attention(self, i: int) -> Attention:
        has_rope = self.config.values.get("position_embedding_type") == "rope"
        return super().attention(i) if has_rope else super().attention(i)._replace(rope=None)

    def mlp(self, i: int) -> Layer:
        width = self.config.count("shared_intermediate_size", 1024)
        shared = Mlp(width, self.activation, output="output_linear", joined="input_linear")
        return _WithSharedMlp(
            super().mlp(i) if self.config.optional_count("num_local_experts") else None, shared
        )

    @cached_property
    def mamba(self) -> Mamba2:
        config, heads = self.config, self.config.count("mamba_n_heads", 128)
        size = config.count("mamba_expand", 2) * self.hidden_size // heads
        if config.values.get("mamba_d_head", "auto") != "auto":
            size = config.count("mamba_d_head", size)
        if heads % (groups := config.count("mamba_n_groups", 1)):
            raise config.error("mamba_n_groups", "must divide mamba_n_heads")
        return Mamba2(
            *(heads, size, groups, config.count("mamba_d_state", 256, MAX_HEAD_SIZE)),
            *(config.count("mamba_d_conv", 4, MAX_TAPS), self.norm.epsilon, self.activation),
            bias=config.flag("mamba_proj_bias"),
            convolution_bias=config.flag("mamba_conv_bias", True),
            step_limits=step_limits(config, "time_step_limit"),
        )

    def gguf_form(self) -> GgufForm:
        shared, is_routed = self.config.count("shared_intermediate_size", 1024), self.part(Router)
        dense = {f"shared_mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up")}
        names = {} if is_routed else dense | {"shared_mlp.output_linear": "ffn_down"}
        if not self.part(Mamba2):  # llama.cpp's hybrid needs such a layer, so this is Granite 3.
            self.config.refuse("num_local_experts", 0, "in GGUF, it needs a layer of Mamba")
            self.config.choice("hidden_act", ["silu", "swish"], "silu")
            form = super().gguf_form()
            keys = {**form.keys, "feed_forward_length": shared}
            return form._replace(keys=keys, tensors=names, may_differ=("mlp",))
        keys = {
            **super().gguf_form().keys,
            **gguf_mamba(self.mamba),
            **gguf_kv_heads(self),
            "feed_forward_length": self.plain_mlp.width if is_routed else shared,
            "expert_shared_feed_forward_length": shared if is_routed else None,
            "rope.scaling.finetuned": self.attention(0).rope is not None,
        }
        return GgufForm("granitehybrid", keys, names, changes=gguf_mamba_changes(self.mamba))
