"""Listing the cache, and evicting the least recently used entries to keep it within its limit.

Eviction is safe at any time, because a process keeps what it has mapped or loaded.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

from fusewright.concurrency import Lock
from fusewright.errors import Error
from fusewright.files.partial import sweep

DEFAULT_LIMIT = "32G"
SMALLEST = 4096
"""What an empty file counts for, so that there cannot be any number of them."""
_SHELF = "[0-9a-f]" * 2
_OURS = re.compile(r"(fw-[0-9a-f]{32}-[0-9a-f]{16})(\.\w+)?")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])i?)?b?")

_allowance: dict[tuple[Path, int], int] = {}
"""By folder and limit, the bytes that this process may add before it counts them all again."""
_lock = Lock()


class CacheEntry(NamedTuple):
    used: float
    kind: str
    size: int
    files: list[str]


def limit() -> int:
    text = os.environ.get("FUSEWRIGHT_CACHE_LIMIT") or DEFAULT_LIMIT
    if not (size := _SIZE.fullmatch(text.strip().lower())):
        raise Error(f"FUSEWRIGHT_CACHE_LIMIT must be a size such as 500M or 20G, but is {text!r}")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def inventory(root: Path) -> list[CacheEntry]:
    """Every entry, with the least recently used first."""
    shelves = glob(f"*/{_SHELF}/", root_dir=root)  # Path.glob fails if a folder goes meanwhile.
    return sorted(x for shelf in shelves for x in _on(root / shelf))


def _on(shelf: Path) -> Iterator[CacheEntry]:
    groups: dict[str, dict[str, os.stat_result]] = defaultdict(dict)
    with suppress(OSError):
        for file in list(os.scandir(shelf)):
            if (name := _OURS.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    groups[name[1]][file.path] = status
    for files in groups.values():
        size = max(sum(x.st_size for x in files.values()), SMALLEST)
        yield CacheEntry(max(x.st_mtime for x in files.values()), shelf.parent.name, size, [*files])


def make_room(root: Path, added: int) -> None:
    """Evicts entries until `added` more bytes fit.

    Listing the cache is slow, so a process lists it again only after it has filled a sixteenth of
    the room that it saw. The rest is left for other processes that are adding entries too.
    """
    most, added = limit(), max(added, SMALLEST)
    with _lock:
        left = _allowance.get((root, most), 0) - added
        if left < 0:
            stored = inventory(root)
            total = added + sum(x.size for x in stored)
            # Going well below the limit spares the next entries another listing.
            goal = total if total <= most else most - min(most // 8, (most - added) // 2)
            for each in stored:
                if total > goal:
                    _remove(each)
                    total -= each.size
            left = (most - total) // 16
        _allowance[root, most] = left


def clear(root: Path) -> list[CacheEntry]:
    """Removes and gives all entries. Other files stay, and so do entries in the making."""
    sweep(root)
    for each in (stored := inventory(root)):
        _remove(each)
    return stored


def _remove(stored: CacheEntry) -> None:
    for file in stored.files:
        Path(file).unlink(missing_ok=True)
