"""4-bit matmuls at the four shapes of a Llama-3-8B layer, beside one other kernel at a time.

Both sides read equally many bytes: a peer with groups of 32 meets q4f16_0, and one with groups of
128 meets GPTQ. Each has random weights of its own, and is checked against their float32 product.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch

from fusewright.backends.targets import backend_for
from fusewright.bench.gpu import peer_kernels as kernels
from fusewright.bench.gpu.matmul import OTHER_SHAPES
from fusewright.bench.gpu.timing import BLAS, ROTATED_BYTES, against, graph_timer, verify
from fusewright.bench.matmul import COLUMNS, DEPTH, MatmulProblem
from fusewright.bench.timing import Result, Timer
from fusewright.bench.weights import PackedWeight, random_array, random_packed
from fusewright.errors import Error
from fusewright.formats.define import format_named
from fusewright.ir.arrays import to_torch
from fusewright.ir.dtypes import F16, U32

SHAPES = (DEPTH, COLUMNS), *OTHER_SHAPES
ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 129, 256, 385, 512, 1024, 2048, 4096
DEVICE = "cuda"
LEAST_COPIES = 8
"""A graph has at least so many launches, so that its own start counts for little."""


class Peer(NamedTuple):
    title: str
    prepare: Callable[[torch.Tensor, torch.Tensor], kernels.Prepared]
    require: Callable[[], object]
    """Raises an error if it is not installed."""
    group: int
    dtype: torch.dtype = torch.float16
    tolerance: float = 3e-3
    has_8_bit_activations: bool = False


PEERS = {
    "cublas": Peer(BLAS, kernels.cublas, lambda: None, 32),
    # vLLM ships Marlin's float16 kernels for Hopper only as PTX, which an older driver refuses.
    "marlin": Peer("Marlin", kernels.marlin, kernels.vllm_ops, 32, torch.bfloat16, 1.5e-2),
    "machete": Peer("Machete", kernels.machete, kernels.vllm_ops, 128),
    "w4a8": Peer("vLLM's W4A8", kernels.w4a8, kernels.vllm_ops, 128, torch.bfloat16, 8e-2, True),
    "humming": Peer("Humming", partial(kernels.humming, rows=ROWS), kernels.require_humming, 32),
    "humming-w4a8": Peer(
        "Humming's W4A8",
        partial(kernels.humming, rows=ROWS, in_fp8=True),
        kernels.require_humming,
        128,
        torch.float16,
        6e-2,
        True,
    ),
}


def beside(target: str, name: str) -> Iterator[Result]:
    peer, has_run = PEERS[name], False
    peer.require()
    in_fp8 = peer.has_8_bit_activations and bool(backend_for(target).preferences.fp8_layout)
    for shape in SHAPES:
        try:
            theirs = _peer_timers(peer, *shape)
        except Exception as error:  # A peer refuses a card or a shape in any way that it likes.
            warnings.warn(f"{peer.title} is left out at {shape}: {error!r}", stacklevel=1)
            continue
        has_run, problem = True, _problem(target, *shape, peer.group, in_fp8)
        for rows, ours, other in zip(ROWS, _own_timers(problem, in_fp8), theirs, strict=True):
            yield from against(problem.name(rows) + " in fp8" * in_fp8, ours, {peer.title: other})
    if not has_run:
        raise Error(f"{peer.title} failed at every shape", hint="the warnings above say why")


@cache
def _problem(target: str, depth: int, columns: int, group: int, in_fp8: bool) -> MatmulProblem:
    if group == 32:  # Quantizing random floats would take seconds.
        words, scales = (depth // 8, columns), (depth // group, columns)
        parts = {"words": random_array(words, U32), "scales": random_array(scales, F16)}
        weight = PackedWeight(format_named("q4f16_0"), parts, depth, {})
    else:
        weight = random_packed("gptq", depth, columns)
    return MatmulProblem(weight, target, activations="fp8" if in_fp8 else None)


def _own_timers(problem: MatmulProblem, in_fp8: bool) -> Iterator[Timer]:
    copies = problem.copies(max(ROTATED_BYTES, LEAST_COPIES * problem.nbytes))
    bias, *parts = (to_torch(x).to(DEVICE) for x in (problem.bias, *problem.weight.parts.values()))
    exact = problem.decoded(*parts)
    for rows in ROWS:
        x = torch.randn(rows, len(exact), dtype=bias.dtype, device=DEVICE)
        verify(problem.name(rows), copies[0](x), x.float() @ exact + bias, 5e-2 if in_fp8 else 2e-3)
        yield graph_timer([partial(each, x) for each in copies])


def _peer_timers(peer: Peer, depth: int, columns: int) -> list[Timer]:
    codes = torch.randint(16, (depth, columns), dtype=torch.int32, device=DEVICE)
    scales = ((torch.rand(depth // peer.group, columns, device=DEVICE) + 0.5) / 256).to(peer.dtype)
    exact, (weights, run) = kernels.dequantized(codes, scales), peer.prepare(codes, scales)
    count = max(-(-ROTATED_BYTES // sum(x.nbytes for x in weights)), LEAST_COPIES)
    copies, timers = [[x.clone() for x in weights] for _ in range(count)], []
    for rows in ROWS:
        x = torch.randn(rows, depth, dtype=peer.dtype, device=DEVICE)
        verify(f"its product of {rows} rows", run(x, *copies[0]), x.float() @ exact, peer.tolerance)
        timers.append(graph_timer([partial(run, x, *each) for each in copies]))
    return timers
