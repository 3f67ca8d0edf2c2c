"""GGUF's types of tensor, and the weight that an entry of its table holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight, mapped
from fusewright.checkpoints.gguf_file import TensorInfo
from fusewright.checkpoints.tensor_files import reshaped, unknown_type
from fusewright.errors import Error
from fusewright.formats.define import format_named, with_tensor_scale
from fusewright.ir.dtypes import BF16, F16, F32, I32, U8

PLAIN = {0: F32, 1: F16, 26: I32, 30: BF16}
FORMATS = {2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 29: "IQ1_M"}
FORMATS |= enumerate("Q2_K Q3_K Q4_K Q5_K Q6_K".split(), 10)
FORMATS |= enumerate("IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS".split(), 16)
FORMATS |= enumerate("TQ1_0 TQ2_0".split(), 34)
FORMATS |= enumerate("MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3".split(), 39)
_UNSUPPORTED = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 27: "I64", 28: "F64"}
_UNSUPPORTED |= enumerate("Q4_0_4_4 Q4_0_4_8 Q4_0_8_8".split(), 31)
_FLOAT_FORMATS = {F32: "q0f32", F16: "q0f16", BF16: "q0bf16"}


def require_type(name: str, entry: TensorInfo) -> None:
    if entry.type not in PLAIN and entry.type not in FORMATS:
        raise unknown_type(entry.file, name, _UNSUPPORTED.get(entry.type, entry.type))


def stored_weight(name: str, entry: TensorInfo, shape: Shape) -> StoredWeight:
    file, found, kind, start = entry
    require_type(name, entry)
    described = f"{file}: {name} has shape {list(found)}"
    if found != shape:
        raise Error(f"{described}, but the keys call for {list(shape)}")
    if kind in PLAIN:
        return StoredWeight({"values": mapped(file, name, shape, PLAIN[kind], start)}, shape)
    format = format_named(FORMATS[kind])
    blocks, rest = divmod(shape[-1], format.values_per_block or 1)
    if rest or len(shape) < 2:
        raise Error(f"{described}, which is no matrix of {format.name} blocks")
    held = mapped(file, name, (*shape[:-1], blocks * format.block_bytes), U8, start)
    granularity = 1, format.values_per_block or 1
    return StoredWeight({"blocks": held}, shape, format, granularity=granularity)


def with_scale(
    weight: StoredWeight, name: str, entries: Mapping[str, TensorInfo]
) -> tuple[StoredWeight, dict[str, StoredArray]]:
    """The weight `name` times its `.scale`, if it has one, and the tensors that this accounts for.

    llama.cpp multiplies a matmul's result by that tensor, which has one number, or one for each
    expert. Its `.input_scale` serves only to quantize activations, and is not applied.
    """
    stem, experts = name.removesuffix(".weight"), weight.shape[:-2]
    shape = experts or (1,)
    names = (f"{stem}.{x}" for x in ("scale", "input_scale") if len(weight.shape) > 1)
    found = {x: entries[x] for x in names if x in entries and entries[x].shape == shape}
    read = {x: stored_weight(x, entry, shape).parts["values"] for x, entry in found.items()}
    if not (scale := read.get(f"{stem}.scale")):
        return weight, read
    first = next(iter(weight.parts.values()))
    format = weight.format or format_named(_FLOAT_FORMATS.get(first.dtype, "q0f32"))
    parts = {**weight.parts, "tensor_scale": reshaped(replace(scale, dtype=F32), (*experts, 1, 1))}
    return replace(weight, parts=parts, format=with_tensor_scale(format)), read
