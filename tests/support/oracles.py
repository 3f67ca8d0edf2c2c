"""Weights in every format, made and decoded by the format's own package where it has one.

Each function gives a `Sample` of a matrix [depth, columns].
"""

import functools
import importlib.util
import runpy
from pathlib import Path

import gguf
import numpy as np
import torch

from tests.support.arrays import Sample, mlc_encoded, random, wide


@functools.cache
def one_file(package, path):
    """These packages no longer import as a whole."""
    return runpy.run_path(str(Path(importlib.util.find_spec(package).origin).parent / path))


def scales_for(shape, seed, dtype="float16"):
    return (np.abs(random(shape, seed=seed)) * 0.01 + 0.005).astype(dtype)


_FLOATS_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}
_FLOATS_AT |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
_FLOATS_AT |= {name: [] for name in ("MXFP4", "NVFP4", "IQ1_M")}


def blocks(name, depth, columns, seed=0):
    """Random bytes are valid blocks, once their floats are finite."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = random((columns, depth // values, size), "uint8", seed)
    for start in _FLOATS_AT.get(name, [0]):
        scales = random((*data.shape[:2], 1), seed=seed + start) / (3000 if values > 32 else 300)
        data[..., start : start + 2] = scales.astype("float16").view("uint8")
    if name == "MXFP4":
        data[..., 0] = data[..., 0] % 8 + 117
    elif name == "NVFP4":
        data[..., :4] %= 20
    elif name == "IQ1_M":
        data[..., -1] &= 0x9F  # The top nibble of the scale.
    data = data.reshape(columns, -1)
    return Sample((data,), name, wide(gguf.dequantize(data, kind)).T)


def mlc(name, depth, columns, seed=0):
    return mlc_encoded(name, random((depth, columns), seed=seed) / 20)


def gptq(depth, columns, seed=0, bits=4, group=32, shuffles=False, version=1):
    rng, count = np.random.default_rng([seed, bits]), -(-depth // group)
    groups = np.arange(depth) // group
    groups = rng.permutation(groups) if shuffles else groups
    scales, zeros = (
        scales_for((count, columns), seed) * np.float16(16 / 2**bits),
        rng.integers(1, 2**bits, (count, columns)),
    )
    matrix = (rng.integers(0, 2**bits, (depth, columns)) - zeros[groups]) * wide(scales)[groups]
    layer = one_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"](
        bits, group, depth, columns, False
    )
    linear = torch.nn.Linear(depth, columns, False)
    linear.weight.data = torch.tensor(matrix.T)
    # The package writes version 1. Zeros of one more, over codes of one more, make version 2 of it.
    more = version - 1
    linear.weight.data -= more * torch.tensor(wide(scales)[groups].T)
    layer.pack(
        linear, torch.tensor(wide(scales).T), torch.tensor(zeros.T + more), torch.tensor(groups)
    )
    parts = (
        layer.qweight.numpy(),
        layer.qzeros.numpy(),
        scales,
        groups.astype(np.int32),
    )
    return Sample(parts, "gptq", matrix, {"version": version, "group_size": group})


def awq(depth, columns, seed=0, group=32):
    words, zeros = (random((n, columns // 8), "int32", seed) for n in (depth, depth // group))
    scales = scales_for((depth // group, columns), seed)
    decode = one_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    matrix = decode(*map(torch.from_numpy, (words, zeros, wide(scales))), 4, group)
    return Sample((words, zeros, scales), "awq", matrix.numpy())


def compressed(depth, columns, seed=0, bits=4, group=32, symmetric=True):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor as Packer
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(num_bits=bits, group_size=group, symmetric=symmetric)
    scheme, shape = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        (columns, depth // group),
    )
    state = {
        "weight": random((columns, depth), seed=seed) / 25,
        "weight_scale": scales_for(shape, seed).astype("float32") * 16 / 2**bits,
        "weight_zero_point": random(shape, "int8", seed) >> 9 - bits,
    }
    state["weight_zero_point"] *= not symmetric
    packed = Packer.compress({name: torch.from_numpy(x) for name, x in state.items()}, scheme)
    matrix = wide(Packer.decompress(dict(packed), scheme)["weight"].numpy()).T
    names = ["weight_packed", "weight_scale", "weight_zero_point"][: 3 - symmetric]
    parts = tuple(packed[name].contiguous().numpy() for name in names)
    return Sample(parts, "compressed-tensors", matrix, {"bits": bits, "depth": depth})


def rtp(name, depth, columns, seed=0, group=32, has_zeros=True):
    signed = random((depth, columns), "int8", seed) >> 4
    terms = [scales_for((depth // group, columns), seed + i) for i in range(1 + has_zeros)]
    matrix = signed * wide(terms[0]).repeat(group, 0) + (
        wide(terms[-1]).repeat(group, 0) if has_zeros else 0
    )
    if name == "rtp_plain":
        return Sample((signed[:, 0::2] & 15 | signed[:, 1::2] << 4, *terms), name, matrix)
    nibbles = (
        (signed.T + 8).astype(np.uint32).reshape(columns, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    )
    words = (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return Sample(
        (np.ascontiguousarray(words).view(np.int8), *(x.T.copy() for x in terms)), name, matrix
    )


BLOCKS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL MXFP4".split()
MORE_BLOCKS = "Q2_K Q3_K IQ4_XS NVFP4 TQ1_0 TQ2_0".split()
GRIDS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()
MLC = "q4f16_0 q4f16_1 q4f32_1 q4bf16_0 q4bf16_1 q3f16_0 q3f16_1".split()
_with = functools.partial

# Each has a maker, and a depth and a number of columns that are as ragged as the format allows.
FORMATS = {
    **{name: (_with(blocks, name), 768 if "K" in name else 288, 37) for name in BLOCKS},
    **{name: (_with(mlc, name), 275, 37) for name in MLC},
    **{f"gptq, {bits} bits": (_with(gptq, bits=bits), 288, 96) for bits in (2, 3, 4, 8)},
    "gptq, act-order": (_with(gptq, shuffles=True), 288, 96),
    "gptq v2, 3 bits, act-order": (
        _with(gptq, bits=3, shuffles=True, version=2, group=96),
        288,
        96,
    ),
    "gptq, a short last group": (_with(gptq, group=128), 288, 96),
    "awq": (awq, 288, 40),
    **{f"compressed, {bits} bits": (_with(compressed, bits=bits), 288, 37) for bits in (3, 4, 8)},
    "compressed, with zeros": (_with(compressed, bits=5, symmetric=False, group=24), 264, 37),
    "rtp_plain": (_with(rtp, "rtp_plain"), 288, 38),
    "rtp_ck": (_with(rtp, "rtp_ck", group=64), 320, 37),
}
