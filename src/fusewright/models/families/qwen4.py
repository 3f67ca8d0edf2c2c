"""Qwen4: Qwen3.5 with four residual streams, and an indexer that chooses groups of keys."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright.checkpoints.config import Settings
from fusewright.concurrency import cached_property
from fusewright.models.context import ForwardContext
from fusewright.models.decoder import FULL, INDEXED, LINEAR, Branch, Layer
from fusewright.models.families.qwen3_next import Qwen3Next
from fusewright.models.layers import (
    Activation,
    BlockSparseAttention,
    GatedDeltaNet,
    GatedStreams,
    Indexer,
    embed,
)
from fusewright.models.layers.hyper_connections import MAX_STREAMS
from fusewright.tensor.arrange import repeat
from fusewright.tensor.core import Tensor

_INDEXER = {
    "index_n_heads": "indexer_n_heads",
    "index_head_dim": "indexer_head_dim",
    "index_topk": "indexer_budget",
}


class Qwen4Moe(Qwen3Next):
    DEFAULTS = {
        **Qwen3Next.DEFAULTS,
        "partial_rotary_factor": 1,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
    WRAPPERS = ("qwen4_moe",)
    supported_kinds = FULL, INDEXED, LINEAR

    def __init__(self, config: Settings):
        config.refuse("ple_layer_ids", [])  # Embeddings of n-grams.
        config.refuse("indexer_kv_heads", 1)
        super().__init__(config.with_values({"decoder_sparse_step": 1, "mlp_only_layers": []}))
        self.streams = config.count("hc_count", limit=MAX_STREAMS)
        self.connection = GatedStreams(config.count("hc_lowrank"), self.norm)

    def head_layouts(self) -> tuple[()]:
        """Its head has hyper-connections, which are not supported there."""
        return ()

    def __call__(self, ctx: ForwardContext) -> Tensor:
        x = embed(ctx, self.embedding, self.vocabulary, self.hidden_size)
        x = repeat(x[:, None], self.streams, axis=1)
        for i, branches in enumerate(self.layers):
            for kind, branch in zip(("attn", "mlp"), branches, strict=True):
                layer = partial(branch.layer, ctx, name=f"model.layers.{i}.{branch.name}")
                x = self.connection(ctx, x, f"model.layers.{i}.{kind}_hyper_connection", layer)
        last = ctx.select_for_logits(x)
        return self.logits(ctx, self.connection.merged(ctx, last, "model.hyper_connection_mixer"))

    def branches(self, i: int) -> Sequence[Branch]:
        config, mlp = self.config, Branch(self.mlp(i), "mlp", None)
        if self.kinds[i] != LINEAR:
            attention = BlockSparseAttention(self.attention(i), self.indexer, self.norm)
            return Branch(attention, "self_attn", None), mlp
        gate = Activation.read(
            config, "output_gate_type", config.values.get("hidden_act") or "silu"
        )
        return Branch(GatedDeltaNet.read(config)._replace(gate=gate), "linear_attn", None), mlp

    @cached_property
    def indexer(self) -> Indexer:
        rope = self.plain_attention.rope
        assert rope
        rate = self.config.count("indexer_compress_ratio")
        indexer = Indexer.read(self.config.renamed(_INDEXER), rope, rate)
        if indexer.budget % rate:
            raise self.config.error("indexer_compress_ratio", "must divide indexer_budget")
        return indexer._replace(budget=indexer.budget // rate)

    def gguf_form(self) -> None:
        return None


class Qwen4(Qwen4Moe):
    DEFAULTS = {**Qwen4Moe.DEFAULTS, "indexer_n_heads": 16}
    WRAPPERS = ("qwen4",)

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp
