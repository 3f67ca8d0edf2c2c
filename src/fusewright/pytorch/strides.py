"""Reading and writing tensors in the order in which torch lays them out."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.ir.signature import Shape
from fusewright.tensor.arrange import broadcast_to
from fusewright.tensor.core import Tensor

_TYPICAL_SIZE = 1009


def _typical(stride: int | torch.SymInt) -> int:
    """Comparing symbolic strides would add guards."""
    if isinstance(stride, int):
        return stride
    return int(stride.node.expr.subs(dict.fromkeys(stride.node.expr.free_symbols, _TYPICAL_SIZE)))


class Layout(NamedTuple):
    """A view of a tensor that is contiguous, if any is. Values are right whatever the order."""

    order: tuple[int, ...]
    """Axes from the outermost in memory."""
    repeated: tuple[int, ...]
    """Those with a stride of 0."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        long = [i for i, n in enumerate(tensor.shape) if not statically_known_true(n == 1)]
        repeated = [i for i in long if statically_known_true(tensor.stride(i) == 0)]
        moving = [i for i in long if i not in repeated]
        by_stride = iter(sorted(moving, key=lambda i: -_typical(tensor.stride(i))))
        order = (next(by_stride) if i in moving else i for i in range(tensor.ndim))
        return cls(tuple(order), tuple(repeated))

    @property
    def is_plain(self) -> bool:
        return not self.repeated and list(self.order) == sorted(self.order)

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    def shape(self, shape: Shape) -> list[object]:
        return [1 if i in self.repeated else shape[i] for i in self.order]

    def flatten(self, tensor: torch.Tensor) -> torch.Tensor:
        key = tuple(slice(1 if i in self.repeated else None) for i in range(tensor.ndim))
        return tensor[key].permute(self.order)

    def restore(self, flat: Tensor, shape: Shape) -> Tensor:
        return flat if self.is_plain else broadcast_to(flat.transpose(self.inverse), shape)
