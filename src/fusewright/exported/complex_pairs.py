"""Complex numbers as two real tensors, for the models that spell RoPE with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_MOVES = "to", "unsqueeze", "squeeze", "transpose", "view", "reshape", "expand", "contiguous"


class Pairs:
    """It stands in for a complex tensor while a module is traced."""

    def __init__(self, real: torch.Tensor, imag: torch.Tensor):
        self.real, self.imag = real, imag
        self.shape, self.ndim, self.device = real.shape, real.ndim, real.device

    def __mul__(self, other: Any) -> Pairs:
        if not isinstance(other, Pairs):
            return Pairs(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return Pairs(real, self.real * other.imag + self.imag * other.real)

    def __getitem__(self, key: Any) -> Pairs:
        return Pairs(self.real[key], self.imag[key])

    def __getattr__(self, name: str) -> Callable[..., Pairs]:
        if name not in _MOVES:
            raise AttributeError(f"it takes `{name}` of complex numbers")
        parts = self.real, self.imag
        return lambda *args, **named: Pairs(*(getattr(x, name)(*args, **named) for x in parts))

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is not torch.view_as_real:
            raise TypeError(f"it takes `{fn.__name__}` of complex numbers")
        return torch.stack([args[0].real, args[0].imag], -1)


MAKERS: dict[Any, Callable[..., Pairs]] = {
    torch.view_as_complex: lambda x: Pairs(x[..., 0], x[..., 1]),
    torch.polar: lambda length, angle: Pairs(length * angle.cos(), length * angle.sin()),
}
"""What takes the place of each function of torch that makes complex numbers."""
