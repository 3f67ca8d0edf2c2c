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


def in_safetensors(path: Path) -> Tensors:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(path.stat().st_size - 8, LONGEST_HEADER):
                raise ValueError("it ends inside its table of tensors, or is no safetensors file")
            header = dict(json.loads(file.read(length)))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise cannot_read(path, error) from None
    header.pop("__metadata__", None)
    tensors: Tensors = {}
    for name, entry in header.items():
        try:
            kind, shape, (start, stop) = (
                entry["dtype"],
                tuple(entry["shape"]),
                entry["data_offsets"],
            )
            sound = all(type(x) is int and x >= 0 for x in (*shape, start, stop))
            sound = sound and (
                kind not in _TYPES or stop - start == math.prod(shape) * _TYPES[kind].itemsize
            )
        except (LookupError, TypeError, ValueError):
            sound = False
        if not sound:
            raise Error(f"{path}: the entry of the tensor {name} is damaged")
        known = kind in _TYPES
        tensors[name] = (
            mapped(path, name, shape, _TYPES[kind], 8 + length + start)
            if known
            else unknown_type(path, name, kind)
        )
    return tensors


def in_pickle(path: Path) -> Tensors:
    """torch's weights-only loader runs none of a file's code."""
    if not find_spec("torch"):
        raise Error(f"reading {path} needs torch", hint="pip install torch, or use safetensors")
    import torch

    def load(maps: bool) -> Any:
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=maps)
        except Exception as error:  # Pickles fail in every way.
            refused = "Unsupported global" in str(error)
            cause = "it holds code, which is never run" if refused else "it is cut short or damaged"
            raise Error(f"cannot read the tensors in {path}: {cause}") from None

    def read(name: str) -> Array:
        return to_numpy(state()[name])

    # A fresh mapping for each tensor lets go of the last. Files from before 2020 cannot be mapped.
    state: Callable[[], Any] = (
        partial(load, True) if zipfile.is_zipfile(path) else cache(partial(load, False))
    )
    if not isinstance(listed := state(), dict):
        raise Error(f"{path} must hold a dictionary of tensors")
    types = {dtype.name: dtype for dtype in dtypes.SHORT_NAMES}
    return {
        name: Stored(path, name, tuple(x.shape), types[dtype_name(x)], partial(read, name))
        if dtype_name(x) in types
        else unknown_type(path, name, dtype_name(x))
        for name, x in listed.items()
        if is_torch(x)
    }
