"""How a family's GGUF files spell its settings and its tensors. Each family states its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.config import MAX_LAYERS, Settings
from fusewright.errors import Error
from fusewright.ir.dtypes import Array

KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
"""For each setting of transformers, the key below the architecture's name that most files use."""
TENSORS = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm post_attention_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{x: f"nextn.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{
        f"mlp.experts.{x}_proj.{y}": f"ffn_{x}_exps.{y}"
        for x in ("gate", "up", "down")
        for y in ("weight", "bias")
    },
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    **{
        f"mlp.shared_expert{s}.{x}_proj": f"ffn_{x}_shexp"
        for x in ("gate", "up", "down")
        for s in ("", "s")
    },
}
"""The same for modules and tensors, without their layer. Of several names, a file has one."""
GGUF_LATE_NORM = {"post_attention_layernorm": "post_attention_norm"}
"""For the forms whose architecture has the second of that norm's names."""
_NAME = re.compile(r"(?:model\.|gpt_neox\.)?(?:layers\.(\d+)\.)?(.*)")


def gguf_names(name: str, table: Mapping[str, str]) -> list[str]:
    """The names that a table such as `TENSORS` gives to a tensor of transformers."""
    found = _NAME.fullmatch(name)
    assert found
    layer, (module, dot, suffix) = f"blk.{found[1]}." * bool(found[1]), found[2].rpartition(".")
    if found[2] in table:
        return [layer + x for x in table[found[2]].split()]
    is_part = suffix in ("weight", "bias")
    return [layer + x + dot + suffix for x in table.get(module, "").split() if is_part]


class GgufHeader(Settings):
    """The keys below a file's architecture, and the shapes of its tensors."""

    def __init__(
        self,
        keys: Mapping[str, Any],
        path: Path,
        prefix: str,
        shapes: Mapping[str, Shape],
        vector: Callable[[str, int], list[float]],
    ):
        super().__init__(keys, path, prefix)
        self.path, self.prefix, self.shapes, self.vector = path, prefix, shapes, vector
        self.read: set[str] = set()
        """The keys that have been asked for."""
        drafts = self.optional_count("nextn_predict_layers", MAX_LAYERS)
        self.layers = self.count("block_count", limit=MAX_LAYERS) - drafts
        starts = tuple(f"blk.{self.layers + i}." for i in range(drafts))
        self.draft_tensors = [x for x in shapes if x.startswith(starts)]
        """Those of the multi-token heads, which follow the last layer."""
        if self.layers < 1 or (self.draft_tensors and not self.has_tensor(r"nextn\..*")):
            raise self.error("nextn_predict_layers", "is not supported without their tensors")

    def _get(self, name: str, default: Any) -> Any:
        self.read.add(name)
        return super()._get(name, default)

    def layers_with(self, tensor: str) -> list[bool]:
        """For each layer, whether it has a tensor such as `ffn_gate_inp`."""
        return [f"blk.{i}.{tensor}.weight" in self.shapes for i in range(self.layers)]

    def has_tensor(self, pattern: str) -> bool:
        return any(re.fullmatch(rf"blk\.\d+\.{pattern}", x) for x in self.shapes)

    def outputs(self, tensor: str, layer: int | None = None) -> int:
        """The rows of a layer's matrix, or of the first layer's that has one."""
        if layer is None:
            layer = [*self.layers_with(tensor), True].index(True) % max(self.layers, 1)
        if len(shape := self.shapes.get(name := f"blk.{layer}.{tensor}.weight", ())) < 2:
            raise Error(f"{self.path} lacks the matrix {name}, which its keys call for")
        return shape[-2]

    @property
    def ssm_head_size(self) -> int:
        """Of a recurrent layer. `time_step_rank` holds its number of heads."""
        return self.count("ssm.inner_size") // self.count("ssm.time_step_rank")

    def pattern_of(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. A number n in its place says that every n-th is false."""
        if isinstance(self._get(key, period), list):
            return self.listed(key, bool)[: self.layers]
        period = self.count(key, period)
        return [(i + 1) % period != 0 for i in range(self.layers)]


class GgufDialect(NamedTuple):
    keys: Mapping[str, str] = {}
    """Settings that a key holds as it is, beside or in place of those in `KEYS`."""
    tensors: Mapping[str, str] = {}
    """Names beside or in place of those in `TENSORS`."""
    settings: Callable[[GgufHeader, dict[str, Any]], Mapping[str, Any]] = lambda *_: {}
    """Gives further settings, from the header and from those that were found so far."""
    undo: Mapping[str, Callable[[Array], Array]] = {}
    """For the tensors whose names match a pattern, the inverse of the converter's change."""
    permutes_heads: bool = False
    """Whether the rows of Q and K are ordered so that RoPE pairs neighbours."""


class GgufForm(NamedTuple):
    """How one network is written: the inverse of its dialect, where no table implies that.

    The writer states the sizes of the layers, and RoPE. A form states only keys that llama.cpp
    reads, so that a setting which llama.cpp would ignore does not read back, and is refused.
    """

    architecture: str
    keys: Mapping[str, Any] = {}
    """Beside or in place of the writer's. None leaves a key out. The type of a number counts."""
    tensors: Mapping[str, str] = {}
    """Names in place of the first of the dialect's."""
    joined: tuple[str, ...] = ()
    """The modules, such as `qkv_proj`, that are written whole although their parts have names."""
    changes: Mapping[str, Callable[[Array], Array]] = {}
    """Each applies to the tensors whose names in transformers match its pattern. The values of a
    matrix may only be moved."""
    has_rope_factors: bool = False
    """Whether llama.cpp reads tensors that divide RoPE's frequencies."""
    needs_head: bool = False
    """Whether llama.cpp needs the head even if it is tied to the embedding."""
    may_differ: tuple[str, ...] = ()
    """The fields of the network that may read back otherwise, with no effect on its results."""


DIALECTS: dict[str, tuple[str, GgufDialect]] = {}
"""By architecture, a model type and its dialect. `register_model` fills it."""
