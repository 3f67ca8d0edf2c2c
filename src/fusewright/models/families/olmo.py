"""OLMo 3: a norm after each branch and none before, and one over all heads of Q and of K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.decoder import FULL, SLIDING, Branch, Decoder, Layer
from fusewright.models.families.gemma import (
    GGUF_TENSORS,
    gguf_layer_kinds,
    gguf_windows,
    ropes_by_kind,
)
from fusewright.models.layers import (
    Attention,
    Rope,
)


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    """OLMo 2 is the same with no windows."""
    own = {SLIDING: {"rope_theta": header.number("rope.freq_base_swa", found["rope_theta"])}}
    return gguf_layer_kinds(header, 4) | {"rope_parameters": own}


class Olmo3(Decoder):
    DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": 4096}
    GGUF = {"olmo2": GgufDialect(tensors=GGUF_TENSORS, settings=_gguf_settings)}

    def branches(self, i: int) -> Sequence[Branch]:
        return [
            Branch(self.attention(i), "self_attn", None, "post_attention_layernorm"),
            Branch(self.mlp(i), "mlp", None, "post_feedforward_layernorm"),
        ]

    def attention(self, i: int) -> Layer:
        kind = self.layer_kinds(self.periodic(4, SLIDING), [FULL, SLIDING])[i]
        plain = Attention.read(self.config)._replace(norm=self.norm, norms_all_heads=True)
        return plain._replace(rope=self.ropes[kind], window=self.window(kind))

    @cached_property
    def ropes(self) -> dict[str, Rope]:
        thetas = {FULL: self.config.number("rope_theta", 5e5), SLIDING: 5e5}
        return ropes_by_kind(self.config, thetas)

    def gguf_form(self) -> GgufForm:
        return GgufForm("olmo2", gguf_windows(self, None), needs_head=True)
