"""Finding and making entries.

A file's name is a digest of what it was made from, then a seal over that digest and its own bytes.
So none goes stale, and one that is damaged or stands in another's place is noticed and made again.
"""

from __future__ import annotations

import hashlib
import os
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias, TypeVar

from fusewright.cache import upkeep
from fusewright.cache.folders import folder, make_private, require_private, spare
from fusewright.errors import Error, human_bytes
from fusewright.files.partial import sweep, workplace
from fusewright.shortage import shortage_reported

T = TypeVar("T")
Writer: TypeAlias = Callable[[Path], object]

ALWAYS_CHECKED = 64 << 20
"""A larger file is checked once, and again whenever it has changed."""
_HINT = "set FUSEWRIGHT_CACHE to a folder of your own that has room, and may hold programs"


def entry(kind: str, content: object, suffix: str, write: Writer, read: Callable[[Path], T]) -> T:
    """Gives `read(file)` for the entry whose key is `content`. On a miss, `write` makes the file.

    The file may be gone once `read` returns. If either raises an OSError, both are tried again in
    the spare folder.
    """
    usual, other = _slots(kind, content)
    try:
        # The spare comes first if it has the entry, or a full disk would cost a repack each time.
        with shortage_reported():
            return (other if other.find() else usual).get(suffix, write, read)
    except OSError as error:
        problem = f"cannot use the cache at {folder()}: {_cause(error)}"
    try:
        with shortage_reported():
            found = other.get(suffix, write, read)
    except Error:
        raise
    except OSError as error:
        raise Error(f"{problem}; nor the one at {spare()}: {_cause(error)}", hint=_HINT) from None
    _warn(f"{problem}; using {spare()}\nhint: {_HINT}")
    return found


def contents(kind: str, content: object, suffix: str, write: Writer) -> bytes:
    return entry(kind, content, suffix, write, Path.read_bytes)


def holds(kind: str, content: object) -> bool:
    return any(slot.find() for slot in _slots(kind, content))


def mark(kind: str, content: object) -> None:
    """Makes an empty entry, which only `holds` asks for. A failure is not worth a warning."""
    with suppress(OSError):
        _slots(kind, content)[0].get("", Path.touch, Path.stat)


@cache
def compiler_version() -> str:
    """A digest of this package's source, so that any change to it starts afresh."""
    digest = hashlib.sha256()
    # Every start waits for this, and pathlib would make it take three times as long.
    for place, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted({*folders} - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith((".py", ".h", ".c"))):
            with open(f"{place}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def _slots(kind: str, content: object) -> tuple[_Slot, _Slot]:
    """The entry's slots in the usual folder and in the spare, whose key names the usual one."""

    def slot(root: Path, text: str) -> _Slot:
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        return _Slot((root, root / kind, root / kind / key[:2]), f"fw-{key}-")

    usual = slot(folder(), repr((compiler_version(), kind, content)))
    return usual, slot(spare(), repr(usual))


class _Slot(NamedTuple):
    """The place of one entry. Processes that make it at once do not wait for each other."""

    folders: tuple[Path, Path, Path]
    prefix: str

    def get(self, suffix: str, write: Writer, read: Callable[[Path], T]) -> T:
        if path := self.find():
            try:
                return read(path)
            except OSError:
                if path.exists():
                    raise
        root, most = self.folders[0], upkeep.limit()
        make_private(*self.folders)
        sweep(root)
        with workplace(root) as place:
            write(path := place / f"new{suffix}")
            found, size = read(path), path.stat().st_size
            if max(size, upkeep.SMALLEST) > most:
                if most:
                    problem = f"the cache keeps nothing above its limit of {human_bytes(most)}"
                    _warn(f"{problem}\nhint: raise FUSEWRIGHT_CACHE_LIMIT")
            elif not self.find():
                with suppress(OSError):  # The caller has what it came for.
                    upkeep.make_room(root, size)
                    self._keep(path)
            return found

    def find(self) -> Path | None:
        with suppress(OSError):
            require_private(*self.folders)
            for name in os.listdir(self.folders[-1]):
                if name.startswith(self.prefix) and not name.endswith(".checked"):
                    with suppress(OSError):
                        if self._is_whole(path := self.folders[-1] / name):
                            return path
                        path.unlink()
        return None

    def _is_whole(self, path: Path) -> bool:
        """Checks the file's seal, and records the time of this use for eviction."""
        with path.open("rb") as file:
            status, note = os.fstat(file.fileno()), path.with_suffix(".checked")
            if status.st_uid != os.geteuid():  # It dates from when others could write here.
                return False
            is_large = status.st_size > ALWAYS_CHECKED
            is_known = is_large and note.is_file() and note.read_bytes() == file_version(status)
            if not is_known and self._name(file) != path.stem:
                return False
        with suppress(OSError):  # A read-only cache still serves.
            if is_large and not is_known:
                note.write_bytes(file_version(status))
            os.utime(note if is_large else path)
        return True

    def _keep(self, made: Path) -> None:
        """Renames a new file into the cache. A large one gets a note that it is checked."""
        made.chmod(0o600)
        with made.open("rb") as file:
            path = self.folders[-1] / (self._name(file) + made.suffix)
            if is_large := file.tell() > ALWAYS_CHECKED:
                os.fsync(file)  # Or else the note could survive a power cut, and the data not.
            make_private(*self.folders)
            made.replace(path)
            if is_large:
                path.with_suffix(".checked").write_bytes(file_version(os.fstat(file.fileno())))

    def _name(self, file: BinaryIO) -> str:
        total = 0
        for block in iter(partial(file.read, 1 << 18), b""):
            total = zlib.crc32(block, total)
        seal = hashlib.sha256(f"{self.prefix}{file.tell()} {total}".encode())
        return self.prefix + seal.hexdigest()[:16]


def file_version(status: os.stat_result) -> bytes:
    """This changes with any write, because no program can set a file's ctime back."""
    return b"%d %d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _cause(error: OSError) -> str:
    if isinstance(error, Error):
        return error.problem.splitlines()[0]
    # The names of our own files change with each try, and would make each warning a new one.
    name, cause = error.filename, error.strerror or str(error)
    is_ours = any(Path(str(name)).is_relative_to(root) for root in (folder(), spare()))
    return f"{name}: {cause}" if name and not is_ours else cause


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
