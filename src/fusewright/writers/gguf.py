"""Writes a model as one GGUF file, with the `gguf` package."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusewright.checkpoints import gguf_file
from fusewright.checkpoints.checkpoint import Checkpoint, StoredArray
from fusewright.checkpoints.gguf import RESCALED, Gguf
from fusewright.checkpoints.gguf_file import ALIGNMENT, ARRAY, STRING, Typed
from fusewright.checkpoints.gguf_types import FORMATS
from fusewright.concurrency import cached_property
from fusewright.errors import Error, unknown
from fusewright.formats import BUILT_IN
from fusewright.formats.define import Format
from fusewright.ir.dtypes import F16, F32, Array, DType
from fusewright.writers.casting import block_shape, cast, checked_blocks
from fusewright.writers.gguf_conversion import FLOAT_TYPES, ConvertedGguf
from fusewright.writers.gguf_tensors import is_float32
from fusewright.writers.source import network_of

_UINT32, _INT32, _FLOAT32, _BOOL = 4, 5, 6, 7
_BLOCK_TYPES = {name: kind for kind, name in FORMATS.items()}
_FILE_TYPE, _VERSION = "general.file_type", "general.quantization_version"
_STALE = "quantize.", "split.", "general.alignment", _FILE_TYPE, _VERSION, RESCALED
"""The starts of the source's keys that describe its own file."""
_SHORT_NAMES = {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}
_MAX_HALF = 2.0**12
"""A float32 matrix stays so above this. It leaves room in float16 for a quantizer's scales."""


class _Entry(NamedTuple):
    type: int
    nbytes: int
    dtype: DType | None
    """None for blocks."""


class GgufOutput:
    """An `Output`. `kind` is llama.cpp's name for the mix, and may be set until `write`."""

    def __init__(self, source: Checkpoint, kind: str, is_rescaled: bool):
        network = network_of(source)
        self.kind, self.is_rescaled = kind, is_rescaled or source.is_rescaled
        self.checkpoint: Checkpoint = source
        self.tensors: Mapping[str, StoredArray]
        if isinstance(source, Gguf):
            self.tensors, keys = source.float_tensors(), gguf_file.typed_keys(source.files[0])
        else:
            self.checkpoint = made = ConvertedGguf(source, network)
            self.tensors, keys = made.tensors, {name: _typed(x) for name, x in made.keys.items()}
        # The package cannot write an empty list.
        kept = (x for x in keys if not x.startswith(_STALE) and keys[x].value != [])
        self._carried = {name: _encoded(keys[name]) for name in kept}
        self._float_types: dict[str, DType] = {}

    def may_quantize(self, name: str) -> bool:
        return not is_float32(name, self.tensors[name].shape) and "per_layer_model_proj" not in name

    def size(self, formats: Mapping[str, Format]) -> int:
        table = sum(len(name.encode()) + 24 + 8 * len(x.shape) for name, x in self.tensors.items())
        header = 24 + self._carried_size + _keys_size(self._own_keys(0)) + table
        return _aligned(header) + sum(_aligned(x.nbytes) for x in self._entries(formats).values())

    def write(
        self, path: Path, formats: Mapping[str, Format], read: Callable[[str], Array]
    ) -> None:
        import gguf

        keys, entries = self._carried | self._own_keys(self._file_type()), self._entries(formats)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture").value.decode())
        for name, (value, kind) in keys.items():
            kinds: Any = (ARRAY, kind) if isinstance(value, list) else (kind,)
            writer.add_key_value(name, value, *map(gguf.GGUFValueType, kinds))
        for name, entry in entries.items():
            stated: Any = entry.type
            writer.add_tensor_info(name, self.tensors[name].shape, F32, entry.nbytes, stated)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, stored in self.tensors.items():
                if (dtype := entries[name].dtype) is None:
                    writer.write_tensor_data(checked_blocks(stored, formats[name], read(name)))
                else:
                    writer.write_tensor_data(cast(stored, read(name), dtype))
        finally:
            writer.close()

    def _file_type(self) -> int:
        import gguf

        known = {x.name.partition("_")[2]: x.value for x in gguf.LlamaFileType if "_" in x.name}
        if (kind := _SHORT_NAMES.get(self.kind.upper(), self.kind.upper())) not in known:
            raise unknown("GGUF type", self.kind, known)
        return int(known[kind])

    def _own_keys(self, file_type: int) -> dict[str, Typed]:
        keys = {_FILE_TYPE: file_type, _VERSION: 2} | ({RESCALED: True} if self.is_rescaled else {})
        return {name: _typed(x) for name, x in keys.items()}

    @cached_property
    def _carried_size(self) -> int:
        return _keys_size(self._carried)

    def _entries(self, formats: Mapping[str, Format]) -> dict[str, _Entry]:
        entries = {}
        for name, stored in self.tensors.items():
            if not (format := formats.get(name)):
                dtype = self._float_type(name)
                nbytes = math.prod(stored.shape) * dtype.itemsize
                entries[name] = _Entry(FLOAT_TYPES[dtype], nbytes, dtype)
            elif format.name in _BLOCK_TYPES and format in BUILT_IN.values():
                nbytes = math.prod(block_shape(stored, format))
                entries[name] = _Entry(_BLOCK_TYPES[format.name], nbytes, None)
            else:
                raise Error(f"GGUF has no type for the format {format.name}")
        return entries

    def _float_type(self, name: str) -> DType:
        stored = self.tensors[name]
        if stored.dtype != F32 or is_float32(name, stored.shape):
            return stored.dtype
        if name not in self._float_types:
            values = np.asarray(stored)
            fits = max(values.max(initial=0), -values.min(initial=0)) < _MAX_HALF
            self._float_types[name] = F16 if fits else F32
        return self._float_types[name]


def _typed(value: Any) -> Typed:
    """With the type that llama.cpp expects of such a value."""
    first = next(iter(value), "") if isinstance(value, list) else value
    integer = _INT32 if isinstance(value, list) else _UINT32
    return Typed(value, {str: STRING, bool: _BOOL, float: _FLOAT32, int: integer}[type(first)])


def _encoded(key: Typed) -> Typed:
    if key.type != STRING:
        return key
    is_list = isinstance(key.value, list)
    each = [x.encode(errors="surrogateescape") for x in (key.value if is_list else [key.value])]
    return Typed(each if is_list else each[0], STRING)


def _keys_size(keys: Mapping[str, Typed]) -> int:
    """A string comes after 8 bytes of length, a value after 4 of type, and a list after 12 more."""
    total = 0
    for name, (value, kind) in keys.items():
        each = value if isinstance(value, list) else [value]
        total += 8 + len(name.encode()) + 4 + 12 * (each is value)
        if kind == STRING:
            total += 8 * len(each) + sum(map(len, each))
        else:
            total += len(each) * gguf_file.number_size(kind)
    return total


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
