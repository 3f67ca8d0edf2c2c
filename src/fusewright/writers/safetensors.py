"""Writes safetensors in shards, an array at a time. The library would want a shard in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.tensor_files import WEIGHT_TYPES
from fusewright.ir.dtypes import Array, DType

MAX_SHARD = 5 * 10**9
_TYPE_NAMES = {dtype: name for name, dtype in WEIGHT_TYPES.items()}


class Entry(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shards:
    """The layout of some files. The arrays of one of the `bundles` are in one file."""

    def __init__(self, bundles: Sequence[Mapping[str, Entry]]):
        tables, filled = [dict[str, Entry]()], 0
        for bundle in bundles:
            count = sum(x.nbytes for x in bundle.values())
            if filled and filled + count > MAX_SHARD:
                tables, filled = [*tables, {}], 0
            tables[-1].update(bundle)
            filled += count
        suffix = f"-{{:05}}-of-{len(tables):05}" if len(tables) > 1 else ""
        self._tables = {f"model{suffix.format(i)}.safetensors": x for i, x in enumerate(tables, 1)}
        self._nbytes = sum(x.nbytes for table in tables for x in table.values())

    @property
    def size(self) -> int:
        headers = sum(len(_header(x)[0]) for x in self._tables.values())
        return headers + self._nbytes + len(self._index())

    def write(self, folder: Path, arrays: Iterator[Array]) -> None:
        """`arrays` gives the entries in their order."""
        for name, table in self._tables.items():
            header, starts = _header(table)
            with (folder / name).open("wb") as file:
                file.write(header)
                for tensor in table:
                    file.seek(len(header) + starts[tensor])
                    file.write(next(arrays).reshape(-1).view("uint8").data)
        if index := self._index():
            (folder / "model.safetensors.index.json").write_bytes(index)

    def _index(self) -> bytes:
        places = {tensor: name for name, table in self._tables.items() for tensor in table}
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": places}
        return json.dumps(index, indent=2).encode() if len(self._tables) > 1 else b""


def _header(table: Mapping[str, Entry]) -> tuple[bytes, dict[str, int]]:
    """With each array's offset. The widest types come first, which aligns all with no gaps."""
    listed: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, x in sorted(table.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + x.nbytes
        kind = _TYPE_NAMES[x.dtype]
        listed[name] = {"dtype": kind, "shape": x.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(listed, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts
