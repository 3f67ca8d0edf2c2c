"""Gemma 4: shared KV caches, an embedding for each layer, and experts beside the MLP."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.ir.dtypes import F32
from fusewright.models.context import ForwardContext
from fusewright.models.decoder import FULL, SLIDING, Branch, Layer
from fusewright.models.families.gemma import (
    GGUF_TENSORS,
    Gemma2,
    gguf_layer_kinds,
    gguf_windows,
    rope_of_kind,
)
from fusewright.models.layers import (
    Attention,
    Experts,
    Mlp,
    Rope,
    Router,
    embed,
    linear,
)
from fusewright.models.layers.linear import split_heads
from fusewright.tensor.arrange import materialize, take
from fusewright.tensor.core import Tensor

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    settings, layers = gguf_layer_kinds(header, 6), range(header.layers)
    sizes = {FULL: found["head_dim"], SLIDING: header.count("attention.key_length_swa")}
    heads = [found["num_key_value_heads"]] * header.layers
    if isinstance(header.values.get(key := "attention.head_count_kv"), list):
        heads = header.listed(key, int, length=header.layers)
    each = zip(layers, settings["layer_types"], heads, strict=False)
    thetas = {FULL: found["rope_theta"], SLIDING: header.number("rope.freq_base_swa", 1e4)}
    header.refuse("rope.dimension_count_swa", sizes[SLIDING])
    return settings | {
        "per_layer_config": {
            str(i): {"head_dim": sizes[x], "num_key_value_heads": n} for i, x, n in each
        },
        "rope_parameters": {kind: {"rope_theta": x} for kind, x in thetas.items()},
        "attention_k_eq_v": header.layers_with("attn_k") != header.layers_with("attn_v"),
        "use_double_wide_mlp": header.outputs("ffn_up", layers[-1]) != header.outputs("ffn_up"),
        "enable_moe_block": any(header.layers_with("ffn_gate_inp")),
        "vocab_size_per_layer_input": (*header.shapes.get("per_layer_token_embd.weight", ()), 1)[0],
    }


_GGUF = GgufDialect(
    keys={
        "final_logit_softcapping": "final_logit_softcapping",
        "num_kv_shared_layers": "attention.shared_kv_layers",
        "hidden_size_per_layer_input": "embedding_length_per_layer_input",
        "top_k_experts": "expert_used_count",
    },
    tensors={
        **GGUF_TENSORS,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{i}": f"post_ffw_norm_{i}" for i in (1, 2)},
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    },
    settings=_gguf_settings,
)


class Gemma4(Gemma2):
    DEFAULTS = {
        **Gemma2.DEFAULTS,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }
    GGUF = {"gemma4": _GGUF}
    wrappers_are_tied = True
    WRAPPERS = ("gemma4",)
    norm_offset, has_settings_by_layer = 0, True

    def __init__(self, config: Settings):
        if config.values.get("use_bidirectional_attention") == "vision":  # Text is still causal.
            config = config.with_values({"use_bidirectional_attention": None})
        if not config.has("rope_parameters"):
            config = config.with_values({"rope_parameters": _ROPES})
        self._ropes: dict[tuple[str, int], Rope] = {}
        super().__init__(config)
        self.extra_size = config.optional_count("hidden_size_per_layer_input")
        self.extra_vocabulary = config.count("vocab_size_per_layer_input")
        if self.extra_size and self.extra_vocabulary < self.vocabulary:
            raise config.error("vocab_size_per_layer_input", "must be at least vocab_size")
        self.routed: tuple[Router, Experts] | None = None
        if config.flag("enable_moe_block"):
            renamed = config.renamed({"num_experts_per_tok": "top_k_experts"})
            router = Router.read(renamed, module="proj")
            width = config.count("moe_intermediate_size")
            self.routed = router, Experts(router.experts, width, self.activation)
            self.sharded_sizes["moe_intermediate_size"] = width

    def __call__(self, ctx: ForwardContext) -> Tensor:
        x = embed(ctx, self.embedding, self.vocabulary, self.hidden_size, self.embedding_gain)
        extras = self._layer_inputs(ctx, x) if self.extra_size else None
        for i, (attention, mlp) in enumerate(self.layers):
            x = self.added(ctx, x, attention, layer := f"model.layers.{i}")
            x = (self._with_experts if self.routed else self.added)(ctx, x, mlp, layer)
            if extras is not None:
                gate = linear(ctx, x, f"{layer}.per_layer_input_gate", self.extra_size)
                h = self.activation(ctx, gate, extras[:, i])
                y = linear(ctx, h, f"{layer}.per_layer_projection", self.hidden_size)
                x += self.norm(ctx, y, f"{layer}.post_per_layer_input_norm")
            x = ctx.kept(x * ctx.weight(f"{layer}.layer_scalar", 1))
        return self.logits(ctx, self.norm(ctx, ctx.select_for_logits(x), self.final_norm))

    def _layer_inputs(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, layers, size]: a second embedding, averaged with a projection of the first."""
        size, width = self.extra_size, self.extra_size * self.layer_count
        own = embed(ctx, "model.embed_tokens_per_layer", self.extra_vocabulary, width, size**0.5)
        y = linear(ctx, x, "model.per_layer_model_projection", width) * self.hidden_size**-0.5
        y = self.norm(ctx, split_heads(ctx, y, size), "model.per_layer_projection_norm")
        return materialize((y + split_heads(ctx, own, size)) * 0.5**0.5)

    def _with_experts(self, ctx: ForwardContext, x: Tensor, mlp: Branch, layer: str) -> Tensor:
        assert self.routed
        router, experts = self.routed
        gains = ctx.weight(f"{layer}.router.scale", size := self.hidden_size).astype(F32)
        weights, ids = router(ctx, self.norm(ctx, x, None) * gains * size**-0.5, f"{layer}.router")
        weights *= take(ctx.weight(f"{layer}.router.per_expert_scale", router.experts), ids)
        before, after = f"{layer}.{mlp.norm_before}", f"{layer}.{mlp.norm_after}"
        dense = mlp.layer(ctx, self.norm(ctx, x, before), f"{layer}.mlp")
        sparse = experts(ctx, self.norm(ctx, x, f"{before}_2"), f"{layer}.experts", weights, ids)
        y = self.norm(ctx, ctx.ranks.all_reduce(dense), f"{after}_1")
        y += self.norm(ctx, ctx.ranks.all_reduce(sparse), f"{after}_2")
        return ctx.kept(x + self.norm(ctx, y, after))

    def attention(self, i: int) -> Attention:
        """A layer that has no keys of its own reads those of the last of its kind that has."""
        kind, own = self.kinds[i], Attention.read(self._settings_of(i))
        writers = [x for x in range(self.own_caches) if self.kinds[x] == kind]
        if not writers or Attention.read(self._settings_of(writers[-1])) != own:
            raise self.config.error("num_kv_shared_layers", f"leaves layer {i} no cache to share")
        if (kind, own.size) not in self._ropes:
            self._ropes[kind, own.size] = rope_of_kind(self.config, kind, own.size, 1e4)
        return own._replace(
            scale=1,
            rope=self._ropes[kind, own.size],
            window=self.window(kind),
            norm=self.norm,
            norms_values=True,
            values_are_keys=kind == FULL and self.config.flag("attention_k_eq_v"),
            cache=kind if i >= writers[-1] else None,
        )

    def mlp(self, i: int) -> Layer:
        is_double = i >= self.own_caches and self.config.flag("use_double_wide_mlp")
        return self.plain_mlp._replace(width=self.plain_mlp.width * (1 + is_double))

    @cached_property
    def kinds(self) -> list[str]:
        return [*self.layer_kinds(self.periodic(6, SLIDING), [FULL, SLIDING])[:-1], FULL]

    @cached_property
    def own_caches(self) -> int:
        """How many of the first layers have keys and values of their own."""
        return self.layer_count - self.config.optional_count(
            "num_kv_shared_layers", self.layer_count
        )

    def _settings_of(self, i: int) -> Settings:
        """Older configs have two settings for full attention in place of `per_layer_config`."""
        config, changes = self.config, dict[str, Any]()
        by_layer = config.section("per_layer_config")
        if name := next((x for x in by_layer.values if x.isdecimal() and int(x[-9:]) == i), None):
            changes = dict((own := by_layer.section(name)).values)
            for other in changes.keys() - {"head_dim", "num_key_value_heads"}:
                own.refuse(other, config.values.get(other))
        elif not config.has("per_layer_config") and self.kinds[i] == FULL:
            changes["head_dim"] = config.count("global_head_dim")
            if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
                changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return config.with_values(changes)

    def gguf_form(self) -> GgufForm:
        each = [self.attention(i) for i in range(self.layer_count)]
        size = next((x.size for x in each if x.window), each[0].size)
        keys = gguf_windows(self, None) | {
            **{f"attention.{x}_length_swa": size for x in ("key", "value")},
            "rope.dimension_count_swa": size,
            "attention.head_count_kv": [x.kv_heads for x in each],
            "attention.shared_kv_layers": self.layer_count - self.own_caches,
            "feed_forward_length": [x.width for x in self.parts(Mlp) if x],
            "embedding_length_per_layer_input": self.extra_size,
            "final_logit_softcapping": self.logit_cap or None,
        }
        if self.routed:
            router, experts = self.routed
            keys |= {"expert_count": router.experts, "expert_used_count": router.top_k}
            keys["expert_feed_forward_length"] = experts.width
        return GgufForm("gemma4", keys, has_rope_factors=True, may_differ=("extra_vocabulary",))
