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
    changed,
    interleave_qkv_heads,
    regrouped,
    require_fit_in_files,
    squeezed,
)
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import missing_shard
from fusewright.checkpoints.generation import gguf_generation
from fusewright.checkpoints.gguf_dialect import DIALECTS, TENSORS, GgufHeader, gguf_names
from fusewright.checkpoints.gguf_file import TensorInfo
from fusewright.checkpoints.gguf_settings import transformers_config
from fusewright.checkpoints.gguf_text import GgufText
from fusewright.checkpoints.gguf_types import FORMATS, PLAIN, stored_weight, with_scale
from fusewright.concurrency import cached_property
from fusewright.errors import Error, quoted
from fusewright.formats.define import Format
from fusewright.ir.dtypes import F32, I32

_PURPOSES = {
    "adapter": "an adapter",
    "clip": "a multimodal projector",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
_OPTIONAL_BIAS = re.compile(r"\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down))\.bias$")
RESCALED = "fusewright.rescaled"
"""The key that holds `Checkpoint.is_rescaled`."""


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
        self._read_settings()

    def _read_settings(self) -> None:
        self._read: dict[str, StoredArray] = {}
        self.formats = {FORMATS[x.type] for x in self._entries.values() if x.type in FORMATS}
        self._architecture = self._keys_under("general.").choice("architecture", sorted(DIALECTS))
        model_type, self._dialect = DIALECTS[self._architecture]
        self._entry("token_embd.weight")
        own = self._keys_under(prefix := f"{self._architecture}.").values
        shapes = {name: x.shape for name, x in self._entries.items()}
        header = GgufHeader(own, self.path, prefix, shapes, self._vector)
        self.config = transformers_config(header, model_type, self._dialect)
        self._skipped: set[str | None] = {*header.draft_tensors}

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

    @property
    def is_narrow(self) -> bool:
        matrices = (x for name, x in self._entries.items() if name.startswith("blk."))
        return any(PLAIN.get(x.type) not in (F32, I32) for x in matrices)

    @property
    def is_rescaled(self) -> bool:
        return self._keys_under("").flag(RESCALED)

    def float_tensors(self) -> dict[str, StoredArray]:
        """Every tensor under GGUF's name, for a file that has no quantized one."""
        if self._missing:
            raise Error(f"{self._missing[0]} is missing", hint="download it again")
        each = self._entries.items()
        return {name: stored_weight(name, x, x.shape).parts["values"] for name, x in each}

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
        entry = self._entry(name)
        entry = entry._replace(shape=shape) if _reshapes(entry.shape, shape) else entry
        weight = stored_weight(name, entry, shape)
        [self._read[name]] = weight.parts.values()
        if name.split(".", 2)[-1].replace(".weight", ".scale") in self._dialect.tensors.values():
            return weight  # The network applies this scale itself.
        weight, scales = with_scale(weight, name, self._entries)
        self._read |= scales
        return weight

    def _vector(self, name: str, size: int) -> list[float]:
        values = np.asarray(self._gguf_weight(name, (size,)).parts["values"])
        return [*map(float, values)]

    @cached_property
    def _names(self) -> dict[str, str]:
        return TENSORS | dict(self._dialect.tensors)

    def _own_name(self, name: str) -> str | None:
        """GGUF's name for a tensor: the first that the file has, of those that it may have."""
        each = gguf_names(name, self._names)
        return next((x for x in (*filter(self._entries.get, each), *each)), None)

    def has_weight(self, name: str) -> bool:
        return self._own_name(name) in self._entries

    def skip(self, module: str) -> None:
        self._skipped |= {self._own_name(module + x) for x in ("", ".weight", ".bias")}

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        if not (own := self._own_name(name)):
            raise Error(f"{self.path}: GGUF has no name for {name}, which the network asks for")
        if own not in self._entries and _OPTIONAL_BIAS.search(own):
            zeros = StoredArray(self.path, own, shape, F32, partial(np.zeros, shape, F32))
            return StoredWeight({"values": zeros}, shape)
        weight, size = self._gguf_weight(own, shape), self.config.values["head_dim"]
        for pattern, undo in self._dialect.undo.items():
            if re.search(pattern, name):
                return changed(weight, shape, undo)
        if "query_key_value" in name:
            return interleave_qkv_heads(weight, size)
        return self.as_part(name, weight)

    def as_part(self, name: str, weight: StoredWeight) -> StoredWeight:
        if not (self._dialect.permutes_heads and re.search(r"\.[qk]_proj\.", name)):
            return weight
        unpermuted = regrouped(-1, self.config.values["head_dim"] // 2, 2, 1)
        return replace(weight, view=lambda held: unpermuted(weight.view(held)))

    def finish(self) -> None:
        """A file holds only what its model uses, so an unread tensor is an unsupported feature."""
        if self._missing:
            absent = (x for x in ("output.weight", "rope_freqs.weight") if x not in self._entries)
            raise self.lacks(" or ".join(absent))
        for name, entry in self._entries.items():
            if name not in self._read and name not in self._skipped:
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


def _reshapes(stored: Shape, wanted: Shape) -> bool:
    """Whether they differ only by axes of 1, or by leading axes that `wanted` has as one."""
    held, asked = squeezed(stored), squeezed(wanted)
    return asked in (held, (math.prod(held[:2]), *held[2:]))


def shards(path: Path) -> list[Path]:
    """All the files of a model that is split as in `name-00001-of-00003.gguf`."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    if not found:
        return [path]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [path.with_name(f"{found[1]}-{i:05}-of-{found[2]}.gguf") for i in numbers]
