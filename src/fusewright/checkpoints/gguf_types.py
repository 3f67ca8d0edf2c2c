"""GGUF's types of tensor, and the weight that an entry of its table holds."""

from __future__ import annotations

from fusewright.checkpoints.checkpoint import Shape, StoredWeight, mapped
from fusewright.checkpoints.gguf_file import TensorInfo
from fusewright.checkpoints.tensor_files import unknown_type
from fusewright.errors import Error
from fusewright.formats.define import format_named
from fusewright.ir.dtypes import BF16, F16, F32, I32, U8

PLAIN = {0: F32, 1: F16, 26: I32, 30: BF16}
FORMATS = {
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    20: "IQ4_NL",
    39: "MXFP4",
}
_UNSUPPORTED = {10: "Q2_K", 11: "Q3_K", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0"}
_UNSUPPORTED |= enumerate("IQ2_XXS IQ2_XS IQ3_XXS IQ1_S".split(), 16)
_UNSUPPORTED |= enumerate("IQ3_S IQ2_S IQ4_XS".split(), 21)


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
