"""The tensors in safetensors files and in torch's pickles."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fusewright.checkpoints.checkpoint import (
    Shape,
    StoredArray,
    is_shape,
    mapped,
    require_fit_in_files,
)
from fusewright.checkpoints.files import MAX_TABLE, as_object
from fusewright.errors import Error, OutOfMemory, human_bytes
from fusewright.files.bounded import opened
from fusewright.ir import dtypes
from fusewright.ir.arrays import dtype_name, is_torch, to_numpy
from fusewright.ir.dtypes import E4M3, E5M2, U8, Array, DType
from fusewright.shortage import shortage_reported

Tensors: TypeAlias = dict[str, StoredArray | Error]
"""A file's tensors. One of an unknown type is an `Error`, raised only if it is asked for."""

WEIGHT_TYPES = {name.upper(): x for x, name in dtypes.SHORT_NAMES.items() if x not in dtypes.FLOAT8}
"""By their names in safetensors, the types that a model's weights may have."""
_MINIFLOATS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, "F8_E8M0": U8, "F4": U8}
"""The types that only a quantization method reads, and the type in which a format takes each."""


@dataclass(frozen=True, eq=False)
class Minifloats(StoredArray):
    """Floats of 8 or 4 bits, as bytes. They cannot pass for a weight that needs no scales."""

    kind: str = ""

    def __str__(self) -> str:
        return f"{self.name} is {self.kind} {list(self.shape)}"


def derived(
    stored: StoredArray, shape: Shape, dtype: DType, change: Callable[[Array], Array]
) -> StoredArray:
    """An array that is made of another, each time that it is read."""
    return StoredArray(stored.file, stored.name, shape, dtype, lambda: change(np.asarray(stored)))


def reshaped(stored: StoredArray, shape: Shape) -> StoredArray:
    return derived(stored, shape, stored.dtype, lambda x: x.reshape(shape))


def typed(stored: StoredArray) -> StoredArray:
    """The array in the type in which a format takes it."""
    if not isinstance(stored, Minifloats):
        return stored
    dtype = _MINIFLOATS[stored.kind]
    return derived(stored, stored.shape, dtype, lambda x: x.view(dtype))


def unknown_type(file: Path, name: str, kind: object) -> Error:
    return Error(f"{file}: the tensor {name} has the type {kind}, which is not supported")


def read(path: Path) -> Tensors:
    return read_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)


def read_safetensors(path: Path, types: Mapping[str, DType] = WEIGHT_TYPES) -> Tensors:
    """Lists a file's tensors, which are mapped and not copied when they are read.

    The file is an 8-byte length, a JSON table of that length, and the data. The `safetensors`
    library is not used, because for NumPy it copies each tensor and has no 8-bit floats, and its
    errors do not name the tensor at fault.
    """
    with opened(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > path.stat().st_size - 8:
            cause = "it ends inside its table of tensors, or is no safetensors file"
            raise Error(f"cannot read {path}: {cause}")
        if length > MAX_TABLE:
            limit = human_bytes(MAX_TABLE)
            raise Error(f"{path}: its table of tensors is over the limit of {limit}")
        header = as_object(path, file.read(length))
    header.pop("__metadata__", None)
    tensors = {name: _stored(path, name, x, 8 + length, types) for name, x in header.items()}
    require_fit_in_files(x for x in tensors.values() if isinstance(x, StoredArray))
    return tensors


def _stored(
    path: Path, name: str, entry: Any, data_start: int, types: Mapping[str, DType]
) -> StoredArray | Error:
    match entry:
        case {"dtype": str(kind), "shape": shape} if (
            types is WEIGHT_TYPES and kind in _MINIFLOATS and is_shape(shape)
        ):
            shape = [*shape[:-1], *(x // 2 for x in shape[-1:])] if kind == "F4" else shape
            held = _stored(path, name, {**entry, "dtype": "U8", "shape": shape}, data_start, types)
            return Minifloats(**vars(held), kind=kind)
        case {"dtype": str(kind)} if kind not in types:
            return unknown_type(path, name, kind)
        case {"dtype": str(kind), "shape": shape, "data_offsets": [start, stop]} if (
            is_shape(shape)
            and is_shape([start, stop])
            and stop - start == math.prod(shape) * types[kind].itemsize
        ):
            return mapped(path, name, tuple(shape), types[kind], data_start + start)
    raise Error(f"{path}: the entry of the tensor {name[:200]} is damaged")


def _in_pickle(path: Path) -> Tensors:
    """torch's weights-only loader runs none of a file's code."""
    with opened(path) as file:
        can_map = zipfile.is_zipfile(file)
    if not find_spec("torch"):
        raise Error(f"reading {path} needs torch", hint="pip install torch, or use safetensors")
    import torch

    def load(can_map: bool) -> Any:
        try:
            with shortage_reported():
                return torch.load(path, "cpu", weights_only=True, mmap=can_map)
        except OutOfMemory:
            raise
        except Exception as error:  # Pickles fail in every way.
            refused = "GLOBAL" in str(error)  # The opcode that names a function.
            cause = "it holds code, which is never run" if refused else "it is cut short or damaged"
            raise Error(f"cannot read the tensors in {path}: {cause}") from None

    def array(name: str) -> Array:
        return to_numpy(state()[name])

    # A fresh mapping for each tensor lets go of the last. Files from before 2020 cannot be mapped.
    state: Callable[[], Any] = partial(load, True) if can_map else cache(partial(load, False))
    if not isinstance(listed := state(), dict):
        raise Error(f"{path} must hold a dictionary of tensors")
    types = {dtype.name: dtype for dtype in WEIGHT_TYPES.values()}
    tensors: Tensors = {
        name: StoredArray(path, name, tuple(x.shape), types[dtype_name(x)], partial(array, name))
        if dtype_name(x) in types
        else unknown_type(path, name, dtype_name(x))
        for name, x in listed.items()
        if isinstance(name, str) and is_torch(x)
    }
    # Tied tensors share their bytes here, so each is checked against the file alone.
    for stored in tensors.values():
        require_fit_in_files([stored] if isinstance(stored, StoredArray) else [])
    return tensors
