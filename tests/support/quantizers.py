"""Matrices of bytes or nibbles with scales, quantized and decoded by their methods' own packages.

Each function takes a matrix [..., outputs, inputs], and gives its tensors by their suffixes, and
the matrix that they hold.
"""

from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.arrays import Sample, random, wide
from tests.support.checkpoints import edit, is_router


def fp8(weight, block=(32, 16), scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer, (rows, depth) = SimpleNamespace(quantization_config=settings), weight.shape[-2:]
    # transformers takes only whole blocks. DeepSeek's last ones are cut short.
    padding = (0, -depth % block[1], 0, -rows % block[0]) if block else (0, 0)
    made = Fp8Quantize(quantizer).convert({".weight": torch.nn.functional.pad(weight, padding)})
    matrix = Fp8Dequantize(quantizer)._dequantize_one(*made.values(), torch.float32)
    return made | {".weight": made[".weight"][..., :rows, :depth]}, matrix[..., :rows, :depth]


def compressed(weight, layout, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (rows, depth) = QuantizationArgs(**arguments), weight.shape
    sizes = {"tensor": (rows, depth), "channel": (1, depth), "block": args.block_structure}
    block = sizes.get(args.strategy, (1, args.group_size))
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=tuple(block), ceil_mode=True)
    low, high, state = -pool(-weight[None])[0], pool(weight[None])[0], {"weight": weight}
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if "nvfp4" in layout:
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    terms = calculate_qparams(low, high, args, global_scale=state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = terms
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    made = compressor.compress(state, scheme)
    if "fp4" in layout:  # `decompress` would round to bfloat16.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        codes = unpack_fp4_from_uint8(made["weight_packed"], rows, depth, torch.float32)
        scales = compressor._decompress_scale(made["weight_scale"], torch.float32)
        matrix = dequantize(codes, scales, args=args, global_scale=made.get("weight_global_scale"))
    else:
        matrix = compressor.decompress(made, scheme)["weight"]
    return {f".{name}": x for name, x in made.items()}, matrix.float()


FLOAT8 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
MXFP4 = NVFP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
by_tensor = partial(compressed, layout="float-quantized", strategy="tensor", **FLOAT8)
by_channel = partial(by_tensor, strategy="channel")
nvfp4 = partial(compressed, layout="nvfp4-pack-quantized", **NVFP4)
mxfp4 = partial(compressed, layout="mxfp4-pack-quantized", **MXFP4)


def modelopt_nvfp4(weight):
    """The same codes and scales as compressed-tensors', with the tensor's scale inverted."""
    made, matrix = nvfp4(weight)
    own = {".weight": made[".weight_packed"], ".weight_scale": made[".weight_scale"]}
    return own | {".weight_scale_2": 1 / made[".weight_global_scale"][0]}, matrix


def gpt_oss(weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    groups = *weight.shape[:-1], weight.shape[-1] // 32
    blocks = torch.from_numpy(random((*groups, 16), "uint8"))
    scales = torch.from_numpy(random(groups, "uint8") % 4 + 119)
    matrix = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"_blocks": blocks, "_scales": scales}, matrix


def bitsandbytes(weight, **options):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(weight.contiguous(), **options)
    made = {f".weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    return {".weight": codes, **made}, functional.dequantize_4bit(codes, state)


def llm_int8(weight):
    from bitsandbytes import functional

    codes, greatest, _ = functional.int8_vectorwise_quant(weight.half())
    made = {".weight": codes, ".SCB": greatest, ".weight_format": torch.tensor(0).byte()}
    return made, functional.int8_vectorwise_dequant(codes, greatest)


def folder(path, model, quantize, settings, stacks=False):
    """Saves the model's layers quantized, and leaves it holding what they decode to."""
    tensors = {}

    def add(name, weight):
        each = quantize(name) if isinstance(quantize, ByName) else quantize
        made, weight[...] = each(weight.clone())
        for suffix, x in made.items():
            bare = suffix.removeprefix(".weight") if weight.ndim == 3 else suffix
            tensors[name + bare] = x.detach().clone(memory_format=torch.contiguous_format)

    for name, weight in model.named_parameters():
        if weight.ndim == 3 and not stacks:
            roles = ["w2"] if name.endswith("down_proj") else ["w1", "w3"]
            for i, expert in enumerate(weight):
                for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True):
                    add(f"{name.partition('mlp')[0]}block_sparse_moe.experts.{i}.{role}", matrix)
        elif weight.ndim >= 2 + stacks and ".layers." in name and not is_router(name):
            add(name.removesuffix(".weight"), weight)
        else:
            tensors[name] = weight.half()
    model.config.save_pretrained(path)
    edit(path / "config.json", quantization_config=settings)
    save_file(tensors, path / "model.safetensors")
    return path


class ByName(dict):
    """A quantizer for each part of a module's name."""

    def __call__(self, name):
        return next(quantize for part, quantize in self.items() if part in name)


def _array(x):
    name = str(x.dtype).removeprefix("torch.")
    is_float8 = name.startswith("float8")
    return x.view(torch.uint8).numpy().view(getattr(ml_dtypes, name)) if is_float8 else x.numpy()


def sample(format, depth, columns, seed=0):
    """The arrays that `fw.dequantize` takes."""
    weight, options = torch.from_numpy(random((columns, depth), seed=seed) / 20), {}
    quantize, *suffixes = SAMPLES[format]
    made, matrix = quantize(weight)
    parts = [np.ascontiguousarray(_array(made[f".weight{x}"].contiguous())) for x in suffixes]
    if format == "fp8":
        options = {"block": (128, 128)}
    elif format == "nvfp4_packed":
        parts[2], options = parts[2].reshape(1, 1), {"divides": True}
    elif ".absmax" in suffixes:
        parts = [x.reshape(columns, -1) for x in parts]
    return Sample(tuple(parts), format, wide(matrix.numpy()).T, options)


_int8 = partial(compressed, layout="int-quantized", num_bits=8, group_size=32, symmetric=False)
SAMPLES = {
    "fp8": (partial(fp8, block=(128, 128)), "", "_scale_inv"),
    "int8": (_int8, "", "_scale", "_zero_point"),
    "mxfp4_packed": (mxfp4, "_packed", "_scale"),
    "nvfp4_packed": (nvfp4, "_packed", "_scale", "_global_scale"),
    "nf4": (partial(bitsandbytes, quant_type="nf4"), "", ".absmax"),
    "bnb_fp4": (partial(bitsandbytes, quant_type="fp4"), "", ".absmax"),
}
