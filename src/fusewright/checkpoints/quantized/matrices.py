"""Matrices of bytes or nibbles with a grid of scales, which several methods store alike."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight, swapped
from fusewright.checkpoints.quantized.method import Find
from fusewright.checkpoints.tensor_files import derived, reshaped, typed
from fusewright.formats.define import format_named
from fusewright.formats.scaled import Block
from fusewright.ir.dtypes import E4M3, F32, I8, U8, is_float

_CHANGES_INPUTS = "pre_quant_scale", "svdquant_lora_a", "weight_g_idx"


def spellings(module: str, suffixes: Sequence[str]) -> list[str]:
    """The names of a matrix's other tensors. A stack of experts is no module, and has no dot."""
    return [module + joint + x for x in suffixes for joint in (".weight_", "_", "_weight_")]


def has_any(name: str, suffixes: Sequence[str], tensors: Collection[str]) -> bool:
    if name.endswith(".weight"):
        return any(f"{name}_{x}" in tensors for x in suffixes)
    return any(x in tensors for x in spellings(name, suffixes))


def transposed(weight: StoredWeight) -> StoredWeight | None:
    """The transpose, if the weight has a byte for each value. Its arrays are copied when read."""
    if not weight.format or weight.format.name not in ("fp8", "int8"):
        return None

    parts = {
        name: derived(x, swapped(x.shape), x.dtype, lambda array: array.swapaxes(-1, -2).copy())
        for name, x in weight.parts.items()
    }
    options, (outputs, inputs) = {"block": swapped(weight.options["block"])}, weight.granularity
    shape = swapped(weight.shape)
    return StoredWeight(parts, shape, weight.format, options, granularity=(inputs, outputs))


class ScaledMatrix:
    """One matrix, or a stack of experts' matrices, on its way to a `StoredWeight`."""

    def __init__(self, module: str, shape: Shape, find: Find):
        self._module, self._shape, self._find = module, shape, find
        names = f"{module}.weight", module, *spellings(module, ["packed"])
        self.codes = self.first(names)
        for name in (module + joint + x for x in _CHANGES_INPUTS for joint in "._"):
            if stored := find(name, False):
                raise stored.error("changes the matrix's inputs, which is not supported")

    def first(self, names: Sequence[str]) -> StoredArray:
        """The first of these tensors that exists."""
        found = next(filter(None, (self._find(x, False) for x in names)), None)
        found = found or self._find(names[0], True)
        assert found
        return typed(found)

    def tensor(self, *suffixes: str) -> StoredArray:
        return self.first(spellings(self._module, suffixes))

    @property
    def has_nibbles(self) -> bool:
        return self.codes.dtype in (U8, I8) and self.codes.shape != self._shape

    def of_bytes(
        self, scales: StoredArray, block: Block = None, zeros: StoredArray | None = None
    ) -> StoredWeight:
        """Codes of int8 or float8. Blocks are as stated if that fits, and else divide evenly."""
        given = {"scales": scales, **({"zeros": zeros} if zeros else {})}
        parts = {"weight": self.codes, **{name: self._as_grid(x) for name, x in given.items()}}
        if self.codes.shape != self._shape or len(self._shape) < 2:
            raise self._mismatch(parts)
        pairs = list(zip(self._shape[-2:], parts["scales"].shape[-2:], strict=True))
        if not block or any(
            -(-n // x) != count for (n, count), x in zip(pairs, block, strict=True)
        ):
            if any(not count or n % count for n, count in pairs):
                stated = f" in blocks of {block[0]} x {block[1]}" if block else ""
                raise self._mismatch(parts, stated)
            block = pairs[0][0] // pairs[0][1], pairs[1][0] // pairs[1][1]
        outputs, inputs = (
            x if count > 1 else 1 for (_, count), x in zip(pairs, block, strict=True)
        )
        name = "int8" if self.codes.dtype == I8 else "fp8"
        return self._weight(name, parts, (outputs, inputs), block=block)

    def of_mxfp4(self, scales: StoredArray) -> StoredWeight:
        return self._of_nibbles("mxfp4_packed", {"scales": scales}, 32)

    def of_nvfp4(self, scales: StoredArray, whole: StoredArray, divides: bool) -> StoredWeight:
        if scales.dtype == U8:  # Some tools save a float8 as its byte.
            scales = derived(scales, scales.shape, E4M3, lambda x: x.view(E4M3))
        whole = self._as_grid(replace(whole, dtype=F32) if is_float(whole.dtype) else whole)
        parts = {"scales": scales, "tensor_scale": whole}
        weight = self._of_nibbles("nvfp4_packed", parts, 16, divides=divides)
        # A stack of gate and up matrices may have a scale for each half.
        return replace(weight, granularity=(self._rows_of_each(whole), 16))

    def _rows_of_each(self, grid: StoredArray) -> int:
        return self._shape[-2] // grid.shape[-2] if grid.shape[-2] > 1 else 1

    def _of_nibbles(
        self, name: str, terms: dict[str, StoredArray], group: int, **options: Any
    ) -> StoredWeight:
        *outer, depth = self._shape
        codes, shapes = self.codes, [(*outer, depth // 2), (*outer, depth // group)]
        fits = [codes.shape, terms["scales"].shape] == shapes and not depth % group
        if not fits or codes.dtype not in (U8, I8):
            raise self._mismatch({"weight": codes, **terms}, f" at 4 bits, in groups of {group}")
        return self._weight(name, {"weight": codes, **terms}, (1, group), **options)

    def _as_grid(self, scales: StoredArray) -> StoredArray:
        """As [..., row blocks, column blocks]. Tools leave out axes of size 1, or add some."""
        experts, shape = self._shape[:-2], scales.shape
        if math.prod(shape) == 1 and experts:
            count = math.prod(experts)
            grid = (*experts, 1, 1)
            return derived(scales, grid, scales.dtype, lambda x: x.repeat(count).reshape(grid))
        own = shape[len(experts) :]
        own = own[::2] if len(own) == 4 and own[1::2] == (1, 1) else own
        if shape[: len(experts)] != experts or len(own) > 2:
            raise self._mismatch({"weight": self.codes, "scales": scales})
        return reshaped(scales, (*experts, *own, 1, 1)[: len(experts) + 2])

    def _weight(
        self, name: str, parts: dict[str, StoredArray], cuts: tuple[int, int], **options: Any
    ) -> StoredWeight:
        return StoredWeight(parts, self._shape, format_named(name), options, granularity=cuts)

    def _mismatch(self, parts: dict[str, StoredArray], cause: str = "") -> Exception:
        return StoredWeight(parts, self._shape).mismatch(cause)
