"""The disk cache. Entries are named by their content and written atomically, so none goes stale."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from fusewright.errors import Error


def folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FUSEWRIGHT_CACHE") or shared / "fusewright").absolute()


@cache
def compiler_version() -> str:
    """A digest of this package's source, so that any change to it starts afresh."""
    files = (x for x in Path(__file__).parent.rglob("*") if x.suffix in (".py", ".h", ".c"))
    return hashlib.sha256(b"".join(x.read_bytes() for x in sorted(files))).hexdigest()


def place(kind: str, content: object, suffix: str) -> Path:
    name = hashlib.sha256(repr((compiler_version(), content)).encode()).hexdigest()[:32]
    return folder() / kind / f"{name}{suffix}"


def entry(kind: str, content: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """The file for `content`, which `write` makes if it is not there yet."""
    path = place(kind, content, suffix)
    try:
        if not path.exists():
            # What is here gets loaded as code, so nobody else may write to it.
            folder().mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as partial:
                write(Path(partial, path.name))
                Path(partial, path.name).replace(path)
    except OSError as error:
        hint = "set FUSEWRIGHT_CACHE to a folder that you can write to"
        raise Error(f"cannot fill the cache at {folder()}: {error}", hint=hint) from None
    return path
