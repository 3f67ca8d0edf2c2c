"""Weight formats. Each is plain tensor code, which is both its definition and what gets fused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fusewright.errors import unknown
from fusewright.formats import q4f16_0
from fusewright.tensor.arrange import asarray
from fusewright.tensor.core import Tensor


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
    return format_named(format).decode(*map(asarray, parts))
