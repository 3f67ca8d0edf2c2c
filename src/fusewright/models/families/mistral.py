"""Mistral, Mixtral and Ministral 3. Mistral Small 4 is among DeepSeek's relatives."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.models.decoder import FULL, SLIDING, Decoder, Layer
from fusewright.models.layers import (
    Attention,
    Experts,
    MixtureOfExperts,
    Router,
)
from fusewright.models.layers.attention import Temperature
from fusewright.models.layers.rope import rope_section


class Mistral(Decoder):
    """Llama with a sliding window in every layer, and no biases."""

    DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    wrappers_are_tied = True
    WRAPPERS = ("mistral3",)

    def attention(self, i: int) -> Attention:
        if type(self) is not Mistral:  # In transformers, only this one's layers may differ.
            self.config.refuse("layer_types")
        implied = [SLIDING if self.config.has("sliding_window") else FULL] * self.layer_count
        window = self.window(self.layer_kinds(implied, [FULL, SLIDING])[i])
        return self.plain_attention._replace(window=window, bias=False, output_bias=False)

    def gguf_form(self) -> GgufForm:
        """GGUF's Llama has no windows, which makes no difference to a context that fits in one."""
        windows = [x.window for x in self.parts(Attention) if x and x.window]
        keys = {"context_length": min([self.max_positions, *windows])}
        return GgufForm("llama", keys, has_rope_factors=True)


class Mixtral(Mistral):
    """A few of many experts in place of the MLP, mixed by the softmax of their logits."""

    DEFAULTS = {
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
    }

    def mlp(self, i: int) -> Layer:
        router = Router.read(self.config)
        return MixtureOfExperts(
            router, Experts(router.experts, self.plain_mlp.width, self.activation)
        )


def yarn_by_default(config: Settings, **settings: float) -> Settings:
    """For the families whose RoPE has YaRN unless the settings say otherwise."""
    if config.has("rope_parameters") or config.has("rope_scaling"):
        return config
    return config.with_values({"rope_parameters": {"rope_type": "yarn", **settings}})


def mistral_yarn(config: Settings, theta: float, factor: float, original_length: int) -> Settings:
    usual = {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
    return yarn_by_default(
        config, **usual, rope_theta=theta, factor=factor, **{ORIGINAL_LENGTH: original_length}
    )


def temperature(config: Settings) -> Temperature | None:
    rope = rope_section(config)
    strength = rope.number("llama_4_scaling_beta", 0)
    return Temperature(strength, rope.count(ORIGINAL_LENGTH)) if strength else None


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    more = {"llama_4_scaling_beta": header.number("attention.temperature_scale", 0)}
    more |= {"mscale": 1, "mscale_all_dim": header.number("rope.scaling.yarn_log_multiplier", 0)}
    return {"rope_scaling": found["rope_scaling"] | more}


class Ministral3(Mistral):
    """Mistral with YaRN, and scores that grow past the original context."""

    DEFAULTS = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
    }
    GGUF = {"mistral3": GgufDialect(settings=_gguf_settings, permutes_heads=True)}

    def __init__(self, config: Settings):
        super().__init__(mistral_yarn(config, 1e6, 16, 16384))

    def attention(self, i: int) -> Attention:
        return super().attention(i)._replace(temperature=temperature(self.config))

    def gguf_form(self) -> GgufForm:
        rope = rope_section(self.config)
        keys = {
            "attention.temperature_scale": rope.number("llama_4_scaling_beta", 0) or None,
            "rope.scaling.yarn_log_multiplier": rope.number("mscale_all_dim", 0) or None,
            **{
                f"rope.scaling.yarn_{x}": rope.number(x, 0) or None
                for x in ("beta_fast", "beta_slow")
            },
        }
        form = super().gguf_form()
        return form._replace(architecture="mistral3", keys={**form.keys, **keys})
