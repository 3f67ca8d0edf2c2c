"""Gemma 2 and 3: a norm on each side of each branch, and mostly sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, SLIDING, Branch, Decoder
from fusewright.models.layers import (
    Attention,
    Rope,
)

GGUF_TENSORS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def gguf_layer_kinds(header: GgufHeader, period: int, window: int = 0) -> dict[str, Any]:
    """`period` and `window` serve if the file is silent. A window of 0 is none."""
    if header.has("attention.sliding_window"):
        window = header.optional_count("attention.sliding_window")
    slides = header.pattern_of("attention.sliding_window_pattern", period)
    return {
        "sliding_window": window,
        "layer_types": [SLIDING if x and window else FULL for x in slides],
    }


def gguf_windows(network: Decoder, period: int | None) -> dict[str, Any]:
    """The inverse of `gguf_layer_kinds`, with the RoPE of the layers that slide."""
    each = [x for x in network.parts(Attention) if x]
    if not (own := next((x for x in each if x.window), None)):
        return {"attention.sliding_window": 0}
    assert own.rope and own.rope.settings
    kinds = [SLIDING if x.window else FULL for x in each]
    is_usual = period and kinds == network.periodic(period, SLIDING)
    return {
        "attention.sliding_window": own.window,
        "attention.sliding_window_pattern": None if is_usual else [x == SLIDING for x in kinds],
        "rope.freq_base_swa": own.rope.settings.number("rope_theta"),
    }


def rope_of_kind(config: Settings, kind: str, size: int, theta: float) -> Rope:
    """For families with a RoPE for each kind of layer. `rope_scaling` is that of full attention."""
    own = config.section("rope_parameters").section(kind)
    if kind == FULL and (older := config.section("rope_scaling")).values:
        own = older.with_defaults(own.values)
    divisors = config.values.get("rope_divisors") if kind == FULL else None
    config = config.with_values({"rope_theta": theta, "rope_divisors": divisors})
    return Rope.read(config, size, False, own)


def ropes_by_kind(config: Settings, thetas: dict[str, float]) -> dict[str, Rope]:
    size = Attention.read(config).size
    return {kind: rope_of_kind(config, kind, size, theta) for kind, theta in thetas.items()}


def _dialect(period: int, layers_of_27b: int, window: int = 0) -> GgufDialect:
    def settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
        """Files lack the scale of the scores, which only the 27B models have unlike the rest."""
        is_27b = header.layers == layers_of_27b
        size = found["hidden_size"] / found["num_attention_heads"] if is_27b else found["head_dim"]
        scale = header.number("attention.scale", 0)
        return gguf_layer_kinds(header, period, window) | {
            "query_pre_attn_scalar": scale**-2 if scale else size,
            "rope_local_base_freq": header.number("rope.freq_base_swa", 10000),
        }

    keys = {x: x for x in ("attn_logit_softcapping", "final_logit_softcapping")}
    return GgufDialect(keys, GGUF_TENSORS, settings, {r"norm\.weight$": lambda x: x - 1})


class Gemma2(Decoder):
    """Soft caps bound its scores and its logits."""

    DEFAULTS = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    GGUF = {"gemma2": _dialect(2, 46, 4096)}
    norm_offset, activation_name = 1.0, "hidden_activation"

    def __init__(self, config: Settings):
        config.refuse("use_bidirectional_attention", False)
        super().__init__(config)
        self.embedding_gain = self.hidden_size**0.5
        self.logit_cap = config.number("final_logit_softcapping", 0)

    def branches(self, i: int) -> Sequence[Branch]:
        return [
            Branch(self.attention(i), "self_attn", "input_layernorm", "post_attention_layernorm"),
            Branch(self.mlp(i), "mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ]

    def attention(self, i: int) -> Attention:
        kind = self.layer_kinds(self.periodic(2, SLIDING), [FULL, SLIDING])[i]
        cap = self.config.number("attn_logit_softcapping", 0)
        return self.plain_attention._replace(
            scale=self.scale, window=self.window(kind), soft_cap=cap
        )

    @cached_property
    def scale(self) -> float:
        if not (size := self.config.number("query_pre_attn_scalar")):
            raise self.config.error("query_pre_attn_scalar", "must be above 0")
        return float(size**-0.5)

    def gguf_form(self) -> GgufForm:
        keys = gguf_windows(self, 2) | {
            "attn_logit_softcapping": self.attention(0).soft_cap or None,
            "final_logit_softcapping": self.logit_cap or None,
        }
        return GgufForm("gemma2", keys, changes={r"norm\.weight$": lambda x: x + 1})


class Gemma3(Gemma2):
    """Norms on Q and K in place of soft caps, and a RoPE for each kind of layer."""

    DEFAULTS = {
        **Gemma2.DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
    }
    GGUF = {"gemma3": _dialect(6, 62)}
    wrappers_are_tied = True
    WRAPPERS = ("gemma3",)

    def attention(self, i: int) -> Attention:
        implied = self.periodic(self.config.count("sliding_window_pattern", 6), SLIDING)
        kind = self.layer_kinds(implied, [FULL, SLIDING])[i]
        plain = Attention.read(self.config)._replace(scale=self.scale, norm=self.norm)
        return plain._replace(rope=self.ropes[kind], window=self.window(kind))

    @cached_property
    def ropes(self) -> dict[str, Rope]:
        config = self.config
        thetas = {
            FULL: config.number("rope_theta", 1e6),
            SLIDING: config.number("rope_local_base_freq", 1e4),
        }
        return ropes_by_kind(config, thetas)

    def gguf_form(self) -> GgufForm:
        keys = gguf_windows(self, 6) | {"final_logit_softcapping": self.logit_cap or None}
        return super().gguf_form()._replace(architecture="gemma3", keys=keys)
