"""The tensors in safetensors files and in torch's pickles."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from fusewright.checkpoints.checkpoint import Stored, cannot_read, mapped
from fusewright.errors import Error
from fusewright.ir import dtypes
from fusewright.ir.arrays import dtype_name, is_torch, to_numpy
from fusewright.ir.dtypes import Array

Tensors: TypeAlias = dict[str, Stored | Error]
"""A tensor of an unknown type is an error only if the model asks for it."""

_TYPES = {name.upper(): dtype for dtype, name in dtypes.SHORT_NAMES.items()}
LONGEST_HEADER = 100 << 20


def unknown_type(file: Path, name: str, kind: object) -> Error:
    return Error(f"{file}: the tensor {name} has the type {kind}, which is not supported")


def read(path: Path) -> Tensors:
    return _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)


def _in_safetensors(path: Path) -> Tensors:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(path.stat().st_size - 8, LONGEST_HEADER):
                raise ValueError("it ends inside its table of tensors, or is no safetensors file")
            header = dict(json.loads(file.read(length)))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise cannot_read(path, error) from None
    header.pop("__metadata__", None)
    return {name: _stored(path, name, entry, 8 + length) for name, entry in header.items()}


def _stored(path: Path, name: str, entry: Any, first: int) -> Stored | Error:
    try:
        kind, shape = entry["dtype"], tuple(entry["shape"])
        start, stop = entry["data_offsets"]
        if kind not in _TYPES:
            return unknown_type(path, name, kind)
        counts = all(type(x) is int and x >= 0 for x in (*shape, start, stop))
        if counts and stop - start == math.prod(shape) * _TYPES[kind].itemsize:
            return mapped(path, name, shape, _TYPES[kind], first + start)
    except (LookupError, TypeError, ValueError):
        pass
    raise Error(f"{path}: the entry of the tensor {name} is damaged")


def _in_pickle(path: Path) -> Tensors:
    """torch's weights-only loader runs none of a file's code."""
    if not find_spec("torch"):
        raise Error(f"reading {path} needs torch", hint="pip install torch, or use safetensors")
    import torch

    def load(maps: bool) -> Any:
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=maps)
        except Exception as error:  # Pickles fail in every way.
            refused = "GLOBAL" in str(error)  # The opcode that names a function.
            cause = "it holds code, which is never run" if refused else "it is cut short or damaged"
            raise Error(f"cannot read the tensors in {path}: {cause}") from None

    def array(name: str) -> Array:
        return to_numpy(state()[name])

    # A fresh mapping for each tensor lets go of the last. Files from before 2020 cannot be mapped.
    maps = zipfile.is_zipfile(path)
    state: Callable[[], Any] = partial(load, True) if maps else cache(partial(load, False))
    if not isinstance(listed := state(), dict):
        raise Error(f"{path} must hold a dictionary of tensors")
    types = {dtype.name: dtype for dtype in dtypes.SHORT_NAMES}
    return {
        name: Stored(path, name, tuple(x.shape), types[dtype_name(x)], partial(array, name))
        if dtype_name(x) in types
        else unknown_type(path, name, dtype_name(x))
        for name, x in listed.items()
        if is_torch(x)
    }
