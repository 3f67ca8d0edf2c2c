"""Checkpoints that have their settings, and no weights yet. They refuse what the whole would."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.checkpoints import gguf
from fusewright.checkpoints.checkpoint import Shape, Stored, Weight
from fusewright.checkpoints.huggingface import Folder
from fusewright.checkpoints.mlc import MlcFolder
from fusewright.ir.dtypes import F32


class FolderPreview(Folder):
    def _find_files(self) -> list[Path]:
        return []


class MlcPreview(MlcFolder):
    def _read_index(self) -> dict[Path, list[dict[str, Any]]]:
        return {}


class GgufPreview(gguf.Gguf):
    """Of files that may end after their headers."""

    def __init__(self, path: Path):
        super().__init__(path)
        for name, entry in self._entries.items():
            gguf.require_type(name, entry)

    def _own(self, name: str, shape: Shape) -> Weight:
        """The one tensor among the settings holds RoPE's divisors, for which ones stand in."""
        ones = Stored(self.path, name, shape, F32, partial(np.ones, shape, F32))
        return Weight({"values": ones}, shape)
