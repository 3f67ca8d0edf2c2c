"""The options of `load_model` that do not concern the target."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Integral
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from fusewright.driver.compile import check_activations, check_invariant
from fusewright.engine.paging.budget import checked_bytes
from fusewright.errors import Error, quoted, unknown
from fusewright.formats import BUILT_IN
from fusewright.formats.define import Format
from fusewright.formats.mixes import Quantization, quantization_named
from fusewright.models.quantized_cache import CACHE_FORMATS

MAX_ADAPTERS = 256
Adapters: TypeAlias = Mapping[str, str | os.PathLike[str]]
"""By name, each adapter's folder or its repository on the hub."""


class LoadOptions(NamedTuple):
    format: Quantization | None = None
    max_seq_len: int | None = None
    activations: str | None = None
    revision: str | None = None
    invariant: bool = False
    cache_memory: int | None = None
    kv_cache: str | None = None
    adapters: Adapters = MappingProxyType({})

    @classmethod
    def checked(
        cls,
        quantization: str | Format | None = None,
        max_seq_len: int | None = None,
        activations: str | None = None,
        revision: str | None = None,
        invariant: bool = False,
        cache_memory: int | str | None = None,
        kv_cache: str | None = None,
        adapters: Adapters | None = None,
    ) -> LoadOptions:
        format = None if quantization is None else quantization_named(quantization)
        if isinstance(format, Format) and not format.can_encode:
            names = ", ".join(name for name, each in BUILT_IN.items() if each.can_encode)
            hint = f"quantize to one of {names}"
            raise Error(f"{format.name} can be read, but not made", hint=hint)
        if max_seq_len is not None and (not isinstance(max_seq_len, Integral) or max_seq_len < 1):
            raise Error(f"max_seq_len must be a positive integer, but got {max_seq_len!r}")
        return cls(
            format,
            max_seq_len and int(max_seq_len),
            check_activations(activations),
            revision,
            check_invariant(invariant),
            None if cache_memory is None else checked_bytes("cache_memory", cache_memory),
            None if kv_cache is None else _checked_cache(kv_cache),
            {} if adapters is None else _checked_adapters(adapters),
        )


def _checked_cache(name: object) -> str:
    if not isinstance(name, str) or (plain := name.strip().lower()) not in CACHE_FORMATS:
        raise unknown("kv_cache", name, CACHE_FORMATS)
    return plain


def _checked_adapters(adapters: object) -> Adapters:
    if not isinstance(adapters, Mapping):
        hint = 'pass adapters={"name": "folder, or owner/name on the hub"}'
        raise Error(f"adapters must be a dictionary, but got {quoted(adapters)}", hint=hint)
    if len(adapters) > MAX_ADAPTERS:
        raise Error(f"there are {len(adapters)} adapters, but the limit is {MAX_ADAPTERS}")
    for name, place in adapters.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise Error(f"an adapter's name must be printable text, but got {quoted(name)}")
        if not isinstance(place, str | os.PathLike) or not str(place).strip():
            problem = f"must be a folder or a hub name, but got {quoted(place)}"
            raise Error(f"the adapter {quoted(name)} {problem}")
    return dict(adapters)
