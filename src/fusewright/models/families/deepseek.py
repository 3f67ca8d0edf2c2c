"""DeepSeek V3 and its relatives GLM-4.7-Flash and Mistral Small 4: MLA, and shared experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.checkpoints.config import ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.ir.dtypes import Array
from fusewright.models.decoder import Decoder, HeadLayout, Layer
from fusewright.models.families.mistral import mistral_yarn, temperature
from fusewright.models.layers import (
    Experts,
    LatentAttention,
    MixtureOfExperts,
    Mlp,
    Router,
)
from fusewright.models.layers.rope import rope_section
from fusewright.tensor.pointwise import sigmoid

_SOFTMAX, _SIGMOID = 1, 2
"""The values of `expert_gating_func` in GGUF."""
_V3_SHAPE = 61, 256
"""The layers and experts of DeepSeek V3 and R1, whose early files lack their groups of experts."""
GGUF_ROUTER = {
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "n_shared_experts": "expert_shared_count",
}


def gguf_router(header: GgufHeader, scoring: int = _SIGMOID) -> dict[str, Any]:
    if header.optional_count("expert_gating_func") not in (0, scoring):
        raise header.error("expert_gating_func", "is not supported")
    groups = {name: header.optional_count(key) for name, key in GGUF_ROUTER.items()}
    if not groups["n_group"] and (header.layers, header.values.get("expert_count")) == _V3_SHAPE:
        groups |= {"n_group": 8, "topk_group": 4}
    return groups | {
        "mlp_layer_types": ["sparse" if x else "dense" for x in header.layers_with("ffn_gate_inp")],
        "routed_scaling_factor": header.number("expert_weights_scale", 0) or 1,
        "norm_topk_prob": header.flag("expert_weights_norm"),
    }


def gguf_router_keys(router: Router) -> dict[str, Any]:
    """The inverse of `gguf_router`."""
    return {
        "expert_gating_func": _SIGMOID if router.scoring is sigmoid else _SOFTMAX,
        "expert_group_count": router.groups,
        "expert_group_used_count": router.top_groups,
        "expert_weights_scale": float(router.gain),
        "expert_weights_norm": router.normalizes,
    }


def gguf_latents(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """Newer files give the latent's sizes as those of a key and a value."""
    key, value = (
        header.count(f"attention.{x}_length_mla", header.count(f"attention.{x}_length"))
        for x in ("key", "value")
    )
    rotated = header.count("rope.dimension_count")
    strength = 10 * header.number("rope.scaling.yarn_log_multiplier", 0)
    is_tuned = header.prefix == "mistral4." and found["rope_scaling"]["rope_type"] == "yarn"
    rope = found["rope_scaling"] | {"mscale": strength, "mscale_all_dim": strength}
    rope["llama_4_scaling_beta"] = header.number("attention.temperature_scale", 0.1 * is_tuned)
    header.refuse("attention.temperature_length", rope[ORIGINAL_LENGTH])
    return {
        "rope_scaling": rope,
        "q_lora_rank": header.optional_count("attention.q_lora_rank"),
        "kv_lora_rank": header.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
    }


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """One architecture stands for both kinds of router. Only those with a sigmoid have a bias."""
    has_bias = header.has_tensor(r"exp_probs_b\.bias")
    router = gguf_router(header, _SIGMOID if has_bias else _SOFTMAX)
    return (
        gguf_latents(header, found)
        | router
        | {"model_type": "deepseek_v3" if has_bias else "mistral4"}
    )


GGUF_LATENTS = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_transposed": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
}


class SharedExperts(Decoder):
    """After some dense layers, routed experts beside those that every token has."""

    def mlp(self, i: int) -> Layer:
        config = self.config
        dense = config.optional_count("first_k_dense_replace")
        implied = ["dense" if x < dense else "sparse" for x in range(self.layer_count)]
        if self.layer_kinds(implied, ["dense", "sparse"], "mlp_layer_types")[i] == "dense":
            return self.plain_mlp
        router, width = self.router(), config.count("moe_intermediate_size")
        shared = Mlp(width * config.optional_count("n_shared_experts"), self.activation)
        return MixtureOfExperts(
            router,
            Experts(router.experts, width, self.activation),
            shared if shared.width else None,
        )

    def head_layouts(self) -> Sequence[HeadLayout]:
        return [HeadLayout.after_layers(self.layer_count, self.layers[-1])]

    def router(self) -> Router:
        bias = "gate.e_score_correction_bias"
        return Router.read(self.config, scoring=sigmoid, choice_bias=bias).grouped(self.config)

    def gguf_experts(self) -> dict[str, Any]:
        is_dense = [x is None for x in self.parts(Router)]
        if is_dense != sorted(is_dense, reverse=True):
            problem = "has a dense layer after one with experts, unlike in llama.cpp"
            raise self.config.error("mlp_layer_types", problem)
        return gguf_router_keys(self.router()) | {
            "leading_dense_block_count": sum(is_dense),
            "expert_shared_count": self.config.optional_count("n_shared_experts"),
        }


class DeepseekV3(SharedExperts):
    DEFAULTS = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    GGUF = dict.fromkeys(
        ["deepseek2", "mistral4"], GgufDialect(tensors=GGUF_LATENTS, settings=_gguf_settings)
    )

    def attention(self, i: int) -> Layer:
        return self.latent_attention

    @cached_property
    def latent_attention(self) -> LatentAttention:
        return LatentAttention.read(self.config)._replace(temperature=temperature(self.config))

    def gguf_form(self) -> GgufForm:
        """llama.cpp wants the latent's sizes as those of one KV head, and `kv_b_proj` in halves."""
        own = self.latent_attention
        heads, latent, rotated = own.heads, own.latent_size, 2 * len(own.rope.frequencies)
        strength = rope_section(self.config).number("mscale_all_dim", 0)
        keys = self.gguf_experts() | {
            "attention.head_count": heads,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": own.query_rank,
            "attention.kv_lora_rank": latent,
            "attention.key_length": latent + rotated,
            "attention.value_length": latent,
            "attention.key_length_mla": own.plain_size + rotated,
            "attention.value_length_mla": own.value_size,
            "rope.scaling.yarn_log_multiplier": 0.1 * strength or None,
            "attention.temperature_scale": own.temperature and own.temperature.strength,
            "attention.temperature_length": own.temperature and own.temperature.period,
        }
        changes: dict[str, Callable[[Array], Array]] = {
            r"\.[kv]_b_proj": lambda x: x.reshape(heads, -1, latent),
            r"\.k_b_proj": lambda x: x.swapaxes(1, 2),
        }
        return GgufForm("deepseek2", keys, {"self_attn.k_b_proj": "attn_k_b"}, changes=changes)


class Glm4MoeLite(DeepseekV3):
    DEFAULTS = {
        **DeepseekV3.DEFAULTS,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def __init__(self, config: Settings):
        super().__init__(config.with_values({"first_k_dense_replace": 1}))


class Mistral4(DeepseekV3):
    """Its router has a softmax, and no bias."""

    DEFAULTS = {
        **DeepseekV3.DEFAULTS,
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "first_k_dense_replace": 0,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    }

    def __init__(self, config: Settings):
        super().__init__(mistral_yarn(config, 1e4, 128, 8192))

    def router(self) -> Router:
        return Router.read(self.config).grouped(self.config)

    def gguf_form(self) -> GgufForm:
        form = super().gguf_form()
        keys = {
            **form.keys,
            "attention.temperature_scale": form.keys["attention.temperature_scale"] or 0.0,
        }
        return form._replace(architecture="mistral4", keys=keys)
