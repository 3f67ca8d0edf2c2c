"""Cuts a forward pass before each matrix that is to be quantized, and runs it a stage at a time.

A stage ends with the inputs of the matrices that need nothing but earlier stages. Those matrices
can then be quantized, and the next stage starts by multiplying them. A Llama layer has four stages,
which end with the inputs of Q, K and V, of the output, of gate and up, and of down. Besides those
inputs, a stage passes on the tensors with a row for each token that later ones need, such as the
residual. Masks, RoPE's tables and KV caches are made anew. Stages that are alike share their code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.driver.executable import Executable
from fusewright.feedback.device import Device
from fusewright.ir.dtypes import I32, Array
from fusewright.ir.graph import Input, Node, Update, fingerprint
from fusewright.ir.signature import Parameter
from fusewright.ir.subgraph import extracted, needed_for
from fusewright.models.state import PAGE, RECURRENT
from fusewright.quantizer.traced import Site, TracedModel

BATCH = 2048
"""The tokens of one call."""
WeightOf: TypeAlias = Callable[[str], Memory]


class Stream(NamedTuple):
    """Some windows of text, on their way through the stages."""

    windows: Array
    """Token ids, as [windows, length]."""
    values: dict[Node, Memory]


class Stage(NamedTuple):
    sites: list[Site]
    """Those whose inputs it gives. The last stage has none, and gives the logits."""
    outputs: list[Node]
    given: list[Node]
    weights: list[str]
    """The arrays that it reads."""
    live: set[Node]
    """What its sites and the later stages need."""


class Stages:
    def __init__(self, device: Device, model: TracedModel, sites: Sequence[Site]):
        self._device, self._model, self.logits = device, model, model.program.results[0]
        self.each = _cut(model, sites)
        self._by_fingerprint: dict[object, Executable] = {}
        self._compiled: dict[int, tuple[Executable, list[Node]]] = {}
        self._constants: dict[object, Memory] = {}

    def run(self, number: int, stream: Stream, weight_of: WeightOf) -> Stream:
        stage, (executable, arguments) = self.each[number], self._executable(number)
        weights, (count, length) = {x: weight_of(x) for x in stage.weights}, stream.windows.shape
        made = {
            x: self._device.empty((count * length, *(n.offset for n in x.shape[1:])), x.dtype)
            for x in stage.outputs
        }
        for first in range(0, count, step := max(BATCH // length, 1)):
            windows = stream.windows[first : first + step]
            rows, args, pools = slice(first * length, first * length + windows.size), [], []
            for node in arguments:
                if name := self._model.argument_name(node):
                    args.append(weights[name])
                elif isinstance(node, Input):
                    args.append(self._input(self._model.program.parameters[node.position], windows))
                    pools += args[-1:] * self._is_paged(node)
                else:
                    args.append(stream.values[node][rows])
            executable(*args, out=[*(x[rows] for x in made.values()), *pools])
        values = stream.values | made
        return Stream(stream.windows, {x: values[x] for x in values if x in stage.live})

    def _is_paged(self, node: Node) -> bool:
        if not isinstance(node, Input) or node.position not in self._model.states:
            return False
        return not self._model.program.parameters[node.position].name.startswith(RECURRENT)

    def _executable(self, number: int) -> tuple[Executable, list[Node]]:
        if number not in self._compiled:
            stage, whole = self.each[number], self._model.program
            given = dict.fromkeys(stage.given, "")
            needed = needed_for(stage.outputs, given)
            updates = {x.base: x for x in needed if isinstance(x, Update)}
            pools = [updates[x] for x in needed if self._is_paged(x)]
            program, arguments = extracted(whole, [*stage.outputs, *pools], given)
            unnamed = (x._replace(name=f"x{i}") for i, x in enumerate(program.parameters))
            program = replace(program, parameters=tuple(unnamed))
            if (key := fingerprint(program)) not in self._by_fingerprint:
                donated = [i for i, x in enumerate(arguments) if self._is_paged(x)]
                self._by_fingerprint[key] = self._device.compile(program, donated)
            self._compiled[number] = self._by_fingerprint[key], arguments
        return self._compiled[number]

    def _input(self, parameter: Parameter, windows: Array) -> Memory:
        """What `engine/forward.py` describes, for sequences that each have pages of their own."""
        (count, length), role = windows.shape, parameter.name.rpartition(".")[2]
        blocks = math.ceil(length / PAGE)
        if role == "tokens":
            return self._device.put(windows.reshape(-1).astype(I32))
        if role.isdecimal():  # A state, of which only what has been written counts.
            pages = count * (1 if parameter.name.startswith(RECURRENT) else blocks)
            sizes = (x.offset for x in parameter.shape[1:])
            return self._device.empty((pages, *sizes), parameter.dtype)
        if (key := (role, count, length)) not in self._constants:
            tokens, table = np.arange(windows.size), np.arange(count * blocks).reshape(count, -1)
            made = {"positions": tokens % length, "sequences": tokens // length, "table": table}
            made |= {"pages": table.repeat(PAGE, 1)[:, :length].ravel(), "slots": np.arange(count)}
            made |= {"wanted": tokens, "sampled": tokens, "offsets": np.arange(count + 1) * length}
            self._constants[key] = self._device.put(made[role].astype(I32))
        return self._constants[key]


def _cut(model: TracedModel, sites: Sequence[Site]) -> list[Stage]:
    """A node's level is the greatest number of sites on a path to it."""
    logits, results = model.program.results[0], {x.result for site in sites for x in site.products}
    levels: dict[Node, int] = {}
    weighted: set[Node] = set()
    for node in needed_for([logits], ()):
        levels[node] = max((levels[x] for x in node.inputs), default=0) + (node in results)
        if model.argument_name(node) or not weighted.isdisjoint(node.inputs):
            weighted.add(node)
    counts = {model.program.parameters[0].shape[0], logits.shape[0]}

    def can_pass_on(node: Node) -> bool:
        has_rows = bool(node.shape) and node.shape[0] in counts
        return node in weighted and has_rows and all(x.constant for x in node.shape[1:])

    by_level: dict[int, list[Site]] = {}
    for site in (x for x in sites if x.products[0].result in levels and can_pass_on(x.x)):
        by_level.setdefault(levels[site.products[0].result], []).append(site)
    stages: list[Stage] = []
    makers: dict[Node, int] = {}
    for own in (*(by_level[x] for x in sorted(by_level)), []):
        wanted = [x for site in own for x in _inputs(model, site)] or [logits]
        needed = needed_for(wanted, makers)
        given = [x for x in needed if x in makers]
        for node in given:
            earlier = stages[makers[node] :]
            earlier[0].outputs.extend([node] * (node not in earlier[0].outputs))
            for stage in earlier:
                stage.live.add(node)
        weights = [name for x in needed if (name := model.argument_name(x))]
        outputs = [x for x in dict.fromkeys(wanted) if x not in makers]
        makers |= {x: len(stages) for x in needed if x not in makers and can_pass_on(x)}
        stages.append(Stage(own, outputs, given, weights, {*wanted}))
    return stages


def _inputs(model: TracedModel, site: Site) -> list[Node]:
    residual = model.uses.residuals.get(site.products[0].result)
    return [x for x in (site.x, site.experts, residual.x if residual else None) if x is not None]
