"""A folder with config.json, and weights in safetensors or torch's pickles, whole or in shards."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusewright.checkpoints import adapters, quantized, tensor_files
from fusewright.checkpoints.checkpoint import (
    Checkpoint,
    Shape,
    StoredArray,
    StoredWeight,
    changed,
    squeezed,
    swapped,
    warn_of_unused,
)
from fusewright.checkpoints.config import TEXT, Settings
from fusewright.checkpoints.files import read_json, shard_in
from fusewright.checkpoints.towers import OTHER_TOWERS, placed_names
from fusewright.concurrency import cached_property
from fusewright.errors import Error
from fusewright.ir.dtypes import is_half

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
RESCALED = "fusewright_rescaled"
"""The setting that holds `Checkpoint.is_rescaled`."""

_ROUTERS = (
    "mlp.gate",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
_TIED_PAIRS = (
    ("model.embed_tokens.weight", "lm_head.weight"),
    ("gpt_neox.embed_in.weight", "embed_out.weight"),
)
"""The names of the embedding and of the head, which `tie_word_embeddings` makes one matrix."""
_UNUSED_BUFFERS = re.compile(r"(inv_freq|attention\.(masked_)?bias)$")
"""Buffers that older versions of transformers saved."""
_DRAFT_LAYERS = "num_nextn_predict_layers", "num_mtp_layers"
"""With these, the layer after the last is a multi-token head."""


class HuggingFaceFolder(Checkpoint):
    def __init__(self, path: Path):
        self.path, values = path, read_json(path / "config.json")
        self.config, self.method = Settings(values, path / "config.json"), None
        key = "quantization_config"
        place = self.config if self.config.has(key) else self.config.section(TEXT)
        stated = [place.section(key)] if place.has(key) else []
        # Settings from other files are kept among these, so that they count toward the identity.
        if beside := next((name for name in quantized.FILES if (path / name).exists()), None):
            values[beside] = read_json(path / beside)
            stated.append(Settings(values[beside], path / beside))
        if stated:
            self.method = quantized.method_of(*stated, default=quantized.FILES.get(beside or ""))
        self.files = self._shards = self._find_files()
        self._adapter = adapters.Adapter(path) if (path / adapters.CONFIG).exists() else None
        if self._adapter:
            values[adapters.CONFIG] = self._adapter.config.values
            self.files = [*self._shards, self._adapter.file]
        self._read: set[str] = set()

    @property
    def is_quantized(self) -> bool:
        return self.method is not None

    @property
    def is_narrow(self) -> bool:
        arrays = [x for x in self._tensors.values() if isinstance(x, StoredArray)]
        return self.is_quantized or (
            bool(arrays) and is_half(max(arrays, key=lambda x: x.nbytes).dtype)
        )

    @property
    def is_rescaled(self) -> bool:
        return self.config.flag(RESCALED)

    def _find_files(self) -> list[Path]:
        names: Sequence[str] = WEIGHT_FILES
        if self.config.has("transformers_weights"):
            chosen = self.config.values["transformers_weights"]
            file = shard_in(self.path / "config.json", chosen, "of each weight")
            if not file.name.endswith(".index.json"):
                return [file]
            names = [chosen.removesuffix(".index.json")]
        for name in names:
            if (self.path / name).is_file():
                return [self.path / name]
            if (index := self.path / f"{name}.index.json").exists():
                weight_map = Settings(read_json(index), index).section("weight_map").values
                each = {str(shard): tensor for tensor, shard in weight_map.items()}
                shards = {shard_in(index, weight_map[tensor], tensor) for tensor in each.values()}
                if not shards:
                    raise Error(f"{index} has no weight_map")
                return sorted(shards)
        # Quantizers once named their one file after its settings.
        others = [x for x in self.path.glob("*.safetensors") if x.name not in adapters.WEIGHTS]
        if len(others) == 1 and self.method:
            return others
        hint = "save the model's weights there"
        raise Error(f"{self.path} has no {' or '.join(WEIGHT_FILES)}", hint=hint)

    @cached_property
    def _tensors(self) -> tensor_files.Tensors:
        tensors = {name: x for file in self._shards for name, x in tensor_files.read(file).items()}
        if not self._adapter:
            return tensors
        # An adapter may change a tied model's embedding and not its head, or the reverse.
        for ends in _TIED_PAIRS if self.config.flag("tie_word_embeddings") else ():
            if held := next(filter(None, map(tensors.get, ends)), None):
                tensors = dict.fromkeys(ends, held) | tensors
        return tensors | self._adapter.applied(tensors)

    def lacks(self, name: str) -> Error:
        where = self._shards[0] if len(self._shards) == 1 else f"every shard in {self.path}"
        return Error(f"{where} lacks the tensor {name}, which config.json calls for")

    def _find(self, name: str, required: bool = True) -> StoredArray | None:
        found = self._tensors.get(name, self.lacks(name) if required else None)
        if isinstance(found, Error):
            raise found
        self._read.add(name)
        return found

    @property
    def stored_shapes(self) -> dict[str, Shape]:
        """The name and shape of each tensor in its files."""
        return {name: x.shape for name, x in self._tensors.items() if isinstance(x, StoredArray)}

    def stored_arrays(self) -> dict[str, StoredArray]:
        """The tensors in its files, but for old buffers. An adapter in the folder is merged."""
        names = (x for x in self._tensors if not _UNUSED_BUFFERS.search(x))
        return {x: replace(found, name=x) for x in names if (found := self._find(x))}

    def skip(self, module: str) -> None:
        starts = placed_names(f"{module}.")
        self._read.update(x for x in self._tensors if f"{x}.".startswith(starts))

    def finish(self) -> None:
        text = self.config.with_values(self.config.section(TEXT).values)
        if any(map(text.values.get, _DRAFT_LAYERS)):
            self.skip(f"model.layers.{text.values.get('num_hidden_layers')}")
        unread = [x for x in self._tensors if x not in self._read]
        warn_of_unused(self.path, [x for x in unread if not self._is_harmless(x)], "config.json")

    def _is_harmless(self, name: str) -> bool:
        """Whether it cannot change a text. Old releases of AutoGPTQ write biases of zeros."""
        if _UNUSED_BUFFERS.search(name) or OTHER_TOWERS.match(name):
            return True
        if self.method and quantized.ROUNDING_ONLY.search(name):
            return True
        stored = self._tensors[name]
        is_bias = name.endswith(".bias") and isinstance(stored, StoredArray)
        return is_bias and not np.any(np.asarray(stored))

    def weight(self, name: str, shape: Shape) -> StoredWeight:
        name = self._own_name(name)
        if self.method and self.method.holds(name, self._tensors):
            return self.method.weight(name.removesuffix(".weight"), shape, self._find)
        stored = self._find(name)
        assert stored
        if stored.shape != shape and squeezed(stored.shape) == squeezed(shape):
            whole = StoredWeight({"values": stored}, stored.shape)
            return changed(whole, shape, lambda x: x.reshape(shape))
        return StoredWeight({"values": stored}, shape)

    def transposed_weight(self, name: str, shape: Shape) -> StoredWeight:
        """bitsandbytes has put a matrix's outputs first, as have methods that rename it."""
        own, method = self._own_name(name), self.method
        is_bnb = method and method.name == "bitsandbytes" and method.holds(own, self._tensors)
        if own not in self._tensors or (is_bnb and len(shape) == 2):
            return self.weight(name, shape)
        stored = self.weight(name, swapped(shape))
        return quantized.transposed(stored) or super().transposed_weight(name, shape)

    def _own_name(self, name: str) -> str:
        return next((y for x in self._aliases(name) for y in placed_names(x) if self._has(y)), name)

    def _aliases(self, name: str) -> list[str]:
        """The names that a weight may have, best first. A tied matrix may have either of two."""
        if name.endswith("mlp.e_score_correction_bias"):
            return [name, name.replace(".mlp.", ".block_sparse_moe.")]
        if name.endswith("mlp.gate.weight"):
            return [name.replace("mlp.gate", router) for router in _ROUTERS]
        if name == "embed_out.weight":
            return [name, "lm_head.weight"]
        head = dict(_TIED_PAIRS).get(name) if self.config.flag("tie_word_embeddings") else None
        return [name, *self._aliases(head)] if head else [name]

    def _has(self, name: str) -> bool:
        return name in self._tensors or bool(self.method and self.method.holds(name, self._tensors))

    def has_weight(self, name: str) -> bool:
        return self._has(self._own_name(name))
