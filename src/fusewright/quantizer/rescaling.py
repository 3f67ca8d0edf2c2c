"""Moves a scale for each input out of the weights that produce it, and into those that read it.

The model computes the same, but rounds better. Scaling input k's weights by s makes their error
count for 1 / s^2, while they widen the steps of the block that they share. If c is what an input's
error costs after feedback, and m is its mean squared weight, the error of a block goes as
`sum(m * s^2) * sum(c / s^2)`, which is least at `s = (c / m) ** 0.25`. So an input that costs 16
times as much as its neighbours gets weights twice as large, and its norm's weight is halved.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fusewright.feedback.device import Device
from fusewright.formats.search import inverse
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.expr import postorder
from fusewright.ir.graph import Node
from fusewright.models.uses import Source
from fusewright.quantizer.stages import Stream
from fusewright.quantizer.statistics import of_each_expert, pooled
from fusewright.quantizer.traced import Site, TracedModel
from fusewright.quantizer.weights import Rescaling, Weights
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor

MOST = 16.0
"""No scale goes further from 1, so that 16-bit floats still hold weights and activations."""


class Move(NamedTuple):
    source: Source
    site: Site
    """One whose input is proportional to the source."""
    readers: list[str]
    """All the matrices that read such an input."""
    is_by_expert: bool
    """Whether the source is a stack of experts, each of which has its own scales."""


def moves(model: TracedModel, names: Collection[str]) -> list[Move]:
    """Those that help some of the arrays `names`, and change nothing that the model computes.

    The head is left alone, since the embedding or a multi-token head may share it or its input.
    """
    by_origin: dict[Node, list[Site]] = {}
    for site in model.sites(model.arrays.keys() - {*model.ends.values()}):
        if source := model.uses.sources.get(site.x):
            by_origin.setdefault(source.origin, []).append(site)
    readers, found = _readers(model), []
    for origin, sites in by_origin.items():
        helped = [x for x in sites if any(name in names for name in x.names)]
        source = model.uses.sources[sites[0].x]
        ends = {product.result for x in sites for product in x.products}
        is_own = all(model.requests[x] == 1 for x in source.weights)
        if helped and is_own and _ends_in(origin, ends, readers):
            is_by_expert = len(model.weights[source.weights[0]].shape) > 2
            found.append(Move(source, helped[0], [y for x in sites for y in x.names], is_by_expert))
    return found


def _readers(model: TracedModel) -> dict[Node, list[Node]]:
    readers: dict[Node, list[Node]] = {}
    for node in model.program.nodes:
        for each in node.inputs:
            readers.setdefault(each, []).append(node)
    return readers


def _ends_in(origin: Node, ends: Collection[Node], readers: Mapping[Node, list[Node]]) -> bool:
    """Whether every path from `origin` meets one of `ends`, and not, say, the residual."""
    reached = postorder([origin], lambda x: () if x in ends else readers.get(x, ()))
    return all(x in ends or x in readers for x in reached)


def scales_for(device: Device, weights: Weights, move: Move, stream: Stream) -> Array:
    """A scale for each row of the source: [rows], or [experts, rows] if those are experts' own."""
    each = [_mean_squares(device, weights, x) for x in move.readers]
    if move.is_by_expert:
        squares, count = np.sum(each, 0), len(each[0])
        costs = np.stack([x.pivots for x in of_each_expert(device, move.site, stream, count)])
    else:
        squares = np.sum([x.mean(0) for x in each], 0)
        costs = pooled(device, move.site, stream).pivots
    if (rows := move.source.rows) is not None:
        costs, squares = np.bincount(rows, costs), np.bincount(rows, squares)
    logs = (np.log(costs) - np.log(squares + 1e-3)) / 4
    return np.asarray(np.exp(logs - logs.mean(-1, keepdims=True)).clip(1 / MOST, MOST), F32)


def _mean_squares(device: Device, weights: Weights, name: str) -> Array:
    """[experts or 1, inputs]. Each row counts alike, since it has scales of its own."""
    matrix = weights.floats(name)
    stack = matrix.reshape(math.prod(matrix.shape[:-2]), *matrix.shape[-2:])
    return to_numpy(device(_relative_squares, "e n k", stack))


def _relative_squares(stack: Tensor) -> Tensor:
    squares = stack * stack
    return (squares * materialize(inverse(squares.mean(-1, keepdims=True)))).mean(1)


def rescaling(model: TracedModel, scaled: Iterable[tuple[Move, Array]]) -> Rescaling:
    made = Rescaling({}, {}, {})
    for (source, _, readers, _), scales in scaled:
        by_input = scales if source.rows is None else scales[source.rows]
        made.columns.update(dict.fromkeys(readers, by_input))
        for weight, offset in zip(source.weights, (source.offset, 0), strict=False):
            stored, places = model.arrays[model.name_of(weight)], model.stored_rows(weight)
            if len(stored.shape) > 1:
                factors = made.rows.setdefault(stored.name, np.ones(stored.shape[:-1], F32))
                factors.reshape(-1)[places] = 1 / scales
            else:
                terms = made.added.setdefault(stored.name, np.zeros(stored.shape, F32))
                terms[places] = (np.asarray(stored).astype(F32)[places] + offset) * (1 / scales - 1)
    return made
