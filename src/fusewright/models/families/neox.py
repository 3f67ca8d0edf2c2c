"""GPT-NeoX, as in Pythia and Dolly."""

from __future__ import annotations

from operator import itemgetter

from fusewright.checkpoints.checkpoint import regrouped
from fusewright.checkpoints.config import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm
from fusewright.ir.dtypes import F32
from fusewright.models.context import ForwardContext
from fusewright.models.layers import (
    Activation,
    LayerNorm,
    Rope,
    attend,
    cached,
    down,
    embed,
    head,
    residual,
    up,
)
from fusewright.models.layers.linear import merge_heads, split_heads
from fusewright.models.network import Network
from fusewright.tensor.core import Tensor

EMBEDDING = "gpt_neox.embed_in"
_ROPE_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}

_GGUF = GgufDialect(
    keys={
        "rms_norm_eps": "attention.layer_norm_epsilon",
        "layer_norm_eps": "attention.layer_norm_epsilon",
        "use_parallel_residual": "use_parallel_residual",
    },
    tensors={
        "embed_in": "token_embd",
        "embed_out": "output",
        "final_layer_norm": "output_norm",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    },
    settings=lambda _, found: {own: found[usual] for usual, own in _ROPE_NAMES.items()},
)


class NeoX(Network):
    """LayerNorm, one matmul for Q, K and V, and RoPE on part of each head.

    With a parallel residual, attention and the MLP read the same `x`, and are added to it together.
    """

    DEFAULTS = {"rotary_pct": 0.25}
    GGUF = {"gptneox": _GGUF}
    can_split = True

    def __init__(self, config: Settings):
        super().__init__(config)
        config.refuse("per_layer_config", {})
        self.layers = config.count("num_hidden_layers", limit=MAX_LAYERS)
        heads, self.width = config.count("num_attention_heads"), config.count("intermediate_size")
        self.head_size = config.count("head_dim", self.hidden_size // heads, MAX_HEAD_SIZE)
        if heads * self.head_size != self.hidden_size:
            raise config.error("num_attention_heads", "must divide hidden_size")
        self.sharded_sizes = {"num_attention_heads": heads, "intermediate_size": self.width}
        self.rope = Rope.read(config.renamed(_ROPE_NAMES), self.head_size)
        self.short_length = self.rope.short_length
        self.activation = Activation.read(config, "hidden_act", "gelu")
        self.norm = LayerNorm(config.number("layer_norm_eps", 1e-5))
        self.tied = config.flag("tie_word_embeddings")
        self.is_parallel = config.flag("use_parallel_residual", True)
        self.attention_bias = config.flag("attention_bias", True)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        x = embed(ctx, EMBEDDING, self.vocabulary, self.hidden_size)  # [tokens, hidden_size]
        for layer in (f"gpt_neox.layers.{i}" for i in range(self.layers)):
            h = self.norm(ctx, x, f"{layer}.input_layernorm")
            attended = self.attention(ctx, h, f"{layer}.attention")
            x, branches = (x, [attended]) if self.is_parallel else (residual(ctx, x, attended), [])
            h = self.norm(ctx, x, f"{layer}.post_attention_layernorm")
            x = residual(ctx, x, *branches, self.mlp(ctx, h, f"{layer}.mlp"))
        x = self.norm(ctx, ctx.select_for_logits(x), "gpt_neox.final_layer_norm")
        return head(ctx, x, "embed_out", self.vocabulary, EMBEDDING if self.tied else "")

    def attention(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        size = self.head_size
        [fused] = up(ctx, x, {f"{name}.query_key_value": 3 * self.hidden_size}, self.attention_bias)
        qkv = split_heads(ctx, fused, 3 * size)  # [tokens, heads, 3 * size]
        thirds = (itemgetter((..., slice(i * size, (i + 1) * size))) for i in range(3))
        q, k, v = (ctx.ranges.derive(third(qkv), third, qkv) for third in thirds)
        # Pythia's scores are small differences of huge products, which keys in f16 would blur.
        keys = ctx.states.append(self.rope(ctx, k), F32)
        y = attend(ctx, self.rope(ctx, q), keys, cached(ctx, v), size**-0.5)
        return down(
            ctx, merge_heads(ctx, y), f"{name}.dense", self.hidden_size, self.attention_bias
        )

    def mlp(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        h = self.activation(ctx, *up(ctx, x, {f"{name}.dense_h_to_4h": self.width}, True))
        # AWQ multiplies the next matrix by these scales, so the activations are divided by them.
        if ctx.stored.has(scales := f"{name}.act.scales"):
            h = ctx.ranges.derive(
                h / ctx.weight(scales, self.width, role="up"),
                lambda bound: bound / abs(ctx.ranges.stats.values(scales, self.width)),
                h,
            )
        return down(ctx, h, f"{name}.dense_4h_to_h", self.hidden_size, True)

    def gguf_form(self) -> GgufForm:
        size = self.head_size
        keys = {
            "block_count": self.layers,
            "feed_forward_length": self.width,
            "attention.head_count": self.hidden_size // size,
            "attention.layer_norm_epsilon": self.norm.epsilon,
            "use_parallel_residual": self.is_parallel,
        }
        changes = {"query_key_value": regrouped(1, -1, 3, size)}
        return GgufForm("gptneox", keys, changes=changes, needs_head=True)
