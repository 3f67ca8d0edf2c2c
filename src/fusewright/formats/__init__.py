"""Weight formats. Each is plain tensor code, which is both its definition and what gets fused."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from fusewright.errors import Error, unknown
from fusewright.formats import q4f16_0
from fusewright.tensor.arrange import asarray
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line


class Format(NamedTuple):
    name: str
    encode: Callable[[Tensor], tuple[Tensor, ...]]
    """From a matrix [depth, columns], as in `x @ weight`."""
    decode: Callable[..., Tensor]
    """Its result may have more rows than the matrix had."""


FORMATS = {"q4f16_0": Format("q4f16_0", q4f16_0.encode, q4f16_0.decode)}


def format_named(name: str) -> Format:
    found = FORMATS.get(str(name).strip().lower())
    if found is None:
        raise unknown("format", name, FORMATS)
    return found


def dequantize(parts: Any, format: str, /) -> Tensor:
    """In traced code, the matrix that `fw.quantize` made `parts` from. It fuses into its readers.

    The depth is padded to whole groups: slice a ragged one, as in `fw.dequantize(...)[:depth]`.
    """
    chosen = format_named(format)
    names = list(inspect.signature(chosen.decode).parameters)
    if not isinstance(parts, tuple | list) or len(parts) != len(names):
        raise Error(f"dequantize takes ({', '.join(names)}) for {chosen.name}", at=user_line())
    return chosen.decode(*map(asarray, parts))
