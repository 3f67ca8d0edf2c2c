"""Which of the files in a folder, or in a repository on the hub, make up its model."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path, PurePosixPath

from fusewright.checkpoints import adapters, gguf, mlc, quantized
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import read_json
from fusewright.checkpoints.huggingface import WEIGHT_FILES
from fusewright.checkpoints.text import PROCESSOR_FILES
from fusewright.checkpoints.tokenizer_config import SOURCES
from fusewright.errors import Error, quoted

SETTINGS = (
    "config.json",
    "generation_config.json",
    *quantized.FILES,
    adapters.CONFIG,
    mlc.CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *PROCESSOR_FILES,
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
"""Every file that a reader opens if it is there, but for weights, their indices, and the files
that stand in for tokenizer.json."""
_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|pth?|gguf|model|jinja|index\.json)|.*-cache\.json|vocab\.json|merges\.txt"
)
_WEIGHTS = re.compile(r"(?!adapter_model)[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_COMPANION = re.compile(r"mmproj|(^|/)(\.|ggml-vocab-|imatrix[^/-]*$)|\.imatrix\.gguf$", re.I)
"""Projectors, hidden files, vocabularies and importance matrices, as they are usually named."""


def names_in(folder: Path) -> list[str]:
    """A link that leads nowhere, as an unfinished download may leave, is no file."""
    paths = *folder.glob("*"), *folder.glob("*/*.gguf")
    return [path.relative_to(folder).as_posix() for path in paths if os.path.exists(path)]


def files_of(path: Path) -> list[Path]:
    """The files that belong to the model at `path`, or would if they existed."""
    if not os.path.isdir(path):
        return gguf.shards(path)
    return [path / x for x in (*SETTINGS, *filter(_MODEL_FILE.fullmatch, names_in(path)))]


def settings_among(names: Collection[str]) -> list[str]:
    """The files to download before the weights. Of several vocabularies, only one is read."""
    vocabulary = next((files for name, files in SOURCES.items() if name in names), ())
    return [x for x in dict.fromkeys([*SETTINGS, *vocabulary]) if x in names]


def has_settings(names: Collection[str]) -> bool:
    """Whether the folder itself is the model. A set of GGUF files often has a config.json too."""
    if mlc.CONFIG in names:
        return True
    has_weights = any(map(_WEIGHTS.fullmatch, names))
    return "config.json" in names and (has_weights or not _ggufs(names))


def first_weights(place: str, folder: Path, names: Collection[str], is_quantized: bool) -> str:
    """The one file of weights that the reader would take, or their index."""
    if mlc.CONFIG in names:
        candidates = [*mlc.INDICES]
    elif chosen := read_json(folder / "config.json").get("transformers_weights"):
        candidates = [str(chosen)]
    else:
        candidates = [x for name in WEIGHT_FILES for x in (name, f"{name}.index.json")]
        others = [x for x in names if x.endswith(".safetensors") and x not in adapters.WEIGHTS]
        others = [x for x in others if "/" not in x]
        candidates += others * (len(others) == 1 and is_quantized)
    if not (found := next((x for x in candidates if x in names), None)):
        raise Error(f"{place} has no {candidates[0][:200]}, nor other weights that can be read")
    return found


def listed_shards(place: str, index: Path, names: Collection[str]) -> list[str]:
    settings = Settings(read_json(index), index)
    if index.name in mlc.INDICES:
        listed = [x.get("dataPath") for x in settings.listed("records", dict)]
    else:
        listed = [*settings.section("weight_map").values.values()]
    shards = sorted({str(PurePosixPath(str(x))) for x in listed})
    if absent := [x for x in shards if x not in names]:
        raise Error(f"{place} lacks {quoted(absent[0])}, which its {index.name} names")
    return shards


def gguf_shards(name: str) -> list[str]:
    return [x.as_posix() for x in gguf.shards(Path(name))]


def one_gguf(
    place: str, names: Collection[str], choice: str | None, is_model: Callable[[str], bool]
) -> str:
    """Picks the GGUF file that `choice` means, or the first shard of a split one.

    `is_model` may need a request, so it is asked only if several names match.
    """
    every = _ggufs(names)
    models = [x for x in every if not _COMPANION.search(x)]
    found = _matching(models, choice)
    if len(found) > 1 and len(sure := [*islice(filter(is_model, found), 2)]) < 2:
        return (sure or found)[0]
    if len(found) == 1:
        return found[0]
    hint = f"name one of {', '.join(models)}; on the hub, as in owner/name:Q4_0" if models else None
    if not found and (others := _matching(every, choice)):
        raise Error(f"{place}: {others[0]} goes with a model, and is none itself", hint=hint)
    if not every and adapters.CONFIG in names:
        hint = "put its files in a folder with those of the model that it adapts"
        raise Error(f"{place} holds an adapter, and no model", hint=hint)
    if not every:
        candidates = f"config.json, {mlc.CONFIG} or GGUF file"
        raise Error(f"{place} has no {candidates}" + f" that matches {choice!r}" * bool(choice))
    matches = f" that match {choice!r}" if choice else ""
    raise Error(f"{place} has {len(found)} GGUF files{matches}", hint=hint)


def _first_shard(name: str) -> str:
    return _SHARD.sub(r"-00001\1", name)


def _ggufs(names: Iterable[str]) -> list[str]:
    return sorted({_first_shard(x) for x in names if x.lower().endswith(".gguf")})


def _matching(names: list[str], choice: str | None) -> list[str]:
    """A choice is a file's whole name, the end of it, or its folder."""
    if not choice:
        return names
    if (whole := _first_shard(choice)) in names:
        return [whole]
    part = re.escape(whole.removesuffix(".gguf"))
    pattern = re.compile(rf"(^|[-_./]){part}(-\d+-of-\d+)?\.gguf$|^{part}/", re.I)
    return [*filter(pattern.search, names)]
