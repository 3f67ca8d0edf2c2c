"""The GGUF container: its keys, and its table of tensors."""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.config import Settings
from fusewright.errors import Error, human_bytes
from fusewright.files.bounded import opened

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The `struct` code for each of GGUF's types of number."""
STRING, ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
MAX_AXES, ALIGNMENT = 4, 32
MAX_ENTRIES = 1 << 16
"""The most keys in a file, and the most tensors."""
MAX_VALUES, MAX_HEADER = 1 << 22, 64 << 20


class Truncated(Error):
    """The file ends inside its header."""


class TensorInfo(NamedTuple):
    file: Path
    shape: Shape
    """The outermost axis comes first, which is the reverse of the file's order."""
    type: int
    start: int


class Typed(NamedTuple):
    """A key's value with GGUF's type for it, or for its entries if it is a list."""

    value: Any
    type: int


class _Reader:
    def __init__(self, data: mmap.mmap, errors: str):
        self.data, self.position, self._values, self._errors = data, 0, 0, errors
        self._end = min(len(data), MAX_HEADER)

    def _beyond(self, position: int) -> Exception:
        limit = f"its end past {human_bytes(MAX_HEADER)}, the limit of a header"
        return EOFError() if position > len(self.data) else ValueError(limit)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + count * struct.calcsize(f"<{code}")
        if self.position > self._end:
            raise self._beyond(self.position)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def strings(self, count: int = 1) -> list[str]:
        data, position, found = self.data, self.position, []
        length_at, end, errors = _LENGTH.unpack_from, self._end, self._errors
        for _ in range(count):
            start = position + 8
            position = start + length_at(data, position)[0]
            if position > end:
                raise self._beyond(position)
            found.append(data[start:position].decode("utf-8", errors))
        self.position = position
        return found

    def value(self) -> Typed:
        (kind,), count = self.numbers("I"), None
        if kind == ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind != STRING and kind not in _NUMBERS:
            raise ValueError(f"a value of the type {kind}")
        many = 1 if count is None else count
        self._values += many
        if self._values > MAX_VALUES:
            raise ValueError(f"{many:,} values, and a header's limit is {MAX_VALUES:,} in all")
        values = self.strings(many) if kind == STRING else list(self.numbers(_NUMBERS[kind], many))
        return Typed(values[0] if count is None else values, kind)


def read(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """Parses a header into the metadata and the table of tensors. No tensor's data is read."""
    keys, tensors = _parsed(path, "replace")
    return {name: x.value for name, x in keys.items()}, tensors


def typed_keys(path: Path) -> dict[str, Typed]:
    """The keys with all that a copy of them needs. Bytes that are no UTF-8 become surrogates."""
    return _parsed(path, "surrogateescape")[0]


def number_size(kind: int) -> int:
    return struct.calcsize(f"<{_NUMBERS[kind]}")


def _parsed(path: Path, errors: str) -> tuple[dict[str, Typed], dict[str, TensorInfo]]:
    keys: dict[str, Typed] = {}
    tensors: dict[str, TensorInfo] = {}
    place = "its header"
    try:
        with opened(path) as file:
            if file.read(4) != b"GGUF":
                hint = "name a .gguf file, or a model's folder"
                raise Error(f"{path} is no GGUF file", hint=hint)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                reader = _Reader(data, errors)
                (_, version), (count, key_count) = reader.numbers("I", 2), reader.numbers("Q", 2)
                if version not in (2, 3):
                    raise Error(f"{path} has GGUF version {version}, not little-endian 2 or 3")
                if (most := max(count, key_count)) > MAX_ENTRIES:
                    raise ValueError(f"{most:,} keys or tensors, and the limit is {MAX_ENTRIES:,}")
                for _ in range(key_count):
                    (name,) = reader.strings()
                    place = f"the key {name[:100]}"
                    if name in keys:
                        raise ValueError("a second value")
                    keys[name] = reader.value()
                for _ in range(count):
                    (name,) = reader.strings()
                    place = f"the entry of the tensor {name[:100]}"
                    if name in tensors:
                        raise ValueError("the name of an earlier one")
                    if (rank := reader.numbers("I")[0]) > MAX_AXES:
                        raise ValueError(f"{rank} axes")
                    shape = reader.numbers("Q", rank)[::-1]
                    (kind,), (start,) = reader.numbers("I"), reader.numbers("Q")
                    tensors[name] = TensorInfo(path, shape, kind, start)
    except (EOFError, struct.error):
        raise Truncated(f"{path} ends in or after {place}", hint="download it again") from None
    except ValueError as error:
        raise Error(f"{path} is damaged: {place} has {error}") from None
    stated = Settings({name: x.value for name, x in keys.items()}, path)
    alignment = stated.count("general.alignment", ALIGNMENT, limit=1 << 64)
    first = -(-reader.position // alignment) * alignment
    return keys, {name: x._replace(start=first + x.start) for name, x in tensors.items()}
