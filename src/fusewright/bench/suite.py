"""Which benchmarks a target gets, and their table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright import progress
from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.cpu.pool import usable_cores
from fusewright.bench import cpu, decode
from fusewright.bench.timing import Result
from fusewright.driver.targets import backend_for
from fusewright.engine.load import load_model
from fusewright.errors import Error, unknown

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("matmul", "model")


@dataclass(frozen=True)
class Results:
    device: str
    results: list[Result]

    def as_dict(self) -> dict[str, Any]:
        rows = [{**x._asdict(), "ratio": x.ours / x.peer} for x in self.results]
        return {"device": self.device, "results": rows}

    def __str__(self) -> str:
        width = max(len(x.name) for x in self.results)
        rows = [f"{self.device}\n\n{'':{width}}{'fusewright':>12}{'peer':>9}{'':10}{'ratio':>6}"]
        for name, unit, ours, peer_name, peer in self.results:
            rows.append(
                f"{name:{width}}{ours:12.1f}{peer:9.1f} {unit:9}{ours / peer:6.2f}  of {peer_name}"
            )
        return "\n".join(rows)


def run(
    model: str | None, only: str | None, quantization: str, target: str, threads: int | None
) -> Results:
    parts = PARTS if only is None else (only.strip().lower(),)
    if parts[0] not in PARTS:
        raise unknown("benchmark", only, PARTS)
    backend, results = backend_for(target, threads), []
    threads = threads or usable_cores()
    if isinstance(backend, CpuBackend):
        place, device = "cpu", f"{backend.name}, {threads} threads"
        matmuls = cpu.matmuls(backend)
    elif "interpreted" in backend.name:
        raise Error("Triton's interpreter is not worth timing", hint="unset TRITON_INTERPRET")
    else:
        import torch

        from fusewright.bench import gpu

        place, device = backend.name, torch.cuda.get_device_name(backend.name)
        matmuls = gpu.matmuls(place)
    if "model" in parts and (model or only or place == "cpu"):
        decode.require_peer()
        name = model or DEFAULT_MODEL
        loaded = load_model(name, quantization=quantization, target=backend.name, threads=threads)
        with progress.stage("Timing the model"):
            results.append(
                decode.decode(loaded, f"{Path(name).name} {quantization}", place, threads)
            )
    if "matmul" in parts:
        with progress.stage("Timing matmuls"), backend.active():
            results[:0] = matmuls
    return Results(device, results)
