"""Loads one rank's shard of a model."""

from __future__ import annotations

import copy
import hashlib
import io
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, redirect_stderr
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fusewright import progress
from fusewright.backends.compiled_plan import CompiledPlan
from fusewright.backends.interface import Asynchronous, Backend, Memory
from fusewright.cache import contents
from fusewright.collector import collector_paused
from fusewright.driver.compile import build
from fusewright.driver.executable import Executable
from fusewright.engine.model import Model
from fusewright.engine.model_cache import cached_executable
from fusewright.engine.parallel.stages import Stages
from fusewright.engine.parallel.tracing import RankStage, RankTracer
from fusewright.errors import Error, held_warnings, warn_of

if TYPE_CHECKING:
    from fusewright.engine.parallel.ranks import Ranks
    from fusewright.engine.source import ModelSource

SAMPLES, SAMPLE_BYTES = 128, 64


def join() -> Ranks:
    if not find_spec("torch"):
        raise Error("tensor parallelism needs torch", hint="pip install torch")
    from fusewright.engine.parallel.ranks import joined

    return joined()


def load_rank(find: Callable[[], ModelSource], target: str, threads: int | None) -> Model:
    """Every rank must call it. An error on any rank is raised on all."""
    ranks = join()
    # Progress and warnings are alike on all ranks, so one shows them.
    with redirect_stderr(io.StringIO()) if ranks.rank else nullcontext():
        backend, source = ranks.run_on_all(lambda: (ranks.backend(target, threads), find()))
        _require_same_model(ranks, source, backend)
        executables = ranks.run_on_all(partial(_executables, source, backend, ranks))
    # An all-reduce orders its terms by the size of the step, which only two terms do not show.
    invariant = source.is_invariant(backend) and ranks.count <= 2
    return source.model(Stages(ranks.collectives(backend), executables), invariant)


def _require_same_model(ranks: Ranks, source: ModelSource, backend: Backend) -> None:
    checkpoint, loras = source.checkpoint, source.loras
    own = {
        "model": repr((checkpoint.config.values, [*map(_fingerprint, checkpoint.files)])),
        "quantization": source.format and source.format.name,
        "set of adapters": (
            source.adapter_names,
            loras.settings,
            [*map(_fingerprint, loras.files)],
        ),
        "kv_cache": source.options.kv_cache,
        "kind of activations": source.activations(backend),
        "setting of invariant": source.is_invariant(backend),
        "max_seq_len": source.max_seq_len,
        "kind of target": (backend.prefill_chunk, isinstance(backend, Asynchronous)),
    }
    first, *others = ranks.all_gather(own)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in own if theirs[name] != first[name]]:
            hint = "load the same model with the same options on every rank"
            raise Error(f"rank {rank} has another {differing[0]} than rank 0", hint=hint)


def _fingerprint(path: Path) -> tuple[int, str]:
    """Hashes a few samples of a file, which tells two trainings of one shape apart."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for i in range(SAMPLES):
            file.seek(size * i // SAMPLES)
            digest.update(file.read(SAMPLE_BYTES))
    return size, digest.hexdigest()


def _executables(
    source: ModelSource, backend: Backend, ranks: Ranks
) -> list[tuple[Executable, list[str]]]:
    """Each of the rank's stages, with the names of its outputs. Each is cached separately."""
    identity = source.identity(backend), ranks.rank, ranks.count
    # Layers are alike, so each kind of kernel is generated once.
    compiler = copy.copy(backend)
    compiler.generate = cache(backend.generate)  # type: ignore[method-assign]

    @cache
    def traced() -> tuple[list[RankStage], list[str]]:
        """Traces the stages, which is skipped if every one is in the cache."""
        stack.enter_context(progress.stage(f"Compiling each rank's share for {backend.name}"))
        stack.enter_context(collector_paused())
        extras = source.loras, source.options.kv_cache
        tracer = RankTracer(source.checkpoint, source.format, ranks.rank, ranks.count, *extras)
        with held_warnings() as warned:
            return tracer.stages(source.network, backend.prefers_fp16, source.is_long), warned

    def write(path: Path) -> None:
        stages, warned = traced()
        path.write_text(json.dumps({"outputs": [x.outputs for x in stages], "warned": warned}))

    def make(number: int) -> tuple[CompiledPlan, Iterable[Memory]]:
        program, bind, states, _ = traced()[0][number]
        options = bind, states, True, source.activations(backend), source.options.invariant
        compiled, weights = build(program, compiler, *options)
        backend.prepare(compiled.kernels)
        return compiled, weights

    with ExitStack() as stack:
        outline = json.loads(contents("models", identity, ".json", write))
        warn_of(outline["warned"])
        return [
            (cached_executable((identity, number), backend, partial(make, number)), names)
            for number, names in enumerate(outline["outputs"])
        ]
