"""A float model's forward pass as one graph, with the place at which each matrix is multiplied."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint, StoredArray, StoredWeight
from fusewright.engine.tracing import END_ROLES, ModelTracer
from fusewright.ir.dtypes import F32, I32, Array
from fusewright.ir.evaluate import evaluate
from fusewright.ir.graph import Input, Node
from fusewright.models.network import Network
from fusewright.models.uses import Product
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import trace


class Site(NamedTuple):
    """An input, with the stored matrices that multiply it and nothing else."""

    x: Node
    experts: Node | None
    """[tokens, top_k]. Then `x` has one row for each token, or one for each of its experts."""
    names: list[str]
    products: list[Product]


class TracedModel(ModelTracer):
    """Every weight is an argument in float32, so that a dequantized one can take its place."""

    def __init__(self, checkpoint: Checkpoint, network: Network):
        super().__init__(checkpoint, None)
        self.arrays: dict[str, StoredArray] = {}
        """The weights as they are stored, by their names in the checkpoint."""
        self.weights: dict[str, StoredWeight] = {}
        """By the network's names. Several may be views of one array."""
        self.requests: Counter[str] = Counter()
        """How often the network has asked for each."""
        self.exact: set[str] = set()
        self.ends: dict[str, str] = {}
        """The name of the embedding's array and of the head's, by role."""
        self.program = self.trace(network, prefers_fp16=False)

    def name_of(self, weight: str) -> str:
        return self.weights[weight].parts["values"].name

    def argument_name(self, node: Node) -> str | None:
        """That of the array, if the node is a weight."""
        stored = self.bind.get(node.position) if isinstance(node, Input) else None
        return stored.name if stored else None

    def stored_rows(self, weight: str) -> Array:
        """For each row of a matrix or element of a vector, its flat place in the stored array."""
        stored = self.weights[weight]
        shape = (*stored.shape[:-1], 1) if len(stored.shape) > 1 else stored.shape
        numbers = np.arange(math.prod(shape), dtype=I32).reshape(shape)
        rows = np.asarray(evaluate(trace(stored.view, numbers), numbers))
        return rows[..., 0] if len(shape) > 1 else rows

    def sites(self, names: Collection[str]) -> list[Site]:
        """Those of these arrays. One that has several inputs, or is reshaped first, has no site."""
        uses: dict[str, list[Product]] = {}
        for product in self.uses.products:
            uses.setdefault(self.name_of(product.weight), []).append(product)
        multiplied = {x.weight for x in self.uses.products}
        otherwise = {self.name_of(x) for x in self.weights if x not in multiplied}
        sites: dict[tuple[Node, Node | None], Site] = {}
        for name, products in uses.items():
            inputs = {(x.x, x.experts) for x in products}
            is_plain = name not in otherwise or name == self.ends.get("embedding")
            if name in names and len(inputs) == 1 and is_plain:
                site = sites.setdefault(key := inputs.pop(), Site(*key, [], []))
                site.names.append(name)
                site.products.extend(products)
        return [*sites.values()]

    def _weight(self, name: str, *shape: int, role: str, is_exact: bool) -> Tensor:
        self.weights[name] = weight = self._quantized_weight(self._stored.weight(name, shape), None)
        stored = weight.parts["values"]
        self.requests[name] += 1
        self.exact.update([stored.name] * is_exact)
        if role in END_ROLES:
            self.ends.setdefault(role, stored.name)
        if (key := (stored.name,)) not in self._decoded:
            self.arrays[stored.name] = stored
            wide = replace(weight, parts={"values": replace(stored, dtype=F32)})
            self._decoded[key] = self._bind_and_decode(wide)
        return weight.view(self._decoded[key])

    def _is_narrow(self, width: int) -> bool:
        return False
