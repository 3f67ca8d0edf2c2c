"""Writing files and folders so that they appear whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusewright.errors import Error
from fusewright.files.partial import sweep, workplace
from fusewright.paths import require_expendable

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_replaceable(path: Path) -> Path:
    """Raises the errors of `replacing` that can be foreseen. It gives the path without links."""
    require_expendable(path)
    if not os.path.isdir((real := Path(os.path.realpath(path))).parent):
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    if os.path.exists(path) and not (os.path.isfile(real) or os.path.isdir(real)):
        raise Error(f"cannot write {path}: it is neither a file nor a folder")
    if os.path.isfile(real) and not os.access(real, os.W_OK):
        raise Error(f"cannot write {path}: it is read-only")
    return real


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, at which the caller makes a file or a folder.

    If the block ends without an error, what was made is flushed to disk and takes the place of
    `path` in one step. Otherwise it is removed, and `path` stays as it was. What a killed
    process leaves is removed by the next write into that folder.
    """
    real = require_replaceable(path)
    try:
        sweep(real.parent)
        # The inner folder's removal also copes with read-only folders in it.
        with workplace(real.parent) as place, tempfile.TemporaryDirectory(dir=place) as folder:
            yield (partial := Path(folder, "new"))
            for each in (*partial.glob("*"), partial) if partial.is_dir() else [partial]:
                _flush(each)
            if real.exists() and real.is_dir() == partial.is_dir():
                shutil.copymode(real, partial)
            if partial.is_dir() and real.is_dir():
                _exchange(partial, real)
            else:
                partial.replace(real)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def _flush(path: Path) -> None:
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            os.fsync(file)


def _exchange(new: Path, old: Path) -> None:
    """Swaps two folders, since a rename replaces only an empty one. Only Linux does it at once."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and not swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        return
    aside = old.rename(new.with_name("old"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
