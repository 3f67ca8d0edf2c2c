"""From a model or a program to a folder."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import cast

from fusewright import progress
from fusewright.backends.absent import Absent
from fusewright.backends.compiled_plan import CompiledPlan
from fusewright.backends.cpu.linking import Toolchain, toolchain_for
from fusewright.backends.interface import BinaryCompiler, Json, Memory
from fusewright.backends.targets import FAMILIES, backend_for_build, family_of
from fusewright.collector import collector_paused
from fusewright.deploy.code_objects import write_code_objects
from fusewright.deploy.library import write_library
from fusewright.deploy.tables import require_ranks, signature_text
from fusewright.driver.compile import Bound, build, check_activations
from fusewright.engine import built as built_model
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.errors import Error
from fusewright.ir.graph import Program
from fusewright.saved import container, file, folder
from fusewright.saved.container import Place


@collector_paused()
def build_model(model: str, output: Path, target: str, options: LoadOptions) -> Json:
    """Gives what the manifest says, with the size of each file."""
    tools = _toolchain(backend := backend_for_build(target))
    if built_model.is_built(model):
        raise Error(f"{model} is built already", hint="build from its checkpoint")
    with folder.writing(output) as partial:
        source = ModelSource.of(model, options)
        settings = built_model.describe(partial, source, backend)
        compiled, weights = source.build(backend)
        about = {"model": settings | built_model.describe_states(compiled)}
        return _fill(partial, tools, backend, compiled, weights, about)


def build_program(
    program: Program,
    output: Path,
    target: str,
    bind: Bound,
    strict: bool,
    activations: str | None,
    invariant: bool = False,
) -> Json:
    tools = _toolchain(backend := backend_for_build(target))
    kind = check_activations(activations) or "float"
    with folder.writing(output) as partial:
        with progress.stage(f"Compiling for {backend.name}"):
            compiled, weights = build(program, backend, bind, (), strict, kind, invariant)
            backend.prepare(compiled.kernels)
        about = {"signature": signature_text(compiled.plan)}
        return _fill(partial, tools, backend, compiled, weights, about)


def _toolchain(backend: Absent) -> Toolchain | None:
    """The compiler for the folder's library. An AMD card's folder has none."""
    family = family_of(backend.name)
    return toolchain_for(family) if FAMILIES[family].builds == "library" else None


def _fill(
    place: Path,
    tools: Toolchain | None,
    backend: Absent,
    compiled: CompiledPlan,
    weights: Iterable[Memory],
    kind: Json,
) -> Json:
    """Writes the weights, then the code that must know where they lie, and last the manifest."""
    about = {"build": None, "target": backend.name, "host": tools and tools.host, **kind}
    if tools:
        require_ranks(compiled.plan)

    def index(places: list[Place]) -> Json:
        if tools:
            with progress.stage("Building the library"):
                about["build"], code = write_library(place, tools, backend, compiled, places, about)
        else:
            compiler = cast(BinaryCompiler, backend.compiler)
            write_code_objects(place, compiler, compiled, places, "model" in kind)
            code = file.code_of(backend, compiled.kernels)
        return file.index(backend.name, compiled, code)

    version = FAMILIES[family_of(backend.name)].format_version
    if "model" in kind:
        version = max(version, built_model.PAGED_VERSION)
    checksum = container.write(place / folder.WEIGHTS, weights, index, version)
    folder.write_manifest(place, about, checksum, version)
    return {**about, "files": {x.name: x.stat().st_size for x in sorted(place.iterdir())}}
