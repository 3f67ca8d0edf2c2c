"""From a path or a hub name to a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from fusewright import paths
from fusewright.checkpoints import adapters, gguf, gguf_file, hub_names, layout, mlc
from fusewright.checkpoints.checkpoint import Checkpoint
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.checkpoints.previews import GgufPreview, HuggingFacePreview, MlcPreview
from fusewright.errors import Error, SourceWarning, held_warnings, warn

if TYPE_CHECKING:
    from fusewright.checkpoints.hub import Snapshot

Vet: TypeAlias = Callable[[Checkpoint], object]
"""Raises an error if a model is of no use. It sees settings and a tokenizer, but no weights."""


def find(
    model: str | os.PathLike[str], revision: str | None = None, vet: Vet = lambda _: None
) -> Checkpoint:
    """A GGUF file, a folder, or `owner/name` on the hub, where `:Q4_0` picks a GGUF file."""
    place = located(model, revision)
    checkpoint = _local(place) if isinstance(place, Path) else _from_hub(place, vet)
    paths.protect(*checkpoint.files, *layout.files_of(checkpoint.path))
    return checkpoint


def located(model: str | os.PathLike[str], revision: str | None = None) -> Path | hub_names.HubName:
    """A path that exists, or a name on the hub, which is not looked up."""
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise Error(f"the model must be a hub name, a folder or a file, but got {model!r}")
    if os.path.exists(path := Path(os.path.expanduser(model))):
        require_no_revision(path, revision)
        return path.absolute()
    if name := isinstance(model, str) and hub_names.parsed(model, revision):
        return name
    raise hub_names.no_such_model(path)


def require_no_revision(path: object, revision: str | None) -> None:
    if revision is not None:
        raise Error(f"revision is only for a model on the hub, and {path} is on this machine")


def _local(path: Path) -> Checkpoint:
    if not path.is_dir():
        return gguf.Gguf(path)
    if layout.has_settings(names := layout.names_in(path)):
        return mlc.MlcFolder(path) if mlc.CONFIG in names else HuggingFaceFolder(path)
    return gguf.Gguf(path / layout.one_gguf(str(path), names, None, lambda x: _is_model(path / x)))


def _is_model(path: Path) -> bool:
    """Whether a GGUF file may hold a model. A damaged one may, but a git-lfs pointer does not."""
    try:
        return not gguf.other_purpose(*gguf_file.read(path))
    except Error:
        with suppress(OSError):
            return path.stat().st_size >= paths.MAX_POINTER
        return True


def _from_hub(name: hub_names.HubName, vet: Vet) -> Checkpoint:
    """Opens a model from the hub's cache, and downloads what is missing.

    A complete earlier download needs no request, unless a branch or a tag is asked for. A snapshot
    that another program made stays on its commit if it seems complete. If the hub cannot be
    reached, whatever is here is used.
    """
    from fusewright.checkpoints import hub  # Only the hub needs an HTTP client.
    from fusewright.checkpoints.hub_requests import HubError

    earlier = hub.downloaded(name)
    if earlier and earlier.is_listed and name.is_pinned:
        with suppress(Error):
            return _fetch_and_open(earlier, lambda _: None)
    try:
        is_whole = earlier and _seems_whole(earlier, vet)
        download = hub.completing(earlier) if earlier and is_whole else hub.latest(name)
    except HubError as failure:
        if not earlier:
            raise
        return _without_hub(earlier, failure)
    checkpoint = None
    try:
        checkpoint = _fetch_and_open(download, vet)
        return checkpoint
    finally:
        if download.folder.is_dir():
            download.remember(is_whole=checkpoint is not None)


def _seems_whole(snapshot: Snapshot, vet: Vet) -> bool:
    with suppress(Error), held_warnings():
        return not _may_be_partial(snapshot, _fetch_and_open(snapshot, vet))
    return False


def _may_be_partial(snapshot: Snapshot, checkpoint: Checkpoint) -> bool:
    """Without the repository's list, a missing tokenizer_config.json may be one never fetched."""
    is_folder = isinstance(checkpoint, HuggingFaceFolder) and not snapshot.is_listed
    return is_folder and not (checkpoint.path / "tokenizer_config.json").exists()


def _without_hub(snapshot: Snapshot, failure: Error) -> Checkpoint:
    """Opens what is here, or else an earlier commit of `main`, after the hub has failed."""
    try:
        checkpoint = _fetch_and_open(snapshot, lambda _: None)
    except Error as error:
        for former in snapshot.predecessors():
            with suppress(Error):
                return _fetch_and_open(former, lambda _: None)
        raise Error(f"{error}\nand {failure}") from None
    if _may_be_partial(snapshot, checkpoint):
        problem = f"the download of {snapshot.name.repository} has no tokenizer_config.json"
        warn(SourceWarning(f"{problem}, and may be partial; {failure.problem}"))
    return checkpoint


def _fetch_and_open(snapshot: Snapshot, vet: Vet) -> Checkpoint:
    choice = PurePosixPath(snapshot.name.choice or "")
    # The address of any file of a folder's model stands for that model.
    is_file = str(choice) in snapshot.names and choice.suffix.lower() != ".gguf"
    inner = choice.parent if is_file else choice
    prefix = f"{inner}/" if inner.parts else ""
    names = [x.removeprefix(prefix) for x in snapshot.names if x.startswith(prefix)]
    with held_warnings():  # The whole checkpoint gives them again.
        if layout.has_settings(names):
            path = _fetch_folder(snapshot, prefix, names, vet)
        else:
            path = _fetch_gguf(snapshot, str(inner) if inner.parts else None, vet)
    if not path.is_dir():
        return gguf.Gguf(path)
    return mlc.MlcFolder(path) if mlc.CONFIG in names else HuggingFaceFolder(path)


def _fetch_folder(snapshot: Snapshot, prefix: str, names: list[str], vet: Vet) -> Path:
    """Fetches the settings, vets them, and only then fetches the weights."""
    folder, place = snapshot.folder / prefix, f"{snapshot.name.repository}/{prefix}".rstrip("/")
    adapter = [x for x in adapters.WEIGHTS if x in names and adapters.CONFIG in names][:1]
    snapshot.fetch([prefix + x for x in (*layout.settings_among(names), *adapter)])
    vet(preview := MlcPreview(folder) if mlc.CONFIG in names else HuggingFacePreview(folder))
    weights = [first := layout.first_weights(place, folder, names, preview.is_quantized)]
    if first.startswith("pytorch_model") and not find_spec("torch"):
        raise Error(f"reading {place}'s {first} needs torch", hint="pip install torch")
    if first.endswith(".json"):
        snapshot.fetch([prefix + first])
        weights = layout.listed_shards(place, folder / first, names)
    snapshot.fetch([prefix + x for x in weights])
    return folder


def _fetch_gguf(snapshot: Snapshot, choice: str | None, vet: Vet) -> Path:
    place, is_model = snapshot.name.repository, partial(_holds_model, snapshot)
    shards = layout.gguf_shards(layout.one_gguf(place, snapshot.names, choice, is_model))
    if absent := [x for x in shards if x not in snapshot.names]:
        raise Error(f"{place} lacks {absent[0]}, which is one of {len(shards)} shards")
    if snapshot.absent(shards):
        with snapshot.headers(shards) as folder:
            if folder:
                vet(GgufPreview(folder / shards[0]))
        snapshot.fetch(shards)
    return snapshot.folder / shards[0]


def _holds_model(snapshot: Snapshot, name: str) -> bool:
    """Reads a GGUF header. A file that is no model leaves the list, so no later load asks again."""
    with snapshot.headers([name]) as folder:
        if not folder or _is_model(folder / name):
            return True
    snapshot.names = [x for x in snapshot.names if x != name]
    return False
