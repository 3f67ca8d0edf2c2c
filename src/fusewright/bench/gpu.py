"""The matmul on a GPU, beside cuBLAS with the same weights in f16."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from fusewright.bench.matmul import Problem
from fusewright.bench.timing import Result, in_turn, verify

ROTATED_BYTES = 400 << 20


def matmuls(target: str) -> Iterator[Result]:
    problem = Problem()
    copies = problem.copies(ROTATED_BYTES, target)
    exact = torch.from_numpy(problem.decoded()).to(target)
    dense = [exact.half() for _ in range(4)]
    for rows in (1, 16, 512):
        x = torch.from_numpy(problem.input(rows)).to(target)
        verify(problem.name(rows), copies[0](x).cpu().numpy(), (x.float() @ exact).cpu().numpy())
        ours = _replayed([partial(copy, x) for copy in copies])
        peer = _replayed([partial(torch.matmul, x, dense[i % 4]) for i in range(len(copies))])
        times = in_turn(9, ours, peer)
        yield Result(problem.name(rows), "calls/ms", 1 / times[0], "cuBLAS f16", 1 / times[1])


def _replayed(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """A timer for one call's milliseconds, in a CUDA graph that makes them all."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def timer() -> float:
        start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
        graph.replay()  # Keeps the GPU busy, so that the host's delay is not timed.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / len(calls)

    return timer
