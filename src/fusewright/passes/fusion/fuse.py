"""Decide what is written to memory, and by which kernel. All else is computed where it is read.

An anchor is a matmul or an attention, and a kernel is built around it. Each node gets a time. The
n-th anchor kernel runs at the even time `2 * n`, and the maps that have that time are its epilogue.
An odd time lies between two such kernels, and arguments exist at time -1.

A node takes the latest time of its inputs. If it needs the whole of an input, as a reduction or a
gather does, it must wait until that input's kernel is over, which is the next odd time. An anchor
starts a new kernel, unless an earlier matmul has the same activation and the weight is ready by
then. Take a gated MLP and a softmax:

    h = rms_norm(x)       -1   inlined, as the prologue of kernel 0
    gate = h @ w1          0
    up = h @ w2            0   it shares `h`, so it joins kernel 0
    a = silu(gate) * up    0   the epilogue; stored, since a later kernel reads it
    y = a @ w3             2   it needs whole rows of `a`, which exist at time 1
    top = y.max(-1)        3   it needs whole rows of `y`, so `y` is stored
    e = exp(y - top)       3   a result, so it gets a loop kernel, with `top` inlined

A node of an even time is stored if a node of another time reads it. A node of an odd time is
inlined into each reader, unless it is a result or building a reader raises `MustStore`. If an
epilogue raises `DoesNotFit`, its last map is left to a later kernel and that map's inputs are
stored.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.concurrency import cached_property
from fusewright.ir import build
from fusewright.ir.expr import Expr, find, loaded_atoms, postorder, walk
from fusewright.ir.graph import Compute, Node, Scanned, Scratch, Update, is_map, ordered
from fusewright.ir.index import ONE, var
from fusewright.ir.limits import Limits
from fusewright.ir.ops import Attend, Op
from fusewright.ir.plan import When
from fusewright.ir.rewrite import substitute
from fusewright.ir.scalar_ops import COMMUTATIVE
from fusewright.ir.spec import Part, Store, exprs_in, leaves, loads_in, places_in
from fusewright.passes.fusion.chains import long_links
from fusewright.passes.fusion.epilogue import DoesNotFit
from fusewright.passes.fusion.inline import MustStore
from fusewright.passes.fusion.orders import goes_by_order, why_ordered
from fusewright.passes.fusion.parts import PartBuilder
from fusewright.passes.fusion.reasons import ReadLater, Reason, Why
from fusewright.passes.fusion.trig_tables import shared_tables
from fusewright.passes.graph.column_folds import PartialFold
from fusewright.passes.graph.step_folds import StepFold
from fusewright.passes.graph.structure import is_anchor, is_statistic, roles, upstream

Waits: TypeAlias = Mapping[Node, Sequence[Node]]
"""For an update, the nodes that must be in memory before it runs, though it may not read them."""


@dataclass(frozen=True, eq=False)
class Fused:
    """One kernel, before it is given memory. The key of each of its buffers is still a node."""

    parts: tuple[Part, ...]
    stored: dict[Node, Why]
    """The nodes that it writes, and why."""
    computed: tuple[Node, ...]
    """The nodes whose formulas it evaluates, inputs first."""
    unfused: tuple[Fused, ...] = ()
    """If it has tail loops: the matmul and each of the loops, as kernels of their own."""
    when: When | None = None
    """The row counts for which it runs, if it is one of several variants."""

    @cached_property
    def loads(self) -> list[Expr]:
        return loads_in(self.parts)

    @property
    def reads(self) -> list[Node]:
        return list(dict.fromkeys(load.attr.key for load in self.loads))

    @property
    def arrays(self) -> set[Node]:
        """The nodes that it reads or writes."""
        return {*self.reads, *(place.attr.key for place in places_in(self.parts))}


def together(*kernels: Fused) -> Fused:
    """Kernels that do not depend on each other, as one launch."""
    return Fused(
        tuple(part for kernel in kernels for part in kernel.parts),
        {node: why for kernel in kernels for node, why in kernel.stored.items()},
        tuple(dict.fromkeys(node for kernel in kernels for node in kernel.computed)),
        tuple(each for kernel in kernels for each in kernel.unfused),
    )


def fuse(results: Sequence[Node], limits: Limits, waits: Waits | None = None) -> list[Fused]:
    """The kernels that compute `results`, in the order in which they run."""
    return _Fuser(results, limits, waits or {}).run()


def _starts_kernel(node: Node) -> bool:
    """Whether a kernel is built around the node, as around a matmul, an attention or a scan."""
    return is_anchor(node) or isinstance(node, Scanned)


def _after_kernel(time: int) -> int:
    """The first time at which all that was computed at `time` is complete: the next odd one."""
    return time | 1


def _may_be_epilogue(node: Node) -> bool:
    return is_map(node) or isinstance(node, PartialFold | StepFold)


class _Fuser:
    def __init__(self, results: Sequence[Node], limits: Limits, waits: Waits):
        self.limits, self.waits = limits, waits
        self.nodes = _deeper_first(results, waits)
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.time: dict[Node, int] = {}
        self.regions: dict[int, list[Node]] = defaultdict(list)
        """For each even time, its anchors and their epilogue."""
        self.required: dict[Node, Why] = dict.fromkeys(results, Reason.RESULT)
        """The nodes that some kernel must write."""
        self.stored: set[Node] = set()
        """What readers find in memory. A result that a loop makes is computed again instead."""
        self._assign_times()
        for table in shared_tables(self.nodes, self.readers, self.regions):
            self._store(table, Reason.TRIG_TABLE)
        for link in [*long_links(self.nodes, self.readers, self.time, self.stored)]:
            self._store(link, Reason.LONG_CHAIN)

    def _assign_times(self) -> None:
        groups: dict[Hashable, int] = {}  # For each activation, the last kernel that multiplies it.
        anchors, operations = Counter[int](), Counter[int]()
        for node in self.nodes:
            time = max((self._available(source, node) for source in node.inputs), default=-1)
            if _starts_kernel(node):
                shared = groups.get(key := _shared_input(node), -1)
                joins = shared > time and self.limits.fits(anchors=anchors[shared] + 1)
                joins = joins and not _is_second_attention(node, self.regions[shared])
                time = groups[key] = shared if joins else 2 * len(self.regions)
                anchors[time] += 1
            elif why := why_ordered(node):
                self._store(node, why)
            elif isinstance(node, Update):
                repeats = node.keeps_greatest or isinstance(node.base, Scratch)
                self._store(node, Reason.REPEATED_POSITIONS if repeats else Reason.UPDATED)
                for earlier in self.waits.get(node, ()):
                    self._store(earlier, Reason.OVERWRITTEN)
                    time = max(time, _after_kernel(self.time[earlier]))
                if node.base.exprs:
                    self._store(node.base, Reason.UPDATE_BASE)
            elif isinstance(node, Compute) and node.pinned:
                self._store(node, Reason.MATERIALIZED)
            if time % 2 == 0 and is_map(node):
                operations[time] += sum(bool(e.args) for e in walk(*node.exprs))
                if not self.limits.fits(epilogue_operations=operations[time]):
                    time = _after_kernel(time)
            self.time[node] = time
            if time % 2 == 0:
                self.regions[time].append(node)
            for source in node.inputs:
                self.readers[source].append(node)

    def _available(self, source: Node, reader: Node) -> int:
        """The earliest time at which `reader` can use `source`."""
        if isinstance(source, PartialFold) and isinstance(reader, PartialFold):
            return self.time[source]
        needs_whole_tensor = (
            not (is_map(source) or _starts_kernel(source))
            or (isinstance(reader, Compute) and not _may_be_epilogue(reader) and reader.reduces)
            or goes_by_order(reader)
            or (isinstance(reader, Update) and reader.base is source)
            or any(load.attr is source and loaded_atoms(load.indices) for load in reader.loads)
        )
        return _after_kernel(self.time[source]) if needs_whole_tensor else self.time[source]

    def _store(self, node: Node, reason: Reason) -> None:
        self.stored.add(node)
        self.required.setdefault(node, reason)

    def run(self) -> list[Fused]:
        kernels = {(time, 0): self._anchor_kernel(nodes) for time, nodes in self.regions.items()}
        made = {node for kernel in kernels.values() for node in kernel.stored}
        # Building a loop can require an earlier node to be stored, never a later one.
        for node in reversed(self.nodes):
            if node in self.required and node not in made:
                when = _after_kernel(self.time[node]), self.position[node]
                kernels[when] = self._build({node: self.required[node]})
        return [kernels[when] for when in sorted(kernels)]

    def _build(self, roots: dict[Node, Why], region: Sequence[Node] = ()) -> Fused:
        """The kernel that stores `roots`. What it cannot inline is left to earlier kernels."""
        inside = set(filter(_may_be_epilogue, region))
        anchors = list(filter(_starts_kernel, region))

        def is_in_memory(node: Node) -> bool:
            return (not node.exprs or node in self.stored) and node not in inside

        while True:
            builder = PartBuilder(is_in_memory, anchors, self.limits)
            try:
                parts = builder.parts(list(roots))
                break
            except MustStore as obstacle:
                if obstacle.node in inside:
                    raise DoesNotFit(obstacle.reason) from None
                assert obstacle.node not in self.stored
                for node in (obstacle.node, *(x for x in obstacle.others if x not in inside)):
                    self._store(node, obstacle.reason)
        if anchors and not all(map(_starts_kernel, roots)):
            accesses = find(Op.LOAD, *exprs_in(tuple(leaves(parts, Store))))
            if not self.limits.fits(arrays=len({x.attr for x in accesses})):
                raise DoesNotFit(Reason.TOO_MANY_ARRAYS)
        computed = {*builder.inline.bodies, *anchors, *roots}
        return Fused(parts, roots, tuple(sorted(computed, key=self.position.__getitem__)))

    def _anchor_kernel(self, region: list[Node]) -> Fused:
        """The kernel of one even time, with as much of its epilogue as fits."""
        inside = set(region)
        roots = {node: why for node in region if (why := self._why_needed(node, inside))}

        def fits_alone(node: Node) -> bool:
            try:
                return bool(self._build({node: roots[node]}, region))
            except DoesNotFit:
                return False

        while True:
            roots = self._fewest(roots, region)
            try:
                kernel = self._build(roots, region)
            except DoesNotFit as failure:
                movable = [node for node in reversed(roots) if not _starts_kernel(node)]
                culprit = next((node for node in movable if not fits_alone(node)), movable[0])
                del roots[culprit]
                inputs = (x for x in culprit.inputs if x in inside and x not in roots)
                roots |= dict.fromkeys(inputs, failure.reason)
            else:
                self.stored.update(roots)
                return kernel

    def _why_needed(self, node: Node, region: set[Node]) -> Why | None:
        later = (ReadLater(x) for x in self.readers[node] if x not in region)
        return self.required.get(node) or next(later, None)

    def _fewest(self, roots: dict[Node, Why], region: list[Node]) -> dict[Node, Why]:
        """Drop the roots that a reader can as well compute: broadcasts, and maps of other roots."""
        roots, inside = dict(roots), set(region)
        optional = [node for node in region if is_map(node) and node not in self.required]
        for node in reversed(optional):
            feeding = [source for source in node.inputs if source in inside]
            if node in roots and node.size.typical > sum(x.size.typical for x in feeding):
                why = roots.pop(node)
                roots |= {source: why for source in feeding if source not in roots}

        def recomputed(node: Node) -> bool:
            return node in inside and node not in roots

        for node in optional:
            if node in roots:
                reached = upstream(node.inputs, lambda x: recomputed(x) and is_map(x))
                if not any(recomputed(x) and _starts_kernel(x) for x in reached):
                    del roots[node]
        return {node: roots[node] for node in region if node in roots}


def _deeper_first(results: Sequence[Node], waits: Waits) -> list[Node]:
    """Inputs first, in an order that swapping the terms of a sum or a product does not change."""
    depth: dict[Node, int] = {}
    for node in ordered(results):
        depth[node] = max((depth[x] for x in node.inputs), default=0) + 1

    def inputs(node: Node) -> Sequence[Node]:
        swaps = is_map(node) and node.body.op in COMMUTATIVE
        own = sorted(node.inputs, key=lambda x: -depth[x]) if swaps else node.inputs
        return (*own, *waits.get(node, ()))

    return list(postorder(results, inputs))


def _is_second_attention(anchor: Node, region: Sequence[Node]) -> bool:
    """Whether `anchor` weighs values, and so does another anchor of this attention's kernel."""
    attentions = [x for x in (anchor, *region) if is_anchor(x) and x.body.op is Op.ATTEND]
    return sum(not is_statistic(x) for x in attentions) > 1


def _shared_input(anchor: Node) -> Hashable:
    """A key that is equal for matmuls with the same activation, which can be one launch."""
    if isinstance(anchor, Scanned):
        return anchor.recurrence
    if not is_anchor(anchor):
        return anchor
    shared = anchor.body.args[0], *map(build.index, anchor.body.indices[1:])
    pairs = zip(anchor.axes, roles(anchor), strict=True)
    if anchor.body.op is Op.ATTEND:  # Statistics join the softmax that has their score and rows.
        rows = [(x, role) for x, role in pairs if role != "column" and x.extent is not ONE]
        names = {axis: var(f"{role}{i}", axis.extent) for i, (axis, role) in enumerate(rows)}
        key = substitute(shared[0], names), *names.values(), anchor.body.var
        return anchor if anchor.body.attr.kind is Attend.WEIGHTED else key
    used = [(axis, role) for axis, role in pairs if any(axis in x.free for x in shared)]
    names = {axis: var(f"{role}{i}", axis.extent) for i, (axis, role) in enumerate(used)}
    return *(substitute(x, names) for x in shared), anchor.body.var
