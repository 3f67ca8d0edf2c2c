"""MLC's folders: mlc-chat-config.json, an index of tensors, and the shards that hold them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusewright.checkpoints.checkpoint import (
    Checkpoint,
    Shape,
    StoredArray,
    StoredWeight,
    interleave_qkv_heads,
    is_shape,
    mapped,
    require_fit_in_files,
    warn_of_unused,
)
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import read_json, shard_in
from fusewright.checkpoints.mlc_text import MlcText
from fusewright.checkpoints.tensor_files import WEIGHT_TYPES, Tensors, unknown_type
from fusewright.concurrency import cached_property
from fusewright.errors import Error
from fusewright.files.bounded import opened
from fusewright.formats import mlc
from fusewright.formats.define import format_named
from fusewright.ir import dtypes
from fusewright.ir.index import LARGEST_SIZE

CONFIG = "mlc-chat-config.json"
INDICES = ("tensor-cache.json", "ndarray-cache.json")

_ZERO_IS_UNSET = (
    "position_embedding_base",
    "context_window_size",
    "sliding_window_size",
    "num_key_value_heads",
    "head_dim",
)
_OVERRIDES = (
    "vocab_size",
    "active_vocab_size",
    "context_window_size",
    "sliding_window_size",
    "attention_sink_size",
)
"""The top level of the file repeats these, and has the last word."""
_NAMES = {
    "mlp.experts.gate_up_proj": "moe.e1_e3.weight",
    "mlp.experts.down_proj": "moe.e2",
    "mlp.gate.": "moe.gate.",
}
_ALWAYS_JOINED = re.compile(r"(qkv_proj|mlp\.gate_up_proj)\.weight$")
"""An error should name these if they are missing, and not their parts."""


class MlcFolder(Checkpoint):
    def __init__(self, path: Path):
        self.path, self._chat = path, Settings(read_json(path / CONFIG), path / CONFIG)
        self._index = path / next((x for x in INDICES if (path / x).exists()), INDICES[0])
        self._shards, self._stored_as_bf16 = self._read_index(), set[str]()
        self.files = [self._index, *self._shards]
        self._quantization = self._chat.choice("quantization", mlc.NAMES)
        self.formats = [self._quantization]
        self.config, self._read = self._as_transformers_config(), set[str]()
        if self.config.has("active_vocab_size"):
            self.active_vocabulary = self.config.count("active_vocab_size")

    def _as_transformers_config(self) -> Settings:
        """Some of MLC's models have names of their own for settings, and others transformers'."""
        top = {name: self._chat.values[name] for name in _OVERRIDES if self._chat.has(name)}
        given = {**self._chat.section("model_config").values, **top}
        values = {name: x for name, x in given.items() if x != 0 or name not in _ZERO_IS_UNSET}
        values["model_type"] = self._chat.values.get("model_type")
        values["quantization"], kind = self._quantization, str(values["model_type"]).lower()
        own, names = Settings(values, self.path / CONFIG, "model_config."), {}

        def translate(targets: list[str], sources: list[str], default: Any = None) -> Any:
            source = next(filter(own.has, sources), sources[0])
            value = values[source] if own.has(source) else default
            for target in targets:
                names[target], values[target] = source, None if value == -1 else value
            return value

        bases = ["position_embedding_base", "rope_theta", "rotary_emb_base"]
        translate(bases[1:], bases[kind.startswith("qwen") :] + bases, 10000)
        lengths = ["context_window_size", "max_position_embeddings", "max_sequence_length"]
        if translate(lengths[1:2], lengths) == -1:  # A sliding window stands in for a limit.
            values["max_position_embeddings"] = LARGEST_SIZE
        has_mlc_window = own.values.get("sliding_window_size") not in (None, -1)
        translate(["sliding_window"], ["sliding_window_size", "sliding_window"])
        has_sinks = values.get("attention_sink_size") not in (None, 0, -1)
        if has_mlc_window and (has_sinks or kind not in ("mistral", "mixtral")):
            # Past its window, MLC's KV cache slides in any model, and keeps the first tokens as
            # attention sinks. Where the network here would not, a sequence ends at the window.
            limits = own.count("sliding_window"), own.count(lengths[1], LARGEST_SIZE)
            values["max_position_embeddings"] = min(limits)
        return Settings(values, self.path / CONFIG, "model_config.", names)

    def _read_index(self) -> dict[Path, list[dict[str, Any]]]:
        shards: dict[Path, list[dict[str, Any]]] = {}
        for entry in Settings(read_json(self._index), self._index).listed("records", dict):
            records = Settings(entry, self._index, "a shard's ").listed("records", dict)
            if not records or not all(isinstance(x.get("name"), str) for x in records):
                raise Error(f"{self._index} is damaged: a shard's tensors lack their names")
            if (first := records[0]["name"]).startswith("param_"):
                problem = f"{self._index} has the tensor {first[:200]}, from 2023's build.py"
                raise Error(problem, hint="convert the model again, or load its float checkpoint")
            shard = shard_in(self._index, entry.get("dataPath"), first)
            shards.setdefault(shard, []).extend(records)
        return shards

    @cached_property
    def _tensors(self) -> Tensors:
        for shard in self._shards:
            with opened(shard):  # It tells a git-lfs pointer from a truncated shard.
                pass
        records = ((shard, x) for shard, each in self._shards.items() for x in each)
        tensors = {x["name"]: self._stored(shard, x) for shard, x in records}
        require_fit_in_files(x for x in tensors.values() if isinstance(x, StoredArray))
        return tensors

    def _stored(self, shard: Path, record: dict[str, Any]) -> StoredArray | Error:
        name, start = record["name"], record.get("byteOffset")
        if not is_shape(record.get("shape")) or not is_shape([start]):
            raise Error(f"{self._index}: the record of the tensor {name[:200]} is damaged")
        dtype = next((x for x in WEIGHT_TYPES.values() if x.name == record.get("dtype")), None)
        if dtype is None or record.get("format") not in ("raw", "f32-to-bf16"):
            return unknown_type(shard, name, f"{record.get('dtype')} ({record.get('format')})")
        # Every record may say "f32-to-bf16", but only float32 is narrowed by it.
        if dtype == dtypes.F32 and record["format"] != "raw":
            self._stored_as_bf16.add(name)
            dtype = dtypes.BF16
        return mapped(shard, name, tuple(record["shape"]), dtype, record["byteOffset"])

    def _find(self, name: str) -> StoredArray:
        if name not in self._tensors:
            raise Error(f"{self._index} lacks the tensor {name}, which {CONFIG} calls for")
        if isinstance(found := self._tensors[name], Error):
            raise found
        self._read.add(name)
        return replace(found, dtype=dtypes.F32) if name in self._stored_as_bf16 else found

    def has_weight(self, name: str) -> bool:
        own = self._own_name(name)
        is_held = own in self._tensors or f"{own.removesuffix('weight')}q_weight" in self._tensors
        return is_held or bool(_ALWAYS_JOINED.search(name))

    @property
    def is_narrow(self) -> bool:
        return "f32" not in self._quantization

    def finish(self) -> None:
        warn_of_unused(self._index, [x for x in self._tensors if x not in self._read], CONFIG)

    def _mlc_weight(self, name: str, shape: Shape) -> StoredWeight:
        prefix = name.removesuffix("weight")
        if name in self._tensors or len(shape) == 1 or self._quantization.startswith("q0"):
            return StoredWeight({"values": self._find(name)}, shape)
        parts = {"words": self._find(f"{prefix}q_weight"), "scales": self._find(f"{prefix}q_scale")}
        # Embeddings and experts are never transposed.
        is_untransposed = len(shape) > 2 or re.search("embed_(tokens|in)", name)
        format = format_named(re.sub("_0$", "_1" if is_untransposed else "_0", self._quantization))
        group = mlc.group_of(format.name)
        return StoredWeight(parts, shape, format, padding=group - 1, granularity=(1, group))

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        weight = self._mlc_weight(self._own_name(name), shape)
        if "query_key_value" not in name:
            return weight
        heads = self.config.count("num_attention_heads")
        size = self.config.count("head_dim", self.config.count("hidden_size") // heads)
        return interleave_qkv_heads(weight, size)

    def _own_name(self, name: str) -> str:
        is_qwen = "qwen" in str(self.config.values["model_type"]).lower()
        for theirs, own in (_NAMES | ({"qkv_proj": "c_attn"} if is_qwen else {})).items():
            name = name.replace(theirs, own)
        return name

    @cached_property
    def text(self) -> MlcText:
        return MlcText(self.path / CONFIG, self._chat)
