"""What a report calls a model: its name, and the format of its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.formats.mixes import Quantization


def title(path: Path, formats: Iterable[str]) -> str:
    """Such as "Qwen/Qwen3-0.6B (q4f16_0)". It names no folder above the model's own."""
    path = Path(os.path.abspath(path))
    name, listed = path.name, ", ".join(sorted(formats))
    for folder, below in pairwise(path.parts):
        if folder.startswith("models--") and below == "snapshots":  # The hub's cache.
            repository = folder.removeprefix("models--").replace("--", "/")
            name = repository if path.parent.name == below else f"{repository}/{name}"
    return f"{name} ({listed})" if listed else name


def formats_of(checkpoint: Checkpoint, chosen: Quantization | None) -> Iterable[str]:
    """The names that a title gives for the format of the weights."""
    if chosen or checkpoint.formats:
        return [chosen.name] if chosen else checkpoint.formats
    if isinstance(checkpoint, HuggingFaceFolder) and checkpoint.method:
        return [checkpoint.method.name]
    stated = map(checkpoint.config.values.get, ("dtype", "torch_dtype"))
    return [next((x for x in stated if isinstance(x, str)), "unquantized")]
