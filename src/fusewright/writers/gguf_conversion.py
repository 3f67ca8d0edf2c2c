"""Converts a Hugging Face folder to the float GGUF model that llama.cpp's converter would make.

Nothing is written here. The keys and the lazy tensors are opened by the GGUF reader, and the model
is refused unless that finds the same network and the same tokenizer.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint, Shape, StoredArray, StoredWeight
from fusewright.checkpoints.gguf import Gguf
from fusewright.checkpoints.gguf_file import TensorInfo
from fusewright.checkpoints.gguf_types import PLAIN
from fusewright.checkpoints.tensor_files import reshaped
from fusewright.engine.title import title
from fusewright.errors import Error, SourceWarning, quoted, warn
from fusewright.ir.dtypes import F32
from fusewright.models import architecture, is_built_in
from fusewright.models.network import Network
from fusewright.writers import gguf_keys, gguf_vocabulary
from fusewright.writers.gguf_tensors import converted
from fusewright.writers.source import Inventory

FLOAT_TYPES = {dtype: kind for kind, dtype in PLAIN.items()}
_CONVERT = "convert it to a float GGUF file with llama.cpp's converter, and quantize that"


class ConvertedGguf(Gguf):
    """A GGUF model that is in no file."""

    def __init__(self, source: Checkpoint, network: Network):
        if not (form := is_built_in(network) and network.gguf_form()):
            kind = quoted(source.config.values.get("model_type"))
            raise source.config.error("model_type", f"is {kind}, which is not converted", _CONVERT)
        self.path, self.files, self._missing = source.path, source.files, []
        own = gguf_keys.model_keys(network, form)
        self.tensors = {
            name: StoredArray(source.path, name, x.shape, F32, partial(np.asarray, x))
            for name, x in gguf_keys.rope_tensors(network, form).items()
        }
        inventory = Inventory(source, network)
        self.tensors |= converted(inventory, form, own.get("attention.key_length", 0))
        self._entries = {
            name: TensorInfo(x.file, x.shape, FLOAT_TYPES[x.dtype], 0)
            for name, x in self.tensors.items()
        }
        self.keys: dict[str, Any] = {"general.architecture": form.architecture}
        self.keys |= {f"{form.architecture}.{name}": x for name, x in own.items()}
        self._keys = self.keys
        self._read_settings()
        written = architecture(self.config)
        if found := gguf_keys.difference(network, written, form.may_differ):
            problem = f"llama.cpp's {form.architecture} cannot hold its settings: {found}"
            raise Error(f"{source.path}: {problem}", hint="write compressed-tensors")
        if written.max_positions < network.max_positions:
            problem = f"its context is cut to its sliding window, {written.max_positions} tokens"
            warn(SourceWarning(f"{source.path}: {problem}, as llama.cpp would attend beyond that"))
        size, name = network.vocabulary, title(source.path, ()).rpartition("/")[2]
        self.keys |= gguf_vocabulary.text_keys(source, size, form.architecture, name)
        gguf_vocabulary.require_same_tokens(source, self, size)

    def _gguf_weight(self, name: str, shape: Shape) -> StoredWeight:
        stored = self.tensors[name]
        held = stored if stored.shape == shape else reshaped(stored, shape)
        return StoredWeight({"values": held}, shape)

    def finish(self) -> None:
        """Its tensors are those that the same network asked for."""
