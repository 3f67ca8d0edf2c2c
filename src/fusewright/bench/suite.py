"""Which benchmarks a target gets, and their table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from fusewright import progress
from fusewright.backends.absent import Absent
from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.cpu.cores import usable_cores
from fusewright.backends.cuda.runtime.base import CudaRuntime
from fusewright.backends.interface import Backend
from fusewright.backends.opencl.backend import OpenClBackend
from fusewright.backends.targets import backend_for
from fusewright.bench import (
    cache_and_adapters,
    calls,
    cpu,
    cuda_ceilings,
    decode,
    eight_bits,
    formats,
    opencl,
    recurrence,
    speculation,
)
from fusewright.bench.attention import causal
from fusewright.bench.ceilings import UNCACHED_BYTES
from fusewright.bench.gpu import invariance, steps, vllm_engine
from fusewright.bench.llama_cpp.comparison import Comparison
from fusewright.bench.ragged import ragged
from fusewright.bench.sorting import sorts
from fusewright.bench.threads import chats
from fusewright.bench.timing import Result
from fusewright.engine.load import load_model
from fusewright.errors import Error, unknown

DEFAULT_MODEL, DEFAULT_FORMAT = "HuggingFaceTB/SmolLM2-135M-Instruct", "q4f16_0"
USUAL = "matmul", "model"
IN_TORCH = (
    *("matmul", "shapes", "formats", "attention", "experts", "model", "start"),
    *("cublas", "marlin", "machete", "w4a8", "humming", "humming-w4a8"),
)
"""The parts for a GPU that need torch. It is imported only when one of them runs."""

Parts: TypeAlias = dict[str, Callable[[], Iterable[Result]]]


@dataclass(frozen=True)
class Results:
    device: str
    results: list[Result]

    def as_dict(self) -> dict[str, Any]:
        rows = [{**x._asdict(), "ratio": x.ratio} for x in self.results]
        return {"device": self.device, "results": rows}

    def __str__(self) -> str:
        width = max(len(x.name) for x in self.results)
        rows = [f"{self.device}\n\n{'':{width}}{'fusewright':>12}{'peer':>9}{'':10}{'ratio':>6}"]
        for x in self.results:
            figures = f"{x.ours:12.1f}{x.peer:9.1f} {x.unit:9}{x.ratio:6.2f}"
            rows.append(f"{x.name:{width}}{figures}  of {x.peer_name}")
        return "\n".join(rows)


def run(
    model: str | None, only: str | None, quantization: str | None, target: str, threads: int | None
) -> Results:
    backend, threads = backend_for(target, threads), threads or usable_cores()
    if isinstance(backend, Absent):
        raise Error(f"this machine has no device for target {backend.name!r}, so none to time")
    quantization = quantization or DEFAULT_FORMAT
    place = "cpu" if isinstance(backend, CpuBackend) else backend.name.replace("rocm", "cuda")
    name, target = model or DEFAULT_MODEL, backend.name
    load = partial(load_model, name, quantization=quantization, target=target, threads=threads)

    title = f"{Path(name).name} {quantization}"

    def named_model() -> Iterable[Result]:
        if isinstance(backend, OpenClBackend):
            return opencl.decode(backend, load(), title)
        decode.require_peer()
        return [decode.decode(load(), title, place, threads)]

    def memory() -> Iterable[Result]:
        yield from calls.program_calls(backend.name, threads)
        if model:
            yield calls.model_calls(load())

    anywhere: Parts = {
        "calls": memory,
        "adapters": partial(cache_and_adapters.adapters, load),
        "kv-cache": partial(cache_and_adapters.kv_caches, load),
    }
    if isinstance(backend, OpenClBackend):
        parts = _on_opencl(backend) | {"model": named_model} | anywhere
        usual = "matmul", "block", *["model"] * bool(model)
        return _run(backend.name, parts, only, usual, backend)
    if isinstance(backend, CpuBackend):
        device, parts = _cpu_name(backend), _on_cpu(backend)
    else:
        device, parts = _on_gpu(backend)
    for part in ("torch-layer", "torch-model"):
        parts[part] = partial(_beside_inductor, part, backend.name, place, threads)
    parts["delta-net"] = partial(recurrence.delta_net, backend.name, place, threads)
    if model or place == "cpu":
        parts["model"] = named_model
    parts["lookup"] = lambda: speculation.gains(load(draft="lookup"), title, 3)
    parts["threads"] = lambda: chats(load(), title)
    return _run(device, parts | anywhere, only, USUAL, backend)


def beside_llama_cpp(
    file: str | None,
    program: str,
    only: str | None,
    rounds: int,
    target: str,
    threads: int | None,
    activations: str | None,
    draft: str | None = None,
) -> Results:
    backend = backend_for("cpu" if target.strip().lower() == "auto" else target, threads)
    if not isinstance(backend, CpuBackend):
        raise Error(f"llama.cpp is compared on a CPU, but the target is {target!r}")
    if not file or not Path(file).is_file():
        got = f"there is no file {file}" if file else "none is named"
        raise Error(f"llama.cpp needs a GGUF file, but {got}")
    parts: Parts = {**Comparison(file, program, backend, activations, rounds, draft).parts}
    return _run(_cpu_name(backend), parts, only, ("prefill", "decode"), backend)


def _run(
    device: str, parts: Parts, only: str | None, usual: Sequence[str], backend: Backend
) -> Results:
    chosen = usual if only is None else [name.strip().lower() for name in only.split(",")]
    if odd := [name for name in chosen if name not in parts]:
        raise unknown("benchmark", odd[0], parts)
    results: list[Result] = []
    for name in chosen:
        with progress.stage(f"Timing {name}"), backend.active():
            results += parts[name]()
    return Results(device, results)


def _beside_inductor(part: str, target: str, place: str, threads: int) -> Iterable[Result]:
    decode.require_peer()
    import torch

    from fusewright.bench.inductor import float_model, quantized_layer

    torch.set_num_threads(threads)
    yield from (quantized_layer if part == "torch-layer" else float_model)(target, place)


def _cpu_name(backend: CpuBackend) -> str:
    return f"{backend.name}, {backend.threads} threads"


def _on_cpu(backend: CpuBackend) -> Parts:
    rates = partial(formats.rates, backend.name, backend.threads, UNCACHED_BYTES, cpu.timer_over)
    return {
        "matmul": partial(cpu.matmuls, backend),
        "formats": rates,
        "w8a8": partial(eight_bits.products, backend),
        "codebooks": partial(eight_bits.codebooks, backend),
        "attention": partial(causal, backend),
        "ragged": partial(ragged, backend),
        "sort": partial(sorts, backend),
    }


def _on_opencl(backend: OpenClBackend) -> Parts:
    timer_for = partial(opencl.timer_over, backend)
    return {
        "matmul": partial(opencl.matmuls, backend),
        "block": partial(opencl.block, backend),
        "invariant-1b": partial(invariance.cost, backend.name, "1B"),
        "formats": partial(formats.rates, backend.name, None, opencl.ROTATED_BYTES, timer_for),
    }


def _on_gpu(backend: Backend) -> tuple[str, Parts]:
    if "interpreted" in (target := backend.name):
        raise Error("Triton's interpreter is not worth timing", hint="unset TRITON_INTERPRET")

    def in_torch(name: str) -> Iterable[Result]:
        return _parts_in_torch(target)[name]()

    parts: Parts = {name: partial(in_torch, name) for name in IN_TORCH}
    parts["decode"] = partial(steps.decode, target, "8B")
    parts |= {f"decode-{x.lower()}": partial(steps.decode, target, x) for x in ("1B", "0.6B")}
    parts["serving"] = partial(steps.serving, target)
    parts["invariant"] = partial(invariance.cost, target, "8B")
    parts["invariant-1b"] = partial(invariance.cost, target, "1B")
    parts |= {f"vllm-{x}": partial(steps.beside_vllm, target, x) for x in vllm_engine.GROUPS}
    if isinstance(backend, CudaRuntime):
        return cuda_ceilings.card_name(backend.device), parts
    import torch

    return torch.cuda.get_device_name(target.replace("rocm", "cuda")), parts


def _parts_in_torch(target: str) -> Parts:
    if not find_spec("torch"):
        hint = "pip install 'fusewright[bench]', or pass --only decode"
        raise Error("this benchmark needs torch, which is not installed", hint=hint)
    import torch

    from fusewright.bench.gpu import attention, experts, matmul, model, peers, start, timing

    if not torch.cuda.is_available():
        raise Error("this benchmark needs torch, and its build cannot use this GPU")
    torch.cuda.init()  # From here on, the back end's memory is tensors.

    def whole_model() -> Iterable[Result]:
        decode.require_peer()
        return model.model(target)

    return {
        "matmul": partial(matmul.matmuls, target),
        "shapes": partial(matmul.shapes, target),
        "formats": partial(formats.rates, target, None, timing.ROTATED_BYTES, timing.timer_over),
        "attention": partial(attention.attention, target),
        "experts": partial(experts.experts, target),
        "model": whole_model,
        "start": partial(start.start, target),
        **{name: partial(peers.beside, target, name) for name in peers.PEERS},
    }
