"""A network's settings as GGUF's keys, and the check that they read back as the same network."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.checkpoints.config import ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import DIALECTS, KEYS, GgufForm
from fusewright.errors import quoted
from fusewright.ir.dtypes import Array
from fusewright.models.decoder import Branch, Decoder
from fusewright.models.layers import Attention, Experts, LatentAttention, Mlp, Rope, Router
from fusewright.models.layers.rope import kind_of
from fusewright.models.network import Network

_STILL = 1e30
"""The divisor of a pair that RoPE does not turn."""
_NO_EQUATIONS = "config", "tied", "sharded_sizes", "max_positions"
"""The attributes of a network that the tensors settle, or that its results do not depend on."""


def model_keys(network: Network, form: GgufForm) -> dict[str, Any]:
    """The keys under the architecture's name."""
    keys: dict[str, Any] = {
        "context_length": network.max_positions,
        "embedding_length": network.hidden_size,
        "vocab_size": network.vocabulary,
    }
    if isinstance(network, Decoder):
        epsilon = (KEYS | dict(DIALECTS[form.architecture][1].keys))["rms_norm_eps"]
        keys |= {epsilon: network.norm.epsilon} | _sizes(network)
    keys |= _rope_keys(network) | dict(form.keys)
    return {name: x for name, x in keys.items() if x is not None}


def _attention(network: Decoder) -> Attention | None:
    """The one that the keys describe. Where some layers have windows, theirs are further keys."""
    each = filter(None, network.parts(Attention))
    return min(each, key=lambda x: (not x.rope, bool(x.window)), default=None)


def _sizes(network: Decoder) -> dict[str, Any]:
    router, experts = network.part(Router), network.part(Experts)
    dense = (x.layer for layer in network.layers for x in layer if isinstance(x.layer, Mlp))
    width = network.config.optional_count("intermediate_size") or (experts and experts.width)
    keys = {
        "block_count": network.layer_count,
        "feed_forward_length": next((x.width for x in dense), width),
        "expert_count": router and router.experts,
        "expert_used_count": router and router.top_k,
        "expert_feed_forward_length": experts and experts.width,
    }
    if own := _attention(network):
        keys |= {"attention.head_count": own.heads, "attention.head_count_kv": own.kv_heads}
        keys |= {"attention.key_length": own.size, "attention.value_length": own.size}
    return keys


def _rope(network: Network) -> Rope | None:
    own: Any = network
    if isinstance(network, Decoder):
        own = _attention(network) or network.part(LatentAttention)
    return getattr(own, "rope", None)


def _rope_keys(network: Network) -> dict[str, Any]:
    if not (rope := _rope(network)) or not (stated := rope.settings):
        return {}
    keys: dict[str, Any] = {}
    if (kind := kind_of(stated)) in ("yarn", "longrope") or stated.has("llama_4_scaling_beta"):
        keys["original_context_length"] = stated.count(ORIGINAL_LENGTH)
    if kind == "longrope":
        keys |= {"type": kind, "attn_factor": float(rope.gain)}
    elif kind in ("linear", "yarn"):
        implied = network.max_positions / keys.get("original_context_length", 1)
        keys |= {"type": kind, "factor": stated.number("factor", implied) or 1.0}
    return {f"rope.scaling.{name}": x for name, x in keys.items()} | {
        "rope.freq_base": stated.number("rope_theta"),
        "rope.dimension_count": 2 * len(rope.frequencies),
    }


def rope_tensors(network: Network, form: GgufForm) -> dict[str, Array]:
    """For the kinds of scaling that GGUF has no keys for, what divides each pair's frequency."""
    if not (rope := _rope(network)) or not (stated := rope.settings):
        return {}
    if (kind := kind_of(stated)) not in ("llama3", "proportional", "longrope"):
        return {}
    if not form.has_rope_factors:
        raise stated.error("rope_type", f"is {kind}, which llama.cpp's {form.architecture} lacks")
    each = {"rope_freqs": rope.frequencies}
    if rope.long_frequencies is not None:
        each = {"rope_factors_long": rope.long_frequencies, "rope_factors_short": rope.frequencies}
    plain = stated.number("rope_theta") ** -np.linspace(0, 1, len(rope.frequencies), False)
    return {f"{name}.weight": plain / np.maximum(x, plain / _STILL) for name, x in each.items()}


def difference(source: Network, written: Network, may_differ: Collection[str]) -> str | None:
    """The first way in which two networks compute otherwise, in words.

    A network has read all its settings once it is made, into its attributes and the named tuples of
    its layers. So equal fields mean equal equations, up to float32's rounding of the keys.
    """

    def parts(ours: Any, theirs: Any, place: str) -> Iterator[str]:
        if (a := _fields(ours)) is None or (b := _fields(theirs)) is None or a.keys() != b.keys():
            if not _is_same(ours, theirs):
                yield f"{place[1:]} is {_shown(ours)}, but would be {_shown(theirs)}"
            return
        for name in (x for x in a if x not in may_differ):
            pair = [a[name], b[name]]
            if name == "window":  # One that holds the whole context is none.
                pair = [x if x and x < written.max_positions else None for x in pair]
            yield from parts(pair[0], pair[1], f"{place}.{name}")

    names = sorted({*vars(source), *vars(written)} - {*_NO_EQUATIONS})
    ours, theirs = (
        {x: getattr(network, x, None) for x in names if _is_setting(x, source, written)}
        for network in (source, written)
    )
    return next(parts(ours, theirs, ""), None)


def _is_setting(name: str, *networks: Network) -> bool:
    """A cached property only serves to make the layers."""
    is_cached = any(isinstance(getattr(type(x), name, None), cached_property) for x in networks)
    return not is_cached and not name.startswith("_")


def _fields(value: Any) -> Mapping[str, Any] | None:
    match value:
        case dict():
            return value
        case Rope():
            return {x.name: getattr(value, x.name) for x in fields(value)}
        case tuple() if hasattr(value, "_asdict"):
            return dict(value._asdict())
        case [Branch(), *_]:
            return {x.name: x.layer for x in value}
        case list() | tuple():
            return {str(i): x for i, x in enumerate(value)}
    return None


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, FunctionType) and isinstance(theirs, FunctionType):
        a, b = ([x.cell_contents for x in y.__closure__ or ()] for y in (ours, theirs))
        return ours.__code__ is theirs.__code__ and all(map(_is_same, a, b))
    if all(isinstance(x, int | float | np.ndarray) for x in (ours, theirs)):
        exact = isinstance(ours, int) and isinstance(theirs, int)
        is_alike = np.shape(ours) == np.shape(theirs)
        return is_alike and np.allclose(ours, theirs, 0 if exact else 1e-5, 2 / _STILL)
    return isinstance(ours, Settings) or (type(ours) is type(theirs) and ours == theirs)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=3, threshold=4, edgeitems=2)
    if _fields(value) is not None:
        return type(value).__name__.lstrip("_")
    return getattr(value, "__name__", None) or quoted(value)
