"""Lower a repeated layer once, and copy its launches.

The caller names *cuts*: nodes such as a model's residual stream, which divide the graph into a
chain of blocks. Blocks are alike if they are the same formulas over their own arguments, the cut
before them, and the very same other nodes, such as a table of rotations. A short graph keeps the
first two blocks of each kind, and only that goes through the passes:

    blocks       first  m  a  m  a  m  b  m  a  m  last
    short graph  first  m  a  m  a     b           last
    launches of      0  1  2  3  4  3  5  3  4  3     6

It keeps two because passes store what several kernels would compute, which one block does not show.

The passes know nothing of this, so their plan is checked before it is copied. Each cut must be
stored, and there is one more try without those that are not. A block's launches may read only the
cut before it, their own arrays, and what a block that runs once has made for all. A copied block
may write only its own arrays, and no pass may have read the values of its weights. If any of that
fails, there is no result, and the caller lowers the whole graph.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any

from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Input, Node, Program, Update, are_twins, ordered
from fusewright.ir.plan import Allocation, Launch, Operand, Storage
from fusewright.ir.rewrite import Rewriter
from fusewright.passes.graph.rebuild import rewritten_node
from fusewright.passes.launches.fills import Repack
from fusewright.passes.lowering import Lowered

KEPT = 2
MAX_KINDS = 8
"""A block is compared with at most so many earlier ones, so that the time stays linear."""


@dataclass(eq=False)
class _Block:
    before: Node | None
    cut: Node | None
    nodes: list[Node] = field(default_factory=list)
    is_read_later: bool = False
    """Whether other blocks read any node of it but its cut, which only the next may read."""
    original: _Block | None = None
    """The block whose launches it copies, if the short graph leaves it out."""


class _IsRead(Exception):
    """A pass wants the values of a weight, which would differ in each copy."""


@dataclass(frozen=True, eq=False)
class _Unread:
    """It stands for a bound argument of a block that is copied."""

    position: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise _IsRead


def lower_repeats(
    program: Program,
    cuts: Sequence[Node],
    bound: Mapping[int, Array],
    donated: Set[int],
    lower: Callable[[Program, Mapping[int, Array]], Lowered],
    may_retry: bool = True,
) -> Lowered | None:
    """What `lower` would give, but with the short graph's lineage. None if nothing is gained."""
    results = set(program.results)
    is_chain = len({(x.shape, x.dtype) for x in cuts}) == 1 and results.isdisjoint(cuts)
    if len(cuts) <= 2 * KEPT or not is_chain or len(results) < len(program.results):
        return None
    if not (blocks := _blocks(program, cuts)):
        return None

    def role(node: Node) -> object:
        position = node.position if isinstance(node, Input) else -1
        return type(node), node.origins, node in results, position in bound, position in donated

    _find_originals(blocks, role)
    if not (copied := {x.original for x in blocks if x.original}):
        return None
    kept = [x for x in blocks if not x.original]
    new = _chained(kept)
    positions = (x.position for block in copied for x in block.nodes if isinstance(x, Input))
    unread: dict[int, Any] = {i: _Unread(i) for i in positions if i in bound}
    short = replace(program, results=tuple(new[x] for x in program.results if x in new))
    try:
        lowered = lower(short, {**bound, **unread})
    except _IsRead:
        return None
    copier = _Copier(program, bound, lowered, kept, new)
    stored = [x.cut for x in blocks if x.cut and copier.cuts[x.original or x]]
    if len(stored) < len(cuts):
        return lower_repeats(program, stored, bound, donated, lower, False) if may_retry else None
    return copier.copies(blocks) if copier.is_separate(blocks, copied) else None


def _blocks(program: Program, cuts: Sequence[Node]) -> list[_Block] | None:
    """A node belongs to the first cut that needs it, or else to the latest block that it reads."""
    if not set(cuts) <= set(program.nodes):
        return None
    blocks = [_Block(*pair) for pair in pairwise([None, *cuts, None])]
    numbers, after = dict[Node, int](), {cut: i + 1 for i, cut in enumerate(cuts)}
    for i, root in enumerate([*cuts, *program.results]):
        nodes = ordered([root], known=numbers)
        if i < len(cuts) and not nodes:
            return None
        read = [(y, after.get(y, numbers[y])) for x in nodes for y in x.inputs if y in numbers]
        number = i if i < len(cuts) else max((at for _, at in read), default=len(cuts))
        for node in (x for x, at in read if at != number):
            if node in after:
                return None
            blocks[numbers[node]].is_read_later = True
        numbers |= dict.fromkeys(nodes, number)
        blocks[number].nodes += nodes
    return blocks


def _find_originals(blocks: Sequence[_Block], role: Callable[[Node], object]) -> None:
    kinds: dict[object, list[list[_Block]]] = defaultdict(list)
    for block in (x for x in blocks[1:-1] if not x.is_read_later):
        similar = kinds[tuple(map(role, block.nodes))]
        kind = next((x for x in similar[-MAX_KINDS:] if _are_alike(block, x[0])), None)
        if kind is None:
            similar.append([block])
        elif len(kind) < KEPT:
            kind.append(block)
        else:
            block.original = kind[-1]


def _are_alike(a: _Block, b: _Block) -> bool:
    assert a.before
    assert b.before
    twins = dict(zip(a.nodes, b.nodes, strict=True))
    return a.cut is not None and twins[a.cut] is b.cut and are_twins(twins, {a.before: b.before})


def _chained(kept: Sequence[_Block]) -> dict[Node, Node]:
    """Each node of these blocks, as it is when each block reads the cut of the one before it."""
    new: dict[Node, Node] = {}
    rewrite = Rewriter(loads=lambda e: new[e.attr][e.indices])
    for earlier, block in zip([None, *kept], kept, strict=False):
        if earlier and earlier.cut and block.before:
            new[block.before] = new[earlier.cut]
        for node in block.nodes:
            is_same = all(new[x] is x for x in node.inputs)
            made = node if is_same else rewritten_node(node, rewrite)
            if isinstance(made, Update) and not is_same:
                made = replace(made, base=new[made.base])
            new[node] = made
    return new


class _Copier:
    """Cuts the short graph's plan into the launches of each block, and makes the whole plan."""

    def __init__(
        self,
        program: Program,
        bound: Mapping[int, Array],
        lowered: Lowered,
        kept: Sequence[_Block],
        new: Mapping[Node, Node],
    ):
        self._bound, self._lowered, self._kept, plan = bound, lowered, kept, lowered.plan
        free = (i for i in range(len(program.parameters)) if i not in bound)
        self._arguments = {position: Storage("argument", i) for i, position in enumerate(free)}
        self._results = {x: Storage("result", i) for i, x in enumerate(program.results)}
        self._short_results = [x for x in program.results if x in new]
        self.cuts = {x: self._stored(new[x.cut]) for x in kept if x.cut}
        storage = lowered.lineage.storage
        self._written = [{storage.get(x) for x in nodes} for nodes in lowered.lineage.stored]
        last = {place: i for i, places in enumerate(self._written) for place in places}
        ends = [0, *(last.get(x, -1) + 1 if x else 0 for x in self.cuts.values())]
        spans = pairwise([*ends, len(plan.launches)])
        self._launches = {block: range(*span) for block, span in zip(kept, spans, strict=True)}
        self._owners = self._find_owners()

    def _stored(self, cut: Node) -> Storage | None:
        """The temporary that holds a cut just as the program has it."""
        node: Node | None = cut
        for step in self._lowered.lineage.trail:
            node = node and step.get(node)
        place = node and self._lowered.lineage.storage.get(node)
        return place if place and place.kind == "temporary" else None

    def _places(self, block: _Block) -> Iterator[Storage]:
        launches = (self._lowered.plan.launches[i] for i in self._launches[block])
        return (operand.storage for launch in launches for operand in launch.operands)

    def _find_owners(self) -> dict[Storage, set[_Block]]:
        """A temporary is owned by its first user, and a weight only by blocks that are copied."""
        owners: dict[Storage, set[_Block]] = defaultdict(set)
        of_node = {node: block for block in self._kept for node in block.nodes}
        of_position = {x.position: block for x, block in of_node.items() if isinstance(x, Input)}
        for position in of_position.keys() & self._arguments:
            owners[self._arguments[position]].add(of_position[position])
        for i, node in enumerate(self._short_results):
            owners[Storage("result", i)].add(of_node[node])
        for i, weight in enumerate(self._lowered.weights):
            unread = (x for x in _sources(weight) if isinstance(x, _Unread))
            owners[Storage("weight", i)].update(of_position[x.position] for x in unread)
        for block in self._kept:
            for place in (x for x in self._places(block) if x.kind == "temporary"):
                owners.setdefault(place, {block})
        return owners

    def is_separate(self, blocks: Sequence[_Block], copied: Set[_Block]) -> bool:
        """Whether the plan's blocks pass nothing to each other that the graph's do not."""
        if not all(self._launches.values()):
            return False
        cuts, neighbours = set(self.cuts.values()), set(pairwise(blocks))
        for earlier, block in zip([None, *self._kept], self._kept, strict=False):
            is_settled = block not in copied and (earlier, block) in neighbours
            for place in set(self._places(block)) - {earlier and self.cuts[earlier]}:
                others = self._owners[place] - {block}
                if others and (place in cuts or others & copied):
                    return False
                if earlier in others and not is_settled:
                    return False
            written = (x for i in self._launches[block] for x in self._written[i] if x)
            if block in copied and any(self._owners[x] != {block} for x in written):
                return False
        return True

    def copies(self, blocks: Sequence[_Block]) -> Lowered:
        lowered, plan = self._lowered, self._lowered.plan
        weights, temporaries = [*lowered.weights], [*plan.temporaries]
        results = dict[int, Allocation]()
        launches, in_place, weight_arguments = list[Launch](), {}, {*plan.weight_arguments}
        inputs = {block: self.cuts[earlier] for earlier, block in pairwise(self._kept)}
        uses = Counter(x for block in self._kept for x in self._identities(block))
        fresh, latest = count(max(uses, default=0) + 1), None
        for block in blocks:
            original = block.original or block
            twins = dict(zip(original.nodes, block.nodes, strict=True))
            pairs = ((x, y) for x, y in twins.items() if isinstance(x, Input))
            positions = {x.position: y.position for x, y in pairs if isinstance(y, Input)}
            moved: dict[Storage | None, Storage | None] = {inputs.get(original): latest}
            for old in positions.keys() & self._arguments:
                moved[self._arguments[old]] = argument = self._arguments[positions[old]]
                if self._arguments[old].number in plan.weight_arguments:
                    weight_arguments.add(argument.number)
            for i, node in enumerate(self._short_results):
                moved[Storage("result", i)] = result = self._results[twins.get(node, node)]
                if node in twins:
                    results[result.number] = plan.results[i]
                if node in twins and i in plan.in_place:
                    argument = Storage("argument", plan.in_place[i])
                    in_place[result.number] = (moved.get(argument) or argument).number
            for place in dict.fromkeys(self._places(original)):
                if place in moved or original not in self._owners[place]:
                    continue
                if place.kind == "weight":
                    weight = self._with_values(lowered.weights[place.number], positions)
                    if block.original:
                        moved[place] = Storage("weight", len(weights))
                        weights.append(weight)
                    else:
                        weights[place.number] = weight
                elif block.original:
                    moved[place] = Storage("temporary", len(temporaries))
                    temporaries.append(plan.temporaries[place.number])
            own = (x for x in self._identities(original) if block.original and uses[x] == 1)
            renamed = dict(zip(own, fresh, strict=False))
            launches += (_moved(plan.launches[i], moved, renamed) for i in self._launches[original])
            latest = moved.get(cut, cut) if (cut := self.cuts.get(original)) else None
        whole = replace(
            plan,
            launches=tuple(launches),
            temporaries=tuple(temporaries),
            results=tuple(results[i] for i in range(len(self._results))),
            in_place=in_place,
            weight_arguments=frozenset(weight_arguments),
        )
        return lowered._replace(plan=whole, weights=weights)

    def _identities(self, block: _Block) -> Iterable[int]:
        launches = (self._lowered.plan.launches[i] for i in self._launches[block])
        return dict.fromkeys(x for launch in launches for x in launch.description.identities)

    def _with_values(self, weight: Array | Repack, positions: Mapping[int, int]) -> Array | Repack:
        sources = tuple(
            self._bound[positions[x.position]] if isinstance(x, _Unread) else x
            for x in _sources(weight)
        )
        return weight._replace(sources=sources) if isinstance(weight, Repack) else sources[0]


def _sources(weight: Array | Repack) -> tuple[Any, ...]:
    return weight.sources if isinstance(weight, Repack) else (weight,)


def _moved(
    launch: Launch, places: Mapping[Storage | None, Storage | None], identities: Mapping[int, int]
) -> Launch:
    operands = tuple(Operand(places.get(x) or x, offset) for x, offset in launch.operands)
    about = launch.description
    about = about._replace(identities=tuple(identities.get(x, x) for x in about.identities))
    return launch._replace(operands=operands, description=about)
