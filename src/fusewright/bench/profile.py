"""Each kernel's time, beside the bound that its bytes and its FLOPs set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.opencl.backend import OpenClBackend
from fusewright.bench import ceilings, opencl
from fusewright.bench.timing import in_turn, seconds
from fusewright.driver.executable import Executable
from fusewright.driver.page.contents import Timings
from fusewright.driver.report import KernelReport, Report
from fusewright.engine.batch import Batch
from fusewright.engine.model import MOST_LANES, Model
from fusewright.engine.sampling import require
from fusewright.errors import human_bytes

PROMPT = 512
SECONDS, FEWEST_RUNS, MOST_RUNS = 1.0, 3, 200
"""A plan runs again and again for about so long."""


class Row(NamedTuple):
    """Equal launches. The figures are for one of them."""

    kind: str
    line: str
    runs: int
    seconds: float
    bytes: int
    flops: int
    products: str
    bound: float
    bound_by: str


@dataclass(frozen=True)
class Profile:
    device: str
    read_rate: float
    peaks: dict[str, float]
    plans: dict[str, list[Row]]

    def as_dict(self) -> dict[str, Any]:
        plans = {name: [row._asdict() for row in rows] for name, rows in self.plans.items()}
        return {**vars(self), "plans": plans}

    def __str__(self) -> str:
        peaks = "".join(f", {rate / 1e9:.0f} GFLOP/s in {x}" for x, rate in self.peaks.items())
        heading = f"{self.device}: reads {self.read_rate / 1e9:.1f} GB/s{peaks}"
        masked = any(x.kind == "attention" for rows in self.plans.values() for x in rows)
        note = ["Attention's bound also counts the keys that a mask hides."] * masked
        return "\n\n".join([heading, *(_table(*plan) for plan in self.plans.items()), *note])


def _table(title: str, rows: Sequence[Row]) -> str:
    total, bound = sum(x.runs * x.seconds for x in rows), sum(x.runs * x.bound for x in rows)
    lines = [
        f"{title}: {total * 1e3:.3f} ms, with a bound of {bound * 1e3:.3f}",
        f"{'runs':>5}  {'kernel':<18}{'line':<18}{'share':>6}{'bytes':>11}{'MFLOP':>9}"
        f"{'us each':>10}{'bound':>10}{'reached':>9}",
    ]
    lines += (
        f"{x.runs:>5}  {x.kind:<18}{x.line[-17:]:<18}{x.runs * x.seconds / total:6.1%}"
        f"{human_bytes(x.bytes):>11}{x.flops / 1e6:9.1f}{x.seconds * 1e6:10.1f}"
        f"{x.bound * 1e6:10.1f}{x.bound / x.seconds:9.0%} of {x.bound_by}"
        for x in rows
    )
    return "\n".join(lines)


def of_program(executable: Executable, args: Sequence[Any]) -> Profile:
    return _profile(executable, {executable._plan.signature.name: args})


def of_model(model: Model, tokens: int | None, lanes: int) -> Profile:
    """The last piece of a prompt, and a decode step of so many sequences that hold it."""
    tokens = min(PROMPT, model.max_seq_len - 1) if tokens is None else tokens
    require("tokens", tokens, Integral, 1, model.max_seq_len - 1)
    require("batch", lanes, Integral, 1, MOST_LANES)
    executable = model._executable
    # Attention's bytes count every slot, so there are no spare ones.
    state = Batch(executable, lanes, tokens + 1)
    ids = np.random.default_rng(0).integers(model._vocabulary, size=(lanes, tokens + 1)).tolist()
    for lane, each in enumerate(ids):
        state.prefill(lane, each[:-1])
    decode = state.arguments({lane: each[-1:] for lane, each in enumerate(ids)})
    piece = state.chunks(ids[0][:-1])[-1]
    del state.tokens[0][-len(piece) :]
    plans = {
        f"prefill, {len(piece)} tokens after {tokens - len(piece)}": state.arguments({0: piece}),
        f"decode, {lanes} x 1 token after {tokens}": decode,
    }
    return _profile(executable, plans)


def last_step(model: Model, tokens: int, context: int | None) -> list[Any]:
    """The arguments of a step of so many tokens, which fills a cache of `context`."""
    require("tokens", tokens, Integral, 1, model.max_seq_len)
    executable = model._executable
    context = min(context or max(PROMPT, tokens), model.max_seq_len)
    state = Batch(executable, 1, context)
    ids = np.random.default_rng(0).integers(model._vocabulary, size=context).tolist()
    count = len(state.chunks(ids[:tokens])[0])
    executable._timer(*state.arguments({0: ids[:1]}))  # If it cannot, say so before a long prefill.
    if count < context:
        state.prefill(0, ids[:-count])
    return state.arguments({0: ids[-count:]})


def of_launches(executable: Executable, args: Sequence[Any]) -> tuple[Report, Timings]:
    report, medians = executable.explain(*args), _medians(executable, args)
    return report, Timings(*_ceilings(executable, report.kernels), medians)


def summary(report: Report, timings: Timings) -> Profile:
    device, read, peaks, medians = timings
    return Profile(device, read, peaks, {report.name: _rows(report, medians, read, peaks)})


def _profile(executable: Executable, plans: Mapping[str, Sequence[Any]]) -> Profile:
    timed = {name: (executable.explain(*x), _medians(executable, x)) for name, x in plans.items()}
    kernels = [kernel for report, _ in timed.values() for kernel in report.kernels]
    device, read, peaks = _ceilings(executable, kernels)
    return Profile(device, read, peaks, {name: _rows(*x, read, peaks) for name, x in timed.items()})


def _ceilings(
    executable: Executable, kernels: Sequence[KernelReport]
) -> tuple[str, float, dict[str, float]]:
    backend = executable._backend
    kinds = sorted({kernel.products for kernel in kernels})
    if isinstance(backend, OpenClBackend):
        device = backend.name
        measures = [opencl.read_rate(backend), *[opencl.peak(backend)] * len(kinds)]
    else:
        assert isinstance(backend, CpuBackend)
        device = f"{backend.name}, {backend.threads} threads"
        # A saved executable's back end compiles nothing.
        host = CpuBackend(backend.name.removeprefix("cpu:"), backend.threads)
        measures = [ceilings.read_rate(host), *(ceilings.peak(host, x) for x in kinds)]
    read, *rates = in_turn(3, *measures)
    return device, read, dict(zip(kinds, rates, strict=True))


def _rows(
    report: Report, medians: Sequence[float], read: float, peaks: Mapping[str, float]
) -> list[Row]:
    def row(kernel: KernelReport, times: list[float]) -> Row:
        size, kind = kernel.bytes_read + kernel.bytes_written, kernel.products
        bound = max((size / read, "memory"), (kernel.flops / peaks[kind], kind))
        line = kernel.lines[-1] if kernel.lines else None
        place = f"{line.file.rpartition('/')[2]}:{line.line}" if line else ""
        mean = max(sum(times) / len(times), 1e-9)
        return Row(kernel.kind, place, len(times), mean, size, kernel.flops, kind, *bound)

    folded = defaultdict(list)
    for kernel, median in zip(report.kernels, medians, strict=True):
        folded[kernel].append(median)
    return [row(*x) for x in folded.items()]


def _medians(executable: Executable, args: Sequence[Any]) -> list[float]:
    """The median time of each launch."""
    timer = executable._timer(*args)
    runs = int(min(max(SECONDS / seconds(timer), FEWEST_RUNS), MOST_RUNS))
    return [float(x) for x in np.median([timer() for _ in range(runs)], axis=0)]
