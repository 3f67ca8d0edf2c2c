"""How a forward pass uses its weights, as its layers record it for the quantizer.

Calibration needs the input of each matrix. It can also move a scale for each input from a matrix
into the weights that produce that input, if the input is proportional to them. A norm's result is
proportional to the norm's weight. `silu(gate) * up` is proportional to the rows of `up_proj`, and
attention's result to those of `v_proj`, each of which serves several heads under GQA.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Node
from fusewright.tensor.core import Tensor


class Product(NamedTuple):
    """`result = x @ weight.mT`, or with `experts`, `x @ weight[experts].mT`."""

    weight: str
    x: Node
    result: Node
    experts: Node | None


class Source(NamedTuple):
    """Column i of a tensor is proportional to row `rows[i]` of all these weights together."""

    origin: Node
    """The tensor that was made from them directly."""
    weights: Sequence[str]
    offset: float = 0
    """It is added to the first weight, which is a norm's."""
    rows: Array | None = None
    """None stands for row i."""


class Residual(NamedTuple):
    """A branch's result is multiplied by `gain`, and added to `x`."""

    x: Node
    gain: float


class Uses:
    def __init__(self) -> None:
        self.products: list[Product] = []
        self.sources: dict[Node, Source] = {}
        self.residuals: dict[Node, Residual] = {}
        self._names: dict[Node, str] = {}

    def named(self, weight: Tensor, name: str) -> Tensor:
        self._names[weight.node] = name
        return weight

    def product(self, y: Tensor, x: Tensor, weight: Tensor, experts: Tensor | None) -> Tensor:
        """Records a matmul, unless its weight was reshaped or otherwise changed first."""
        if name := self._names.get(weight.node):
            ids = None if experts is None else experts.node
            self.products.append(Product(name, x.node, y.node, ids))
        return y

    def added(self, y: Tensor, x: Tensor, gain: float) -> None:
        self.residuals[y.node] = Residual(x.node, gain)

    def made_from(self, y: Tensor, *weights: str, offset: float = 0) -> Tensor:
        self.sources[y.node] = Source(y.node, weights, offset)
        return y

    def proportional(self, y: Tensor, x: Tensor, columns: Array | None = None) -> Tensor:
        """Records that column i of `y` is proportional to column `columns[i]` of `x`."""
        if (source := self.sources.get(x.node)) and source.rows is None:
            self.sources[y.node] = source._replace(rows=columns)
        return y
