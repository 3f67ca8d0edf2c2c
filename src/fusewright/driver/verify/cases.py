"""A fault, and the smallest executable that shows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.driver.executable import Built
from fusewright.driver.verify.machine import FENCE, Machine
from fusewright.driver.verify.ranges import Mismatch
from fusewright.driver.verify.verdicts import Kind
from fusewright.driver.verify.weights import Weight
from fusewright.ir import build
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Node
from fusewright.ir.index import as_index, linearize
from fusewright.ir.plan import Allocation, Launch, Operand, Plan, Storage
from fusewright.ir.signature import Parameter, Signature
from fusewright.ir.spec import Buffer, Store
from fusewright.passes.fuse import Fused
from fusewright.passes.loops import make_loop
from fusewright.passes.plan import Planner


class Case(NamedTuple):
    """Mismatches count the elements of one of its results."""

    built: Built
    arguments: list[Array]
    weights: list[Array]
    result: int


class Finding(NamedTuple):
    kind: Kind
    launch: int | None
    claim: str
    """What the launch does, such as "is wrong"."""
    subject: str
    """The array in which it shows."""
    shape: tuple[int, ...]
    start: int
    """The position of the subject's first element."""
    mismatch: Mismatch
    case: Callable[[], Case]


def _allocation(array: Array) -> Allocation:
    return Allocation(tuple(map(as_index, array.shape)), array.dtype)


def _plan(machine: Machine, launch: Launch, arguments: Sequence[Array], result: Allocation) -> Plan:
    parameters = tuple(Parameter(f"p{i}", *_allocation(x)) for i, x in enumerate(arguments))
    name, sizes = machine.executable._plan.signature.name, tuple(machine.planned.sizes.items())
    signature = Signature(name, parameters, (), ((),), sizes)
    return Plan(
        signature, (launch._replace(kernel=0, when=None),), (), (result,), True, {}, frozenset()
    )


def of_launch(machine: Machine, number: int, before: Sequence[Array], shown: Storage) -> Case:
    """One kernel, on what its operands held. It updates the one that is `shown` in place."""
    launch, operands = machine.planned.launches[number], []
    arguments: list[Array] = []
    weights: list[Array] = []
    for (storage, offset), array in zip(launch.operands, before, strict=True):
        if machine.is_fenced(storage):
            offset += FENCE
        elif storage.kind == "argument":
            array, offset = array[offset // array.itemsize :], 0
        arrays = weights if storage.kind == "weight" else arguments
        operands.append(
            Operand(Storage("weight" if arrays is weights else "argument", len(arrays)), offset)
        )
        arrays.append(array)
    place = operands[[x.storage for x in launch.operands].index(shown)].storage.number
    plan = _plan(
        machine, launch._replace(operands=tuple(operands)), arguments, _allocation(arguments[place])
    )
    kernel = machine.planned.steps[number].kernel
    donated = frozenset(range(len(arguments)))
    built = Built(
        replace(plan, in_place={0: place}), (replace(kernel, beyond=None),), donated, False
    )
    return Case(built, arguments, weights, 0)


def of_weight(machine: Machine, weight: Weight) -> Case:
    """A kernel that reads the executable's copy back."""
    axes, read, _ = weight.copy
    sizes = machine.planned.sizes
    node = Node(
        shape=tuple(as_index(int(x.extent.evaluate(sizes))) for x in axes), dtype=read.dtype
    )
    place = build.load(Buffer(node, node.dtype), [linearize(axes, node.shape)])
    storage = {x: Storage("argument", i) for i, x in enumerate(weight.holders)}
    storage[node], planner = Storage("result", 0), Planner({}, ())
    loop = Fused((make_loop(axes, (Store(place, read),)),), {node: "it is compared"}, ())
    arguments = [machine.whole(x) for x in weight.holders.values()]
    launch = planner.launch(loop, None, storage)
    plan = _plan(machine, launch, arguments, Allocation(node.shape, node.dtype))
    kernel = machine.executable._backend.generate(planner.specs[0])
    return Case(Built(plan, (kernel,), frozenset(), False), arguments, [], 0)


def of_call(machine: Machine, result: int) -> Case:
    """The whole executable, on arrays as its kernels see them."""
    built = machine.executable._built
    signature = replace(
        built.plan.signature,
        parameters=tuple(x._replace(faces=()) for x in built.plan.signature.parameters),
        result_faces=((),) * len(built.plan.results),
    )
    built = replace(built, plan=replace(built.plan, signature=signature, returns_tuple=True))
    weights = [to_numpy(x) for x in machine.executable._weights]
    return Case(built, [to_numpy(x) for x in machine.given], weights, result)
