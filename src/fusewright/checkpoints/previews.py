"""Checkpoints with only their settings, which refuse a model before its weights are downloaded."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.checkpoints import gguf, gguf_types
from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.checkpoints.mlc import MlcFolder
from fusewright.ir.dtypes import F32


class HuggingFacePreview(HuggingFaceFolder):
    def _find_files(self) -> list[Path]:
        return []


class MlcPreview(MlcFolder):
    def _read_index(self) -> dict[Path, list[dict[str, Any]]]:
        return {}


class GgufPreview(gguf.Gguf):
    """Its files may end after their headers."""

    def __init__(self, path: Path):
        super().__init__(path)
        for name, entry in self._entries.items():
            gguf_types.require_type(name, entry)

    def _gguf_weight(self, name: str, shape: Shape) -> StoredWeight:
        """The settings read only RoPE's divisors. Ones stand in for them."""
        ones = StoredArray(self.path, name, shape, F32, partial(np.ones, shape, F32))
        return StoredWeight({"values": ones}, shape)
