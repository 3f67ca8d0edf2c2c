"""Random weights in any format, for timing."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fusewright.eager.quantize import quantize
from fusewright.formats.define import Format, format_named
from fusewright.ir import dtypes
from fusewright.ir.dtypes import I32, U8, Array
from fusewright.tensor.core import Tensor

GROUP = 128
"""The group size where a format leaves it open. Most published checkpoints have this one."""
_MASKS = {("NVFP4", "scales"): 0x1F, ("IQ1_M", "words"): 0x9FFF, ("F8_E4M3", "code"): 0xBF}
"""The bits to keep of fields that hold floats as integers, so that those are small and finite."""


class PackedWeight(NamedTuple):
    format: Format
    parts: dict[str, Array]
    depth: int
    options: Mapping[str, Any]

    def decode(self, *parts: Tensor) -> Tensor:
        named = dict(zip(self.parts, parts, strict=True))
        return self.format.decode(named, **self.options)[..., : self.depth, :]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.parts.values())


def random_array(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int = 0) -> Array:
    """Any bits for integers, and a likely scale for floats."""
    random, count = np.random.default_rng([seed, *shape]), math.prod(shape)
    if dtype in dtypes.FLOAT8:
        return random.standard_normal(shape, np.float32).astype(dtype)
    if dtypes.is_float(dtype):
        return (random.random(shape, np.float32) / 200 + 0.002).astype(dtype)
    words = random.bit_generator.random_raw(-(-count * dtype.itemsize // 8))
    return np.asarray(words.view(dtype)[:count].reshape(shape))


def random_packed(
    name: str | Format, depth: int, columns: int, bits: int = 4, act_order: bool = False
) -> PackedWeight:
    format = format_named(name)
    if format.can_encode:
        weight = np.random.default_rng(0).standard_normal((columns, depth), np.float32) / 50
        made = dict(zip(format.arrays, quantize(weight.T, format), strict=False))
        return PackedWeight(format, made, depth, {})
    if format.values_per_block:
        blocks = columns, depth // format.values_per_block
        fields = [_in_blocks(format, name, blocks, i) for i, name in enumerate(format.fields)]
        data = np.concatenate(fields, -1).reshape(columns, -1)
        return PackedWeight(format, {"blocks": data}, depth, {})
    sizes = {"K": depth, "N": columns, "bits": bits, "groups": depth // GROUP}
    parts = {
        name: random_array(tuple(_size(str(x), sizes) for x in field.shape), field.types[0], i)
        for i, (name, field) in enumerate(format.fields.items())
        if len(field.shape) > 1
    }
    if "scales" in parts and parts["scales"].dtype == U8:
        parts["scales"] = _exponents(parts["scales"])
    if act_order:
        parts["g_idx"] = np.random.default_rng(0).permutation(depth).astype(I32) // GROUP
    return PackedWeight(format, parts, depth, {"bits": bits} if "weight_packed" in parts else {})


def _in_blocks(format: Format, name: str, blocks: tuple[int, int], seed: int) -> Array:
    field = format.fields[name]
    values = random_array((*blocks, int(field.shape[0])), field.types[0], seed)
    if mask := _MASKS.get((format.name, name)):
        return (values & mask).view(U8)
    return _exponents(values) if field.types[0] == U8 and field.shape == (1,) else values.view(U8)


def _exponents(bytes: Array) -> Array:
    return np.asarray(bytes % 4 + 118)


def _size(formula: str, sizes: Mapping[str, int]) -> int:
    """Evaluates the formula for an axis, such as `K*bits/32`."""
    result = 1
    for sign, name in re.findall(r"([*/]?)(\w+)", formula):
        value = sizes.get(name) or int(name)
        result = result // value if sign == "/" else result * value
    return result
