"""Other projects' 4-bit matmul kernels: vLLM's Marlin, Machete and W4A8, and Humming.

Each takes symmetric weights as K x N codes, which stand for `code - 8`, and a scale for each group
of rows. It gives its own layout of them, and a function of `(x, *those tensors)`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusewright.errors import Error

Prepared: TypeAlias = tuple[list[Tensor], Callable[..., Tensor]]
LIBRARY_VARIABLE = "FUSEWRIGHT_VLLM_KERNELS"
UINT4 = 4 << 8 | 8 << 17 | 1 << 50
"""The id of vLLM's scalar type `uint4b8`: 4 bits, a bias of 8, and the default rule for NaN."""
FP8 = torch.float8_e4m3fn


@cache
def vllm_ops() -> Any:
    """vLLM's kernel library, loaded alone. That is quick, and works under other torch releases."""
    if not (path := os.environ.get(LIBRARY_VARIABLE)):
        if not (spec := find_spec("vllm")) or not spec.origin:
            hint = f"pip install vllm, or point {LIBRARY_VARIABLE} at its kernel library"
            raise Error("this peer is a part of vLLM, which is not installed", hint=hint)
        path = str(Path(spec.origin).with_name("_C_stable_libtorch.abi3.so"))
    try:
        torch.ops.load_library(path)
    except OSError as error:
        hint = "it must be that of vLLM 0.26 or later"
        raise Error(f"cannot load vLLM's kernels: {error.__cause__ or error}", hint=hint) from None
    return torch.ops._C


def require_humming() -> None:
    if not find_spec("humming"):
        raise Error("Humming is not installed", hint="pip install humming-kernels")


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes - 8).float() * scales.float().repeat_interleave(_group(codes, scales), 0)


def _group(codes: Tensor, scales: Tensor) -> int:
    return len(codes) // len(scales)


def _words(codes: Tensor) -> Tensor:
    """GPTQ's packing: K/8 x N words, with the first row in the low bits."""
    codes = codes.reshape(-1, 8, codes.shape[1])
    words = torch.zeros_like(codes[:, 0])
    for i in range(8):
        words |= codes[:, i] << 4 * i
    return words


def _marlin_words(codes: Tensor) -> Tensor:
    """What `gptq_marlin_repack` gives. That kernel comes as PTX, which an older driver refuses.

    Marlin stores tiles of 16 x 64 codes in the order in which a warp feeds them to tensor cores. In
    a tile, row = 8 * row_half + 2 * pair + odd, and column = 16 * word + 8 * column_half + in_half.
    Lane 4 * in_half + pair holds four words, whose nibbles count through (odd, column_half,
    row_half).
    """
    k, n = codes.shape
    tiles = codes.reshape(k // 16, 2, 4, 2, n // 64, 4, 2, 8)
    tile_row, row_half, pair, odd, tile_column, word, column_half, in_half = range(8)
    nibbles = tiles.permute(odd, column_half, row_half, tile_row, tile_column, in_half, pair, word)
    return _words(nibbles.reshape(8, -1)).reshape(k // 16, 2 * n)


def _column_major(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous().t()


def _in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in FP8, and a float32 scale for each row."""
    quantized, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    vllm_ops().dynamic_per_token_scaled_fp8_quant(quantized, x, scales, None)
    return quantized, scales


def cublas(codes: Tensor, scales: Tensor) -> Prepared:
    return [dequantized(codes, scales).to(scales.dtype).T.contiguous()], lambda x, w: x @ w.T


def marlin(codes: Tensor, scales: Tensor) -> Prepared:
    gemm, (k, n) = vllm_ops().marlin_gemm, codes.shape
    order = [i + 8 * j for i in range(8) for j in range(8)]
    scales = scales.reshape(-1, 64)[:, order].reshape(-1, n).contiguous()
    locks = codes.new_zeros(torch.cuda.get_device_properties(codes.device).multi_processor_count)
    fixed = {"workspace": locks, "b_type_id": UINT4, "size_n": n, "size_k": k, "is_k_full": True}
    fixed |= {"use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}
    # Its optional arguments differ between releases, so they are matched by name.
    names = [x.name for x in gemm.default._schema.arguments]

    def run(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
        given = fixed | {"a": x, "b_q_weight": w, "b_scales": scales, "size_m": len(x)}
        return gemm(*map(given.get, names))

    return [_marlin_words(codes), scales], run


def machete(codes: Tensor, scales: Tensor) -> Prepared:
    ops, group = vllm_ops(), _group(codes, scales)

    def run(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
        return ops.machete_mm(x, w, UINT4, None, scales, None, group, None, None, None)

    words = ops.machete_prepack_B(_column_major(_words(codes)), scales.dtype, UINT4, scales.dtype)
    return [words, scales], run


def w4a8(codes: Tensor, scales: Tensor) -> Prepared:
    """A scale is split into FP8 for its group and float32 for its column. `run` quantizes `x`."""
    ops, group = vllm_ops(), _group(codes, scales)
    words = ops.cutlass_encode_and_reorder_int4b(_column_major(_words((codes - 8) & 15)))
    by_group, by_column = _in_fp8(scales.T.contiguous())
    # A code times its group's scale must fit in FP8, so a factor of 8 moves to the column's scale.
    by_group = ops.cutlass_pack_scale_fp8((by_group.float() / 8).T.contiguous().to(FP8))
    by_column = by_column * 8

    def run(x: Tensor, w: Tensor, by_group: Tensor) -> Tensor:
        x, by_row = _in_fp8(x)
        return ops.cutlass_w4a8_mm(x, w, by_group, group, by_column, by_row, None, None)

    return [words, by_group], run


def humming(codes: Tensor, scales: Tensor, rows: Sequence[int], in_fp8: bool = False) -> Prepared:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    k, n = codes.shape
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": _group(codes, scales), "sym": True}
    inputs = {"dtype": "float8e4m3"} if in_fp8 else None
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=gptq, input_config=inputs, torch_dtype=scales.dtype
    ).cuda()
    layer.load_from_tensors({"qweight": _words(codes), "scales": scales})
    layer.transform()
    # It compiles every entry of its table, so those for other numbers of rows are dropped.
    entries = get_heuristics_config(layer.humming_config)
    table = json.dumps([x for x in entries if any(x[0] <= count <= x[1] for count in rows)])
    rest = {key: getattr(layer, key, None) for key in ("zero_point", "weight_scale_2", "locks")}

    def run(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
        return humming_forward(layer.humming_config, x, w, scales, tuning_config=table, **rest)

    return [layer.weight.data, layer.weight_scale.data], run
