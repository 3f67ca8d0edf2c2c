"""`Lowering`, the state that the passes hand on, and `Lowered`, what they leave in the end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fusewright.concurrency import cached_property
from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Constant, Input, Node, Program, ordered
from fusewright.ir.layout import Preferences
from fusewright.ir.limits import Limits
from fusewright.ir.plan import Allocation, Plan, Storage
from fusewright.ir.signature import Signature
from fusewright.ir.spec import Contraction, KernelSpec, Part
from fusewright.passes.fusion import in_place, old_values, promise
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.graph.rebuild import Trail
from fusewright.passes.launches.fills import Fills, Repack
from fusewright.passes.launches.plan import Planner
from fusewright.passes.weights.codebook_words import CodebookWords
from fusewright.passes.weights.exact_codes import use_exact_codes
from fusewright.passes.weights.int8 import use_int8
from fusewright.passes.weights.packing import PackedArray
from fusewright.passes.weights.repack import Repacker


class Lineage(NamedTuple):
    """For `fw.verify`: how a plan's memory stands for the program's values.

    It keeps no bound argument alive.
    """

    trail: Trail
    results: list[Node]
    stored: list[tuple[Node, ...]]
    """The nodes that each launch writes."""
    storage: dict[Node, Storage]
    holders: dict[PackedArray, PackedArray]
    """Each repacked value, and the array that holds it."""


class Lowered(NamedTuple):
    plan: Plan
    specs: list[KernelSpec]
    weights: list[Array | Repack]
    """Each weight of the plan: an array to copy as it lies, or the launch that makes it."""
    setup_specs: list[KernelSpec]
    """The kernels of those launches."""
    breaches: list[promise.Breach]
    lineage: Lineage


@dataclass
class Lowering:
    """A program on its way through the passes. The passes that set several fields are methods."""

    program: Program
    signature: Signature
    bound: Mapping[int, Array]
    donated: Set[int]
    preferences: Preferences
    activations: str
    limits: Limits
    """The target's limits, or tighter ones if its kernels had too many arrays under those."""
    results: list[Node]
    """The graph, as the nodes that the program returns."""
    trail: Trail
    kernels: list[Fused] = field(default_factory=list)
    aliases: dict[Node, Node] = field(default_factory=dict)
    """For each update that runs in place, the node whose memory it takes over."""
    breaches: list[promise.Breach] = field(default_factory=list)
    lowered: Lowered | None = None

    @property
    def int8(self) -> bool:
        return self.activations == "int8"

    def is_bound(self, node: Node) -> bool:
        """Whether the node's elements are known while compiling."""
        is_input = isinstance(node, Input) and node.position in self.bound
        return is_input or isinstance(node, Constant)

    def data(self, node: Node) -> Array:
        assert isinstance(node, Constant | Input)
        return node.held if isinstance(node, Constant) else self.bound[node.position]

    @cached_property
    def bound_nodes(self) -> dict[Node, Array]:
        """The finished graph's bound arguments and constants, with their elements."""
        return {x: self.data(x) for x in ordered(self.results) if self.is_bound(x)}

    @cached_property
    def repacker(self) -> Repacker:
        layouts = self.preferences.for_int8() if self.int8 else self.preferences
        return Repacker(self.bound_nodes, layouts, self.activations == "fp8")

    def map_parts(self, change: Callable[[Part], Part]) -> list[Fused]:
        return [replace(x, parts=tuple(map(change, x.parts))) for x in self.kernels]

    def map_matmuls(self, change: Callable[[Contraction], Part]) -> list[Fused]:
        return self.map_parts(lambda x: change(x) if isinstance(x, Contraction) else x)

    def save_old_values(self) -> list[Fused]:
        self.results, kernels = old_values.save_old_values(
            self.kernels, self.results, self.donated, self.limits, self.trail
        )
        return kernels

    def find_breaches(self) -> list[Fused]:
        given = self.aliases, self.bound, self.donated
        self.breaches = promise.breaches(self.kernels, self.results, *given)
        return self.kernels

    def settle_updates(self) -> list[Fused]:
        kernels, self.aliases = in_place.settle_updates(self.kernels, self.results, self.donated)
        return kernels

    def restate_codebooks(self) -> list[Fused]:
        if not self.preferences.reads_codebooks:
            return self.kernels
        return self.map_matmuls(CodebookWords(self.bound_nodes, self.int8).restated)

    def use_exact_codes(self) -> list[Fused]:
        return self.map_matmuls(lambda x: use_exact_codes(x, self.bound_nodes, self.preferences))

    def use_int8(self) -> list[Fused]:
        has_kernels = self.preferences.int8_layout is not None
        restate = partial(use_int8, data=self.bound_nodes, has_kernels=has_kernels)
        return self.map_matmuls(restate) if self.int8 else self.kernels

    def plan(self) -> Lowered:
        """Give each node its storage, and make each kernel a launch."""
        results, kernels, aliases = self.results, self.kernels, self.aliases
        unbound = (i for i in range(len(self.program.parameters)) if i not in self.bound)
        passed = {position: number for number, position in enumerate(unbound)}
        inputs = [x for x in ordered(results) if isinstance(x, Input) and x.position in passed]
        storage: dict[Node, Storage] = {x: Storage("argument", passed[x.position]) for x in inputs}
        owners = (aliases.get(node, node) for node in results)
        places = [storage.setdefault(x, Storage("result", i)) for i, x in enumerate(owners)]
        holders, bound = self.repacker.holders, self.bound_nodes
        planes = {plane.node: (x, plane) for x in holders.values() for plane in x.planes}
        fills, planner = Fills(bound), Planner(aliases, planes, self.preferences.invariant)
        weights: list[Array | Repack] = []
        for node in dict.fromkeys(node for kernel in kernels for node in kernel.reads):
            if node in planes or node in bound:
                storage[node] = Storage("weight", len(weights))
                weights.append(fills.repack(*planes[node]) if node in planes else bound[node])
        launches = tuple(planner.launch(kernel, storage) for kernel in kernels)
        plan = Plan(
            self.signature,
            launches,
            tuple(planner.temporaries),
            tuple(Allocation(node.shape, node.dtype) for node in results),
            self.program.returns_tuple,
            {i: place.number for i, place in enumerate(places) if place.kind == "argument"},
            frozenset(passed[i] for i in promise.weight_arguments(kernels) if i in passed),
        )
        storage |= {node: storage[base] for node, base in aliases.items() if base in storage}
        lineage = Lineage(self.trail, results, [tuple(x.stored) for x in kernels], storage, holders)
        return Lowered(plan, planner.specs, weights, fills.planner.specs, self.breaches, lineage)
