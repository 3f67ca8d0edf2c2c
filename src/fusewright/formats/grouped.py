"""Formats of several arrays, with a scale and a zero for each group along K.

The size of a group follows from the shapes. Only where it does not divide K is `group_size` needed.
"""

from __future__ import annotations

from typing import Any

from fusewright.errors import Error
from fusewright.formats.bits import agree, fields, merged, runs, stream
from fusewright.formats.define import bf16, f16, f32, i8, i32, weight_format
from fusewright.ir.dtypes import F32, I32
from fusewright.tensor.arrange import repeat, take_along_axis
from fusewright.tensor.core import Tensor
from fusewright.tensor.nodes import user_line
from fusewright.tensor.sizes import same, same_shape

floats = f16 | bf16 | f32
RTP_GROUPS = (32, 64, 128)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise Error(problem, at=user_line())


def _check_columns(codes: Tensor, scales: Tensor) -> None:
    held, scaled = codes.shape[-1], scales.shape[-1]
    _require(agree(held, scaled), f"the codes have N = {held}, but the scales have N = {scaled}")


def _or_one(size: Any) -> Any:
    return 1 if same(size, 0) else size


def _spread(
    terms: Tensor, depth: int, group_size: int | None, groups: Tensor | None = None
) -> Tensor:
    """[..., groups, N] as [..., K, N]."""
    if groups is not None:
        return take_along_axis(terms, groups[..., None], axis=-2)
    count = terms.shape[-2]
    if same(depth, 0) and same(count, 0):
        return terms
    size = depth if group_size == -1 else group_size
    size = depth // _or_one(count) if size is None else size
    whole = not isinstance(size * count, int) or (size > 0 and count == -(-depth // size))
    _require(
        whole,
        f"{count} groups of scales do not divide K = {depth}"
        + (f" in groups of {size}" if group_size else ""),
    )
    return repeat(terms, size, axis=-2)[..., :depth, :]


def _scaled(
    codes: Tensor,
    zeros: Tensor | int,
    scales: Tensor,
    group_size: int | None,
    groups: Tensor | None = None,
) -> Tensor:
    depth = codes.shape[-2]
    _check_columns(codes, scales)
    if groups is not None:
        _require(agree(groups.shape[-1], depth), f"g_idx {groups.shape} must cover K = {depth}")
    if isinstance(zeros, Tensor):
        alike = all(map(agree, zeros.shape[-2:], scales.shape[-2:]))
        _require(alike, f"there are {zeros.shape[-2:]} zeros for {scales.shape[-2:]} scales")
        zeros = _spread(zeros.astype(I32), depth, group_size, groups)
    return (codes.astype(I32) - zeros).astype(scales.dtype) * _spread(
        scales, depth, group_size, groups
    )


def _evens_first(words: Tensor) -> Tensor:
    """Nibbles 0 to 7 of a word hold values 0, 2, 4, 6, 1, 3, 5, 7."""
    return merged(runs(fields(words, 4), 4).mT, 3)


@weight_format(name="gptq")
class Gptq:
    qweight = i32["K*bits/32", "N"]
    qzeros = i32["groups", "N*bits/32"]
    scales = floats["groups", "N"]
    g_idx = i32["K"] | None

    def decode(
        self, *, version: int = 1, borrows: bool = False, group_size: int | None = None
    ) -> Tensor:
        """Version 1 stores each zero less one. With `borrows`, that was taken off whole words."""
        bits, words = 32 * self.qzeros.shape[-1] // _or_one(self.scales.shape[-1]), self.qzeros
        _require(
            isinstance(bits, int) and bits in (2, 3, 4, 8),
            f"qzeros {words.shape} hold no 2, 3, 4 or 8 bits for scales {self.scales.shape}",
        )
        _require(version in (1, 2), f"version must be 1 or 2, but got {version!r}")
        if version == 1 and borrows and bits != 3:
            words, version = words + 0xFFFFFFFF // ((1 << bits) - 1), 2
        zeros = stream(words, bits) + (2 - version) & (1 << bits) - 1
        return _scaled(stream(self.qweight.mT, bits).mT, zeros, self.scales, group_size, self.g_idx)


@weight_format(name="awq")
class Awq:
    qweight = i32["K", "N/8"]
    qzeros = i32["groups", "N/8"]
    scales = floats["groups", "N"]

    def decode(self, *, group_size: int | None = None) -> Tensor:
        return _scaled(
            _evens_first(self.qweight), _evens_first(self.qzeros), self.scales, group_size
        )


@weight_format(name="compressed_tensors")
class CompressedTensors:
    weight_packed = i32["N", "K*bits/32"]
    weight_scale = floats["N", "groups"]
    weight_zero_point = i32["N*bits/32", "groups"] | None
    weight_g_idx = i32["K"] | None

    def decode(
        self, *, bits: int = 4, depth: int | None = None, group_size: int | None = None
    ) -> Tensor:
        """`depth` is K, if the last word of a row is not full."""
        _require(bits in range(1, 9), f"bits must be from 1 to 8, but got {bits!r}")
        words, scales, zeros = self.weight_packed, self.weight_scale.mT, self.weight_zero_point
        # Before version 0.18 no code crossed a word, which takes more words at some widths.
        crosses = depth is None or same(words.shape[-1], -(-depth * bits // 32))

        def unpacked(x: Tensor) -> Tensor:
            return stream(x, bits) if crosses else merged(fields(x, bits))

        middle = 1 << bits - 1 if zeros is None else unpacked(zeros.mT)[..., : scales.shape[-1]]
        return _scaled(
            unpacked(words)[..., :depth].mT, middle, scales, group_size, self.weight_g_idx
        )


def _offset(signed: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """RTP-LLM's zero is a float, added after scaling."""
    depth, count = signed.shape[-2], scales.shape[-2]
    _check_columns(signed, scales)
    known = isinstance(depth, int) and isinstance(count, int)
    fits = not known or any(depth == size * count for size in RTP_GROUPS)
    _require(fits, f"{count} groups of scales must each cover 32, 64 or 128 of K = {depth}")
    _require(
        zeros is None or same_shape(zeros.shape, scales.shape),
        "zeros must have the shape of scales",
    )
    values = signed.astype(F32) * _spread(scales, depth, None)
    return (values if zeros is None else values + _spread(zeros, depth, None)).astype(scales.dtype)


@weight_format(name="rtp_plain")
class RtpPlain:
    packed = i8["K", "N/2"]
    scales = floats["groups", "N"]
    zeros = floats["groups", "N"] | None

    def decode(self) -> Tensor:
        return _offset(
            (merged(fields(self.packed, 4)) ^ 8).astype(I32) - 8, self.scales, self.zeros
        )


@weight_format(name="rtp_ck")
class RtpComposableKernel:
    packed = i8["N", "K/2"]
    scales = floats["N", "groups"]
    zeros = floats["N", "groups"] | None

    def decode(self) -> Tensor:
        nibbles = merged(runs(runs(merged(fields(self.packed, 4)), 8), 4).mT, 3)
        zeros = None if self.zeros is None else self.zeros.mT
        return _offset(nibbles.mT.astype(I32) - 8, self.scales.mT, zeros)
