"""Cutting a program into stages, each of which is a program of its own."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.ir.expr import postorder
from fusewright.ir.graph import Compute, Input, Node, Program, Scanned, Update
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.signature import Parameter
from fusewright.ir.sorting import Sorting


def needed_for(results: Iterable[Node], given: Container[Node]) -> list[Node]:
    """The nodes behind `results`, inputs first, back to those that are `given`."""
    return [*postorder(results, lambda x: () if x in given else x.inputs)]


def extracted(
    whole: Program, results: Sequence[Node], given: Mapping[Node, str]
) -> tuple[Program, list[Node]]:
    """A copy of the nodes behind `results`, and the node of `whole` for each of its arguments.

    It takes those of the arguments of `whole` that it needs, and those of `given`, by these names.
    """
    new: dict[Node, Node] = {}
    parameters: list[Parameter] = []
    arguments: list[Node] = []
    rewrite = Rewriter(loads=lambda e: new[e.attr][e.indices])
    for node in needed_for(results, given):
        if node in given or isinstance(node, Input):
            new[node] = Input(shape=node.shape, dtype=node.dtype, position=len(parameters))
            arguments.append(node)
            if isinstance(node, Input) and node not in given:
                parameters.append(whole.parameters[node.position])
            else:
                parameters.append(Parameter(given[node], node.shape, node.dtype))
            continue
        changes: dict[str, Any] = {}
        if isinstance(node, Compute | Update | Sorting):
            changes["body"] = rewrite(node.body)
        if isinstance(node, Update):
            changes |= {"base": new[node.base], "target": (*map(rewrite.index, node.target),)}
            changes["only_if"] = rewrite(node.only_if)
        if isinstance(node, Scanned):
            changes["recurrence"] = node.recurrence.rewritten(rewrite)
        new[node] = replace(node, **changes)
    return Program(whole.name, tuple(parameters), tuple(new[x] for x in results), True), arguments
