"""`fw.compile`: check the options, run the passes, generate kernels and repack the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from fusewright.backends.absent import Absent
from fusewright.backends.compiled_plan import CompiledPlan, LazySpecs
from fusewright.backends.interface import Backend, Batching, Dispatch, Kernel, Memory
from fusewright.backends.schedule import padded
from fusewright.backends.targets import backend_for
from fusewright.concurrency import fork_barrier
from fusewright.driver.executable import Executable
from fusewright.driver.provenance import Provenance, originals
from fusewright.driver.runner import Runner, report_breach
from fusewright.errors import Error, unknown
from fusewright.explain.sources import checksums
from fusewright.ir.dtypes import as_dtype
from fusewright.ir.graph import Node, Program
from fusewright.ir.signature import solve
from fusewright.shortage import shortage_reported

if TYPE_CHECKING:
    from fusewright.ir.spec import KernelSpec
    from fusewright.passes.lowering import Lowered

Keys: TypeAlias = int | str | Iterable[int | str]
"""One or more of a program's arguments, by position or by name."""
Bound: TypeAlias = Mapping[Any, Any]
"""The arrays for some of a program's arguments, by position or by name."""

ACTIVATIONS = ("float", "int8", "fp8")
_planning = fork_barrier()
"""Planning imports the passes and the emitters. A forked child could not finish such an import."""


def compile(
    program: Program,
    *,
    target: str = "auto",
    bind: Mapping[Any, Any] | None = None,
    donate: int | str | Iterable[int | str] = (),
    strict: bool = False,
    threads: int | None = None,
    activations: str | None = None,
    invariant: bool = False,
) -> Executable:
    """Compile `program` once, for every size that its specs allow.

    `bind` fixes arguments, by position or name: they are copied and repacked now, and the
    executable no longer takes them. `donate` names arguments that it may update in place.
    With `strict`, a copy that the promise rules out is an error and not a warning.
    `activations="int8"` lets a CPU quantize what it multiplies by integer codes, which is faster
    and changes results slightly. `activations="fp8"` does the like on Hopper, with many rows.
    With `invariant`, a row's results have the same bits whatever other rows share the call. On a
    CPU they always do.
    """
    if not isinstance(program, Program):
        got = type(program).__name__
        raise Error(f"compile takes a program, but got a {got}", hint="make one with fw.trace")
    if not isinstance(bind, Mapping | None):
        raise Error(f"bind must map positions or names to arrays, but got a {type(bind).__name__}")
    activations = check_activations(activations) or "float"
    options = bind or {}, donate, strict, activations, check_invariant(invariant)
    with shortage_reported():
        backend = backend_for(target, threads)
        with _planning:
            program = _without_float8(program)
            compiled, lowered, bound = _planned(program, backend, *options)
        backend.prepare(compiled.kernels)
        weights = list(_weights(lowered, backend))
        provenance = Provenance(program, lowered.specs, lowered.lineage, originals(bound))
        return Executable(Runner(backend, compiled, weights, provenance))


def check_activations(activations: str | None) -> str | None:
    name = None if activations is None else str(activations).strip().lower()
    if name not in (None, *ACTIVATIONS):
        raise unknown("kind of activations", activations, ACTIVATIONS)
    return name


def check_invariant(invariant: bool) -> bool:
    if not isinstance(invariant, bool):
        raise Error(f"invariant must be True or False, but got {invariant!r}")
    return invariant


def build(
    program: Program,
    backend: Backend,
    bind: Bound,
    donate: Keys,
    strict: bool,
    activations: str = "float",
    invariant: bool = False,
    cuts: Sequence[Node] = (),
) -> tuple[CompiledPlan, Iterator[Memory]]:
    """The plan with its kernels, and its weights, which are made as they are asked for.

    `cuts` are the nodes between a model's layers, so that equal layers are compiled once.
    """
    with _planning:
        program = _without_float8(program)
        options = bind, donate, strict, activations, invariant, cuts
        compiled, lowered, _ = _planned(program, backend, *options)
    return compiled, _weights(lowered, backend)


def _without_float8(program: Program) -> Program:
    from fusewright.passes.graph.float8 import as_bytes

    return as_bytes(program)


def _planned(
    program: Program,
    backend: Backend,
    bind: Bound,
    donate: Keys,
    strict: bool,
    activations: str,
    invariant: bool,
    cuts: Sequence[Node] = (),
) -> tuple[CompiledPlan, Lowered, dict[int, Any]]:
    """Runs the passes and the emitters. The third result is the bound arguments, by position."""
    from fusewright.passes.pipeline import lower  # A cached model starts without the passes.

    parameters = program.parameters
    positions = [_position(program, key, "bind") for key in bind]
    keys = donate if isinstance(donate, Iterable) and not isinstance(donate, str) else [donate]
    donated = {_position(program, key, "donate") for key in keys}
    if twice := [i for i, count in Counter([*positions, *donated]).items() if count > 1]:
        raise Error(f"`{parameters[twice[0]].name}` is bound, and then bound again or donated")
    given = dict(zip(positions, bind.values(), strict=True))
    bound = {i: parameters[i].accept(value, "bound argument") for i, value in given.items()}
    shapes = [parameters[i].measure(value) for i, value in bound.items()]
    fixed = solve([parameters[i] for i in bound], shapes, {})
    free = [i for i in range(len(parameters)) if i not in bound]
    taken = tuple(parameters[i] for i in free)
    signature = replace(program.signature, parameters=taken, fixed=tuple(fixed.items()))
    for i in bound:
        parameters[i].require_solved(fixed)
    preferences = backend.preferences.for_invariance() if invariant else backend.preferences
    lowered = lower(program, signature, bound, donated, preferences, activations, cuts)
    for each in lowered.breaches:
        report_breach(strict, *each, depth=4)
    kernels = tuple(_generated(backend, lowered.specs))
    plan, given_away = lowered.plan, frozenset(map(free.index, donated))
    specs = LazySpecs(lowered.specs)
    return CompiledPlan(plan, kernels, given_away, strict, checksums(plan), specs), lowered, given


def _generated(backend: Backend, specs: Sequence[KernelSpec]) -> list[Kernel]:
    compiler = backend.compiler if isinstance(backend, Absent) else backend
    if isinstance(compiler, Batching):
        compiler.anticipate(specs)
    return [backend.generate(spec) for spec in specs]


def _position(program: Program, key: Any, option: str) -> int:
    count = len(program.parameters)
    if isinstance(key, int) and not isinstance(key, bool) and -count <= key < count:
        return key % count
    names = [parameter.name for parameter in program.parameters]
    if key in names:
        return names.index(key)
    hint = f"it takes {', '.join(names)}"
    raise Error(f"{option}: `{program.name}` has no argument {key!r}", hint=hint)


def _weights(lowered: Lowered, backend: Backend) -> Iterator[Memory]:
    """Copies each bound weight to the target, or repacks it there with a generated kernel."""
    from fusewright.passes.launches.fills import Repack

    backend = backend.host if isinstance(backend, Absent) else backend
    kernels = [replace(x, is_setup=True) for x in _generated(backend, lowered.setup_specs)]
    backend.prepare(kernels)
    code = backend.load(kernels)

    def repack(weight: Repack) -> Memory:
        launch, last = weight.launch, len(weight.sources)
        views = ((x, backend.view(x)) for x in weight.sources)
        memories = [backend.copy(x) if view is None else view for x, view in views]
        memories.append(backend.empty(weight.result.shape_at({}), weight.result.dtype))
        places = ((x.number if x.kind == "argument" else last, at) for x, at in launch.operands)
        kernel = kernels[launch.kernel]
        tasks, scratch = (int(x.evaluate(weight.sizes)) for x in (kernel.tasks, kernel.scratch))
        sizes = tuple(weight.sizes[symbol] for symbol in kernel.symbols)
        dispatch = Dispatch(kernel, code[launch.kernel], tuple(places), sizes, tasks, scratch)
        if fault := backend.queue([dispatch]).run(memories):
            problem = f"holds index {fault.value}, out of range for size {fault.limit}"
            raise Error(f"a bound argument {problem}")
        return memories[last]

    for weight in lowered.weights:
        with backend.active():
            if isinstance(weight, Repack):
                memory = repack(weight)
            elif 0 in weight.shape:
                memory = backend.empty(padded(weight.shape), as_dtype(weight.dtype))
            else:
                memory = backend.copy(weight)
        yield memory
