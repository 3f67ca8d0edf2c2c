"""A GGUF model: llama.cpp's keys and tensors, under Hugging Face's names."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.checkpoints import gguf_file
from fusewright.checkpoints.checkpoint import (
    Checkpoint,
    Shape,
    StoredArray,
    StoredWeight,
    interleave_qkv_heads,
    regrouped,
    require_fit_in_files,
)
from fusewright.checkpoints.config import MAX_HEAD_SIZE, Settings
from fusewright.checkpoints.files import missing_shard
from fusewright.checkpoints.generation import gguf_generation
from fusewright.checkpoints.gguf_file import TensorInfo
from fusewright.checkpoints.gguf_text import GgufText
from fusewright.checkpoints.gguf_types import FORMATS, stored_weight
from fusewright.concurrency import cached_property
from fusewright.errors import Error, quoted
from fusewright.formats.define import Format
from fusewright.ir.dtypes import F32

_MODEL_TYPES = {x: x for x in ("llama", "qwen2", "qwen3", "granite", "granitemoe")}
_MODEL_TYPES["gptneox"] = "gpt_neox"
_INTERLEAVED_ROPE = ("llama", "granite", "granitemoe")
"""These architectures permute Q and K so that RoPE pairs neighbours. A view undoes that."""
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "use_parallel_residual": "use_parallel_residual",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
"""GGUF's key, below the architecture's name, for each setting of transformers."""
_ROPE_NAMES = "rope_theta", "partial_rotary_factor", "rotary_emb_base", "rotary_pct"
_REFUSED = (
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "nextn_predict_layers",
)
_PURPOSES = {
    "adapter": "an adapter",
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
_BIASED = {"attention_bias": "attn_(q|k|v|qkv|output)", "mlp_bias": "ffn_(gate|up|down)"}
_NAMES = {
    "token_embd": "embed_tokens embed_in",
    "output": "lm_head embed_out",
    "output_norm": "norm final_layer_norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_qkv": "attention.query_key_value",
    "attn_output": "self_attn.o_proj attention.dense",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.dense_h_to_4h",
    "ffn_down": "mlp.down_proj mlp.dense_4h_to_h",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
}
"""The Hugging Face names for each of GGUF's tensors."""
_GGUF_NAMES = {name: own for own, names in _NAMES.items() for name in names.split()}
_WEIGHT_NAME = re.compile(r"(?:model\.|gpt_neox\.)?(?:layers\.(\d+)\.)?(.*)\.(weight|bias)")


class Gguf(Checkpoint):
    def __init__(self, path: Path):
        first, *rest = shards(path)
        self.path, self.files = path, [first, *filter(Path.exists, rest)]
        # Only the model knows which tensor a missing shard should have held.
        self._missing = [shard for shard in rest if shard not in self.files]
        (self._keys, self._entries), *others = map(gguf_file.read, self.files)
        for name, entry in (x for _, entries in others for x in entries.items()):
            if (earlier := self._entries.setdefault(name, entry)) is not entry:
                raise Error(f"{earlier.file} and {entry.file} both have the tensor {name[:200]}")
        self._require_model(1 + len(rest))
        self._read: dict[str, StoredArray] = {}
        self.formats = {FORMATS[x.type] for x in self._entries.values() if x.type in FORMATS}
        self._architecture = self._keys_under("general.").choice("architecture", list(_MODEL_TYPES))
        self.config = self._as_transformers_config(self._keys_under(f"{self._architecture}."))

    def _require_model(self, named: int) -> None:
        if self._keys.get("general.type") == "adapter":
            hint = "merge it into its model with llama-export-lora, and load the result"
            raise Error(f"{self.path} is an adapter, not a model", hint=hint)
        if purpose := other_purpose(self._keys, self._entries):
            raise Error(f"{self.path} is {purpose}, not a model", hint="name the model's own file")
        if (count := self._keys.get("split.count") or named) != named:
            problem = f"is {quoted(count)}, but the file's name says {named}"
            hint = "keep every shard under its own name, such as model-00001-of-00003.gguf"
            raise self._keys_under("split.").error("count", problem, hint)
        if rotated := next((key for key in self._keys if ".hadamard." in key), None):
            raise Error(f"{self.path}: {rotated[:200]} is not supported")

    def _keys_under(self, prefix: str) -> Settings:
        found = (key for key in self._keys if key.startswith(prefix))
        return Settings({x.removeprefix(prefix): self._keys[x] for x in found}, self.path, prefix)

    def _as_transformers_config(self, own: Settings) -> Settings:
        """`own` holds the keys below the architecture's name."""
        for key in _REFUSED:
            own.refuse(key, 0)
        own.refuse("attention.causal", True)
        own.refuse("rope.scaling.attn_factor", 1)
        for key in "expert_weights_scale", "expert_group_count":
            if own.number(key, 0):
                own.refuse(key, 1)
        heads = own.count("attention.head_count")
        size = own.count("attention.key_length", own.count("embedding_length") // heads)
        own.refuse("attention.value_length", size)
        values = {name: own.values[key] for name, key in _KEYS.items() if key in own.values}
        kind = _MODEL_TYPES[self._architecture]
        if kind == "llama" and values.get("num_local_experts"):
            kind = "mixtral"
        own.number(_KEYS["layer_norm_eps" if kind == "gpt_neox" else "rms_norm_eps"])
        if kind.startswith("granite"):
            values |= _granite_gains(own, size)
        rope = own.number("rope.freq_base", 10000), own.count("rope.dimension_count", size) / size
        values |= zip(_ROPE_NAMES, 2 * rope, strict=True)
        for name, roles in _BIASED.items():
            values[name] = any(re.fullmatch(rf"blk\.\d+\.{roles}\.bias", x) for x in self._entries)
        values |= {
            "model_type": kind,
            "head_dim": size,
            "num_key_value_heads": own.count("attention.head_count_kv", heads),
            "vocab_size": (*self._entry("token_embd.weight").shape, 0)[0],
            "tie_word_embeddings": "output.weight" not in self._entries,
        }
        if own.choice("rope.scaling.type", ["none", "linear"], "linear") == "linear":
            factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 1)) or 1
            values["rope_scaling"] = {"rope_type": "linear", "factor": factor}
        if "rope_freqs.weight" in self._entries:
            own.count("attention.key_length", size, limit=MAX_HEAD_SIZE)
            weight = self._gguf_weight("rope_freqs.weight", (size // 2,))
            values["rope_divisors"] = np.asarray(weight.parts["values"]).tolist()
        names = {name: f"{self._architecture}.{key}" for name, key in _KEYS.items()}
        keys = [f"{self._architecture}.rope.{x}" for x in ("freq_base", "dimension_count")]
        names |= zip(_ROPE_NAMES, 2 * keys, strict=True)
        names["rope_divisors"] = "rope_freqs.weight"
        return Settings(values, self.path, names=names)

    def is_in(self, format: Format) -> bool:
        """Whether it holds a third of the layers' weights. Most files have some matrix in Q8_0."""
        counts: Counter[int] = Counter()
        for name, entry in self._entries.items():
            counts[entry.type] += math.prod(entry.shape) * name.startswith("blk.")
        held = sum(n for kind, n in counts.items() if FORMATS.get(kind) == format.name)
        return 0 < counts.total() <= 3 * held

    def lacks(self, name: str) -> Error:
        return missing_shard(self._missing[0], name) if self._missing else super().lacks(name)

    def _entry(self, name: str) -> TensorInfo:
        if name not in self._entries:
            raise self.lacks(name)
        return self._entries[name]

    def _gguf_weight(self, name: str, shape: Shape) -> StoredWeight:
        weight = stored_weight(name, self._entry(name), shape)
        [self._read[name]] = weight.parts.values()
        return weight

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        found = _WEIGHT_NAME.fullmatch(name)
        assert found
        layer, role = f"blk.{found[1]}." if found[1] else "", _GGUF_NAMES[found[2]]
        size = self.config.count("head_dim")
        own = f"{layer}{role}.{found[3]}"
        if found[3] == "bias" and own not in self._entries and not role.endswith("_norm"):
            zeros = StoredArray(self.path, own, shape, F32, partial(np.zeros, shape, F32))
            return StoredWeight({"values": zeros}, shape)
        weight = self._gguf_weight(own, shape)
        if role == "attn_qkv":
            return interleave_qkv_heads(weight, size)
        if role in ("attn_q", "attn_k") and self._architecture in _INTERLEAVED_ROPE:
            return replace(weight, view=regrouped(-1, size // 2, 2, 1))
        return weight

    def finish(self) -> None:
        """A file holds only what its model uses, so an unread tensor is an unsupported feature."""
        if self._missing:
            absent = (x for x in ("output.weight", "rope_freqs.weight") if x not in self._entries)
            raise self.lacks(" or ".join(absent))
        for name, entry in self._entries.items():
            if name not in self._read:
                raise Error(f"{entry.file}: the tensor {name[:200]} is not supported")
        require_fit_in_files(self._read.values())

    @cached_property
    def text(self) -> GgufText:
        title = str(self._keys.get("general.name", ""))
        return GgufText(self.path, self._keys_under("tokenizer."), self._architecture, title)

    @cached_property
    def generation(self) -> dict[str, Any]:
        return gguf_generation(self._keys_under("general.sampling.").values, self.path)


def other_purpose(keys: Mapping[str, Any], entries: Mapping[str, TensorInfo]) -> str | None:
    """What a file is, such as "an adapter", if it only accompanies a model."""
    said = (str(keys.get(f"general.{x}")) for x in ("type", "architecture"))
    is_bare = not entries and "tokenizer.ggml.tokens" in keys and not keys.get("split.count")
    return next(filter(None, map(_PURPOSES.get, said)), "a vocabulary" if is_bare else None)


def _granite_gains(own: Settings, head_size: int) -> dict[str, float]:
    """To llama.cpp, a gain that is absent or 0 means Llama's."""
    own.refuse("rope.scaling.finetuned", True)  # Here, false turns RoPE off.
    usual = {"embedding_multiplier": 1, "residual_multiplier": 1}
    gains = {**usual, "attention_multiplier": head_size**-0.5}
    found = {name: own.number(_KEYS[name], 0) or gain for name, gain in gains.items()}
    return found | {"logits_scaling": own.number("logit_scale")}


def shards(path: Path) -> list[Path]:
    """All the files of a model that is split as in `name-00001-of-00003.gguf`."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    if not found:
        return [path]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [path.with_name(f"{found[1]}-{i:05}-of-{found[2]}.gguf") for i in numbers]
