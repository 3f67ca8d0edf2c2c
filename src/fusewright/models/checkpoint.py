"""Finding a checkpoint by hub name or folder, and reading its settings and tensors."""

from __future__ import annotations

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from fusewright import progress
from fusewright.errors import Error
from fusewright.ir.dtypes import Array

INDEX = "model.safetensors.index.json"
FILES = ["*config.json", "tokenizer.json", INDEX, "model*.safetensors"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(value, dict):
        raise Error(f"{path} must hold a JSON object")
    return value


class Checkpoint:
    def __init__(self, folder: Path):
        self.folder, self.config_path = folder, folder / "config.json"
        if not self.config_path.exists():
            hint = "name a folder with config.json and model.safetensors"
            raise Error(f"{folder} has no config.json", hint=hint)
        self.config = read_json(self.config_path)

    @cached_property
    def files(self) -> list[Path]:
        names = ["model.safetensors"]
        if (self.folder / INDEX).exists():
            shards = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(shards, dict):
                raise Error(f"{self.folder / INDEX} has no weight_map")
            names = sorted({Path(str(name)).name for name in shards.values()})
        for name in names:
            if not (self.folder / name).is_file():
                raise Error(f"{self.folder} has no {name}", hint="save the model as safetensors")
        return [self.folder / name for name in names]

    @property
    def identity(self) -> object:
        """Changes whenever the model does, without reading its weights."""
        stats = ((str(path.resolve()), path.stat()) for path in self.files)
        return self.config, [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats]

    @cached_property
    def _homes(self) -> dict[str, Path]:
        return {name: path for path in self.files for name in self._open(path).keys()}  # noqa: SIM118

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise Error(f"cannot read {path}: {error}", hint="download or save it again") from None

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self:
            raise Error(f"{self.folder} lacks the tensor {name}, which config.json calls for")
        file = self._open(self._homes[name])
        kind, found = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
        if found != shape or kind not in ("F16", "BF16", "F32"):
            wanted = f"config.json calls for F16, BF16 or F32 {list(shape)}"
            raise Error(f"{self._homes[name]}: {name} is {kind} {list(found)}, but {wanted}")
        array: Array = file.get_tensor(name)
        return array

    @cached_property
    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        if not path.exists():
            hint = "save the model's tokenizer there; model.logits works without one"
            raise Error(f"{self.folder} has no tokenizer.json", hint=hint)
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"cannot read {path}: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        path = self.folder / "generation_config.json"
        settings = {**self.config, **(read_json(path) if path.exists() else {})}
        ends = settings.get("eos_token_id")
        return frozenset(
            x for x in (ends if isinstance(ends, list) else [ends]) if isinstance(x, int)
        )


def find(model: str | os.PathLike[str]) -> Checkpoint:
    """A folder, or a model on the Hugging Face hub, which is downloaded if it is not here."""
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise Error(f"the model must be a hub name or a folder, but got {model!r}")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return Checkpoint(path)
    if os.path.exists(path):
        raise Error(f"{path} is a file", hint="name the folder that holds it and its config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise Error(
            f"there is no folder {path}", hint="name a folder, or a hub model as owner/name"
        )
    return _downloaded(model) or _download(model)


def _downloaded(name: str) -> Checkpoint | None:
    """A whole earlier download, found with no request to the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "tokenizer.json")
        checkpoint = Checkpoint(Path(found).parent) if isinstance(found, str) else None
        return checkpoint if checkpoint and checkpoint.files else None
    except (Error, ValueError):
        return None


def _download(name: str) -> Checkpoint:
    from huggingface_hub import snapshot_download

    try:
        with progress.stage(f"Downloading {name}"):
            folder = snapshot_download(name, allow_patterns=FILES)
    except Exception as error:  # Its errors, and those of its HTTP client, share no base.
        cause = str(error).strip().partition("\n")[0][:160]
        hint = "check the name and the network; a gated model needs `hf auth login`"
        raise Error(
            f"{name!r} is no folder, and the hub did not give it: {cause}", hint=hint
        ) from None
    return Checkpoint(Path(folder))
