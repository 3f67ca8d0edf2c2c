"""One step of a network over some tokens: its inputs, its weights and its KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Protocol

from fusewright.ir import dtypes
from fusewright.ir.dtypes import F16, F32, Array, DType
from fusewright.tensor.arrange import arange, concat, materialize, repeat, split
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import cos, rsqrt, sin, where
from fusewright.tensor.reductions import matmul, softmax


class Weights(Protocol):
    def __call__(self, name: str, *shape: int, role: str = "") -> Tensor:
        """A matrix is [..., outputs, inputs]. Its role is "end", "router", "up" or "down".

        A branch of the residual goes "up" into heads or hidden columns, and "down" from them.
        A rank may get only its share of those, and then asks for "down" by the inputs that it has.
        """


@dataclass
class Step:
    """Tensors are [sequences, tokens, ...]. All but a matmul's operands is f32."""

    weight: Weights
    holds: Callable[[str], bool]
    """Whether the checkpoint has a weight that it need not have."""
    new_cache: Callable[[int, int, DType], Tensor]
    """From the number of heads and their size, the argument [lanes, heads, slots, size]."""
    multiplies_halves: bool
    tokens: Tensor
    positions: Tensor
    lanes: Tensor
    """Which of the cache's lanes each sequence has."""
    wanted: Tensor
    """Which tokens, counted through all sequences, need logits."""
    summed: Callable[[Tensor], Tensor] = lambda part: part
    """From one rank's part of a sum to the whole."""
    leads: bool = True
    """Whether this rank adds the terms that must be counted once."""
    filled: list[Tensor] = field(default_factory=list)
    precision: DType = F32
    """That of the last weight."""

    def operand(self, x: Tensor, weight: Tensor) -> Tensor:
        self.precision = weight.dtype
        return x.astype(weight.dtype if self.multiplies_halves else F32)

    def linear(self, x: Tensor, name: str, outputs: int, role: str) -> Tensor:
        weight = self.weight(f"{name}.weight", outputs, x.shape[-1], role=role)
        return matmul(self.operand(x, weight), weight.T, dtype=F32)

    def up(self, x: Tensor, name: str, outputs: int, bias: bool) -> Tensor:
        """Into heads or hidden columns."""
        y = self.linear(x, name, outputs, "up")
        return y + self.weight(f"{name}.bias", outputs, role="up") if bias else y

    def down(self, x: Tensor, name: str, outputs: int, bias: bool) -> Tensor:
        """Back from them. The result may only be scaled on its way to `residual`."""
        y = self.linear(x, name, outputs, "down")
        offset = self.weight(f"{name}.bias", outputs) if bias else None
        return y + offset if offset is not None and self.leads else y

    def residual(self, x: Tensor, first: Tensor, *others: Tensor) -> Tensor:
        """`x` plus its branches."""
        return self.summed(reduce(add, others, x + first if self.leads else first))

    def embed(self, name: str, vocabulary: int, width: int, gain: float = 1) -> Tensor:
        table = self.weight(f"{name}.weight", vocabulary, width, role="end")
        # In memory, this and the angles make every layer's kernels the same.
        return materialize(table[self.tokens].astype(F32) * gain)

    def last(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1])[self.wanted]

    def rms_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        scale = rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
        return x * scale * self.weight(f"{name}.weight", x.shape[-1])

    def layer_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        centered = self.rms_norm(x - x.mean(axis=-1, keepdims=True), name, epsilon)
        return centered + self.weight(f"{name}.bias", x.shape[-1])

    def rotation(self, frequencies: Array) -> Callable[[Tensor], Tensor]:
        """RoPE on [..., heads, size]. It pairs the halves of the values that it has angles for."""
        angles = self.positions[..., None, None].astype(F32) * frequencies.astype(F32)
        cosine, sine, half = materialize(cos(angles)), materialize(sin(angles)), len(frequencies)

        def rotate(x: Tensor) -> Tensor:
            a, b, rest = split(x, [half, 2 * half], axis=-1)
            return concat([a * cosine - b * sine, b * cosine + a * sine, rest], axis=-1)

        return rotate

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None = None,
        wide_keys: bool = False,
    ) -> Tensor:
        """Adds keys and values to the next layer's cache, and gives all heads side by side."""
        *_, heads, size = q.shape
        dtype = F16 if dtypes.is_half(self.precision) else F32
        keys = self._cached(k, heads, F32 if wide_keys else dtype)
        values = self._cached(v, heads, dtype)
        queries = q.swapaxes(1, 2).astype(keys.dtype if self.multiplies_halves else F32)
        scores = matmul(queries, keys.mT, dtype=F32) * scale
        slots, here = arange(keys.shape[2]), self.positions[:, None, :, None]
        visible = slots <= here if window is None else (slots <= here) & (slots > here - window)
        weights = softmax(where(visible, scores, -math.inf)).astype(values.dtype)
        return matmul(weights, values, dtype=F32).swapaxes(1, 2).reshape(*q.shape[:2], heads * size)

    def _cached(self, new: Tensor, heads: int, dtype: DType) -> Tensor:
        cache = self.new_cache(new.shape[2], new.shape[3], dtype)
        self.filled.append(cache.at[self.lanes[:, None], :, self.positions].set(new))
        return repeat(self.filled[-1][self.lanes], heads // new.shape[2], axis=1)


def in_heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
