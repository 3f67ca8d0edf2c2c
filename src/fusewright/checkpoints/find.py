"""From a path or a hub name to a checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from fusewright import progress
from fusewright.checkpoints import mlc
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.gguf import Gguf
from fusewright.checkpoints.huggingface import Folder
from fusewright.errors import Error

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}(?:/[\w.-]{1,96})?)(?:[:/]([\w./-]+))?")
_SETTINGS = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
_WEIGHTS = (
    ["params_shard_*.bin", *mlc.INDICES],
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["*.safetensors"],
)
"""The first of these that a hub model has is downloaded."""


def find(model: str | os.PathLike[str]) -> Checkpoint:
    """A GGUF file, a folder, or `owner/name` on the hub, where `:Q4_0` picks a GGUF file."""
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise Error(f"the model must be a hub name, a folder or a file, but got {model!r}")
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        return _opened(path) if path.is_dir() else Gguf(path)
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not name or name[1].lower().endswith(".gguf"):
        hint = "name a folder, a GGUF file, or a hub model as owner/name"
        raise Error(f"there is no file or folder {str(path)[:200]}", hint=hint)
    return _downloaded(name[1], name[2]) or _opened(_download(name[1], name[2]), name[2])


def _opened(folder: Path, choice: str | None = None) -> Checkpoint:
    if not choice and (folder / mlc.CONFIG).exists():
        return mlc.MlcFolder(folder)
    paths = *folder.glob("*"), *folder.glob("*/*.gguf")
    names = [path.relative_to(folder).as_posix() for path in paths]
    if not choice and "config.json" in names and (_weights(names) or not _ggufs(names, None)):
        return Folder(folder)
    return Gguf(folder / _one_gguf(str(folder), names, choice))


def _weights(names: Sequence[str]) -> list[str]:
    matches = (
        [x for x in names if "/" not in x and any(fnmatch(x, each) for each in kind)]
        for kind in _WEIGHTS
    )
    return next(filter(None, matches), [])


def _ggufs(names: Sequence[str], choice: str | None) -> list[str]:
    """The first shard stands for a file that is split."""
    pattern = r"\.gguf$"
    if choice:
        pattern = rf"(^|[-_./]){re.escape(choice.removesuffix('.gguf'))}(-\d+-of-\d+)?{pattern}"
    found = (name for name in names if re.search(pattern, name, re.IGNORECASE))
    return sorted(name for name in found if not re.search(r"-(?!00001)\d{5}-of-", name))


def _one_gguf(place: str, names: Sequence[str], choice: str | None) -> str:
    if len(found := _ggufs(names, choice)) == 1:
        return found[0]
    if not (every := _ggufs(names, None)):
        wanted = "GGUF file" if choice else f"config.json, {mlc.CONFIG} or GGUF file"
        raise Error(f"{place} has no {wanted}")
    problem = f"{place} has {len(found)} GGUF files" + (f" that match {choice!r}" if choice else "")
    raise Error(problem, hint=f"name one of {', '.join(every)}; on the hub, as in owner/name:Q4_0")


def _downloaded(name: str, choice: str | None) -> Checkpoint | None:
    """A whole earlier download, found with no request to the hub."""
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    try:
        checkpoint = _opened(home / "snapshots" / (home / "refs" / "main").read_text(), choice)
    except (Error, OSError):
        return None
    # With no choice, the one GGUF file here may be only one of the hub's.
    if isinstance(checkpoint, Gguf):
        return checkpoint if choice and checkpoint.is_whole else None
    return checkpoint if (checkpoint.path / "tokenizer.json").exists() else None


def _download(name: str, choice: str | None) -> Path:
    from huggingface_hub import model_info, snapshot_download

    try:
        with progress.stage(f"Downloading {name}"):
            names = [file.rfilename for file in model_info(name).siblings or ()]
            wanted = [*_SETTINGS, *_weights(names)]
            if choice or not _weights(names):
                wanted = [re.sub(r"-00001-of-", "-*-of-", _one_gguf(name, names, choice))]
            return Path(snapshot_download(name, allow_patterns=wanted))
    except Error:
        raise
    except Exception as error:  # Its errors, and those of its HTTP client, share no base.
        cause = str(error).strip().partition("\n")[0][:160]
        hint = "check the name and the network; a gated model needs `hf auth login`"
        problem = f"{name!r} is no folder, and the hub did not give it: {cause}"
        raise Error(problem, hint=hint) from None
