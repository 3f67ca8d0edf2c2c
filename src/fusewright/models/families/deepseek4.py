"""DeepSeek V4: compressed attention, four residual streams, and experts chosen by hashing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright.checkpoints.config import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.context import ForwardContext
from fusewright.models.decoder import SLIDING, Branch, Decoder, Layer
from fusewright.models.families.deepseek import gguf_router
from fusewright.models.families.deepseek32 import GGUF_INDEXER
from fusewright.models.layers import (
    CompressedAttention,
    Compressor,
    Experts,
    Indexer,
    MixedStreams,
    MixtureOfExperts,
    Mlp,
    Rope,
    Router,
    embed,
)
from fusewright.models.layers.activations import softplus
from fusewright.models.layers.hyper_connections import MAX_ITERATIONS, MAX_STREAMS
from fusewright.models.layers.rope import kind_of
from fusewright.tensor.arrange import repeat
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import sigmoid, sqrt

CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
MAX_RATE = 1024
_USUAL_RATES = {SLIDING: 0, CSA: 4, HCA: 128}
_SCORINGS = {"sqrtsoftplus": lambda x: sqrt(softplus(x)), "sigmoid": sigmoid}
_GGUF_SQRT_SOFTPLUS = 4

_PUBLISHED = {
    r"compressor\.indexer\.scorer": "indexer",
    r"compressor\.indexer\.q_b_proj": "indexer.wq_b",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.gate_proj": "compressor.wgate",
    r"compressor\.kv_norm": "compressor.norm",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"\.([qo])_([ab])_proj": r".w\1_\2",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"hc_head\.hc_": "hc_head_",
    "kv_proj": "wkv",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "position_bias": "ape",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    r"\.up_proj": ".w3",
    "embed_tokens": "embed",
    "lm_head": "head",
}
"""From transformers' names to DeepSeek's, in this order."""


def _other_names(name: str) -> list[str]:
    """transformers saves a mixture of both, and has a third name for the norm of the keys."""
    own = name
    for pattern, published in _PUBLISHED.items():
        own = re.sub(pattern, published, own)
    return [own, own.removeprefix("model."), own.replace("attn.kv_norm", "attn.norm")]


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    keys = "swiglu_clamp_exp", "swiglu_clamp_shexp"
    limit, *others = {x for key in keys for x in header.listed(key, float)[: header.layers]} or [0]
    if others or limit <= 0:
        raise header.error(keys[0], "must have one limit for all experts")
    routing = gguf_router(header, _GGUF_SQRT_SOFTPLUS)
    return routing | {"swiglu_limit": limit, "mlp_layer_types": None}


_GGUF = GgufDialect(
    keys={
        **GGUF_INDEXER,
        "q_lora_rank": "attention.q_lora_rank",
        "sliding_window": "attention.sliding_window",
        "o_groups": "attention.output_group_count",
        "o_lora_rank": "attention.output_lora_rank",
        "compress_ratios": "attention.compress_ratios",
        "compress_rope_theta": "attention.compress_rope_freq_base",
        "hc_mult": "hyper_connection.count",
        "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
        "hc_eps": "hyper_connection.epsilon",
        "num_hash_layers": "hash_layer_count",
    },
    tensors={
        **{f"self_attn.q_{x}_proj": f"attn_q_{x}" for x in "ab"},
        **{f"self_attn.o_{x}_proj": f"attn_output_{x}" for x in "ab"},
        "self_attn.q_a_norm": "attn_q_a_norm",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.kv_norm": "attn_kv_a_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        **{
            f"self_attn.{module}.{part}": f"{owner}_compressor_{own}"
            for module, owner in (("compressor", "attn"), ("compressor.indexer", "indexer"))
            for part, own in (
                *(("kv_proj", "kv"), ("gate_proj", "gate")),
                *(("kv_norm", "norm"), ("position_bias", "ape.weight")),
            )
        },
        **{
            f"{ours}{part}": f"{theirs}_{part}.weight"
            for ours, theirs in (
                *(("attn_hc.", "hc_attn"), ("ffn_hc.", "hc_ffn")),
                ("hc_head.hc_", "output_hc"),
            )
            for part in ("fn", "base", "scale")
        },
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    },
    settings=_gguf_settings,
)


class DeepseekV4(Decoder):
    DEFAULTS = {
        "max_position_embeddings": 1048576,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "num_hash_layers": 3,
        "routed_scaling_factor": 1.5,
    }
    GGUF = {"deepseek4": _GGUF}

    def __init__(self, config: Settings):
        for name in "num_key_value_heads", "n_shared_experts", "norm_topk_prob":
            config.refuse(name, 1)
        config.refuse("attention_bias", False)
        super().__init__(config)
        self.streams = config.count("hc_mult", 4, MAX_STREAMS)
        iterations = config.count("hc_sinkhorn_iters", 20, MAX_ITERATIONS)
        self.connection = MixedStreams(iterations, config.number("hc_eps", 1e-6), self.norm)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        def run(branch: Branch, layer: str, x: Tensor) -> Tensor:
            normed = self.norm(ctx, x, f"{layer}.{branch.norm_before}")
            return branch.layer(ctx, normed, f"{layer}.{branch.name}")

        ctx.stored.other_names = _other_names
        x = embed(ctx, self.embedding, self.vocabulary, self.hidden_size)
        x = repeat(x[:, None], self.streams, axis=1)
        for i, branches in enumerate(self.layers):
            for kind, branch in zip(("attn", "ffn"), branches, strict=True):
                layer = f"model.layers.{i}"
                x = self.connection(ctx, x, f"{layer}.{kind}_hc", partial(run, branch, layer))
        last = self.connection.merged(ctx, ctx.select_for_logits(x), "model.hc_head")
        return self.logits(ctx, self.norm(ctx, last, self.final_norm))

    def attention(self, i: int) -> Layer:
        config, kind = self.config, self.kinds[i]
        heads, groups = config.count("num_attention_heads"), config.count("o_groups")
        if heads % groups:
            raise config.error("o_groups", "must divide num_attention_heads")
        layer = CompressedAttention(
            *(heads, self.head_size, config.count("q_lora_rank"), config.count("sliding_window")),
            *(groups, config.count("o_lora_rank"), self.norm),
            rope=self.ropes[kind != SLIDING],
        )
        if kind == SLIDING:
            return layer
        rate = config.section("compress_rates").count(kind, _USUAL_RATES[kind], MAX_RATE)
        rate = config.count(f"compress_rate_{'csa' if kind == CSA else 'hca'}", rate, MAX_RATE)
        return layer._replace(
            compressor=Compressor(rate, kind == CSA, self.norm, layer.rope),
            indexer=Indexer.read(config, layer.rope, rate) if kind == CSA else None,
        )

    def mlp(self, i: int) -> Layer:
        config, width = self.config, self.config.count("moe_intermediate_size")
        hashed = config.optional_count("num_hash_layers", MAX_LAYERS)
        implied = ["hash_moe" if x < hashed else "moe" for x in range(self.layer_count)]
        router = Router.read(
            config,
            scoring=_SCORINGS[config.choice("scoring_func", [*_SCORINGS], "sqrtsoftplus")],
            gain=config.number("routed_scaling_factor"),
            choice_bias="gate.e_score_correction_bias",
        )
        if self.layer_kinds(implied, ["hash_moe", "moe"], "mlp_layer_types")[i] == "hash_moe":
            router = router._replace(hashed_tokens=self.vocabulary)
        glu = self.activation._replace(limit=config.number("swiglu_limit", 10))
        shared = Mlp(width, glu, config.flag("mlp_bias"))
        return MixtureOfExperts(router, Experts(router.experts, width, glu), shared)

    @cached_property
    def head_size(self) -> int:
        return self.config.count("head_dim", limit=MAX_HEAD_SIZE)

    @cached_property
    def kinds(self) -> Sequence[str]:
        """Published configs give a rate for each layer, and for the multi-token head after them."""
        config, count = self.config, self.layer_count
        usual = [_USUAL_RATES[CSA if i % 2 and i > 1 else HCA] for i in range(count)]
        rates = usual if config.has("layer_types") else config.listed("compress_ratios", int, usual)
        kinds = {rate: kind for kind, rate in _USUAL_RATES.items()}
        if len(rates) < count or not kinds.keys() >= {*rates}:
            raise config.error("compress_ratios", "must have 0, 4 or 128 for each layer")
        return self.layer_kinds([kinds[x] for x in rates[:count]], [*_USUAL_RATES])

    @cached_property
    def ropes(self) -> list[Rope]:
        """For the layers with no compressor, and for the others. Only those are ever scaled."""
        config, size = self.config, self.head_size
        part = config.count("qk_rope_head_dim") / size if config.has("qk_rope_head_dim") else 1 / 8
        config = config.with_values(
            {"partial_rotary_factor": config.number("partial_rotary_factor", part)}
        )
        older, newer = config.section("rope_scaling"), config.section("rope_parameters")
        given = older if older.values else newer
        if given.has("main") and given.has("compress"):
            each = [given.section("main"), given.section("compress")]
        else:
            theta = {"rope_theta": config.number("compress_rope_theta")}
            gain = {"attention_factor": 1} if kind_of(given) == "yarn" else {}
            main = config.with_values({"main": {}}).section("main")
            each = [main, given.with_defaults(gain).with_values(theta)]
        return [Rope.read(config, size, own=x).interleaved() for x in each]
