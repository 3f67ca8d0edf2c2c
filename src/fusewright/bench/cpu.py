"""The matmul on a CPU, beside the processor's own ceilings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fusewright.backends.cpu import toolchain
from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.cpu.pool import CACHE_LINE
from fusewright.backends.interface import Kernel, Step
from fusewright.bench.matmul import COLUMNS, DEPTH, Problem
from fusewright.bench.timing import Result, Timer, in_turn, seconds, verify
from fusewright.bench.weights import random_packed
from fusewright.driver.executable import Executable
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.index import ZERO

ROTATED_BYTES = 768 << 20
READ_TASK, ARITHMETIC_TASK, ARITHMETIC_TASKS = 1 << 20, 3 << 22, 1024


def matmuls(backend: CpuBackend) -> Iterator[Result]:
    problem = Problem(random_packed("q4f16_0", DEPTH, COLUMNS), backend.name, backend.threads)
    copies = problem.copies(ROTATED_BYTES)
    one, many = problem.input(1), problem.input(512)
    for x in (one, many):
        verify(problem.name(len(x)), copies[0](x), problem.expected(x))
    ceiling = _ceilings(backend)

    ours = partial(seconds, lambda: [copy(one) for copy in copies])
    times = in_turn(15, ours, ceiling("read_memory", ROTATED_BYTES // READ_TASK, READ_TASK))
    rates = len(copies) * problem.nbytes / times[0], ROTATED_BYTES / times[1]
    yield Result(problem.name(1), "GB/s", rates[0] / 1e9, "read rate", rates[1] / 1e9)

    ours = partial(seconds, lambda: copies[0](many))
    times = in_turn(5, ours, ceiling("multiply_add", ARITHMETIC_TASKS, ARITHMETIC_TASK))
    rates = (
        2 * len(many) * DEPTH * COLUMNS / times[0],
        ARITHMETIC_TASKS * ARITHMETIC_TASK / times[1],
    )
    yield Result(problem.name(len(many)), "GFLOP/s", rates[0] / 1e9, "f32 peak", rates[1] / 1e9)


def each_on(executables: Sequence[Executable], x: Array) -> Timer:
    return lambda: seconds(lambda: [executable(x) for executable in executables]) / len(executables)


def _ceilings(backend: CpuBackend) -> Callable[[str, int, int], Callable[[], float]]:
    source = Path(__file__).with_name("ceilings.c").read_text()
    library = toolchain.load(f"#define W {backend.isa.lanes}\n{source}", backend.isa.flags)
    kernel, data = (
        Kernel(source, "", (), (F32,), False, ZERO),
        np.full(ROTATED_BYTES // 4, 0.5, F32),
    )

    def timer(name: str, tasks: int, each: int) -> Callable[[], float]:
        code = toolchain.function(library, name)
        step = Step(kernel, code, ((0, 0),), (tasks, each), tasks, CACHE_LINE)
        return partial(seconds, backend.queue([step]).record([data]))

    return timer
