"""DeepSeek V3.2 and GLM-5: DeepSeek V3, with an indexer that chooses the keys of each token."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import MAX_LAYERS, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, INDEXED, Layer
from fusewright.models.families.deepseek import GGUF_LATENTS, DeepseekV3, gguf_latents, gguf_router
from fusewright.models.layers import Indexer, SparseLatentAttention

GGUF_INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_OWN, _SHARED, _PATTERN = "full", "shared", "index_topk_pattern"


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, a file with no list of indexers is GLM-5.2 if it has that one's context."""
    settings = gguf_latents(header, found) | gguf_router(header)
    if header.has(key := "attention.indexer.types"):
        has_own = header.listed(key, bool)[: header.layers]
        return settings | {"indexer_types": [_OWN if x else _SHARED for x in has_own]}
    is_shared = header.count("context_length", 1) >= 1 << 20
    return settings | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if is_shared else {})


_GGUF = GgufDialect(
    keys=GGUF_INDEXER,
    tensors={
        **GGUF_LATENTS,
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    },
    settings=_gguf_settings,
)


class DeepseekV32(DeepseekV3):
    DEFAULTS = {
        **DeepseekV3.DEFAULTS,
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    }
    GGUF = {"deepseek32": _GGUF}
    indexer_is_interleaved = False

    def __init__(self, config: Settings):
        config.refuse("rope_interleave", True)
        config.refuse("indexer_rope_interleave", self.indexer_is_interleaved)
        config.count("q_lora_rank")
        super().__init__(config)
        self.layer_kinds([INDEXED] * self.layer_count, [FULL, INDEXED])

    def attention(self, i: int) -> Layer:
        return SparseLatentAttention(self.latent_attention, self.indexer, self.chooser(i))

    def chooser(self, i: int) -> int:
        """The layer whose indexer chooses the keys of layer `i`."""
        return i

    @cached_property
    def indexer(self) -> Indexer:
        rope = self.latent_attention.rope
        return Indexer.read(
            self.config, rope if self.indexer_is_interleaved else rope.interleaved(False)
        )

    def gguf_form(self) -> GgufForm:
        form = super().gguf_form()
        keys = {key: self.config.count(name) for name, key in GGUF_INDEXER.items()}
        return form._replace(architecture="deepseek32", keys={**form.keys, **keys})


class Glm5(DeepseekV32):
    """A layer may have no indexer, and use the choice of the last that has."""

    DEFAULTS = {
        **DeepseekV32.DEFAULTS,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "index_skip_topk_offset": 2,
    }
    GGUF = {"glm-dsa": _GGUF}
    indexer_is_interleaved = True

    def __init__(self, config: Settings):
        if isinstance(letters := config.values.get(_PATTERN), str):
            words = [{"F": _OWN, "S": _SHARED}.get(x, x) for x in letters]
            config = config.with_values({_PATTERN: words})
        super().__init__(config)

    def chooser(self, i: int) -> int:
        return max(x for x in range(i + 1) if self.indexer_kinds[x] == _OWN)

    @cached_property
    def indexer_kinds(self) -> list[str]:
        config = self.config
        period = config.optional_count("index_topk_freq") or 1
        offset = config.optional_count("index_skip_topk_offset", MAX_LAYERS)
        each = (max(i - offset + 1, 0) % period for i in range(self.layer_count))
        implied = [_SHARED if x else _OWN for x in each]
        name = next(filter(config.has, ("indexer_types", _PATTERN)), "indexer_types")
        if (kinds := self.layer_kinds(implied, [_OWN, _SHARED], name))[0] == _SHARED:
            raise config.error(name, "leaves the first layer no indexer to share")
        return kinds

    def gguf_form(self) -> GgufForm:
        form = super().gguf_form()
        keys = {"attention.indexer.types": [x == _OWN for x in self.indexer_kinds]}
        return form._replace(architecture="glm-dsa", keys={**form.keys, **keys})
