"""A whole model's decode step: against the read rate, for more sequences, and beside vLLM.

On an NVIDIA GPU, nothing here imports torch.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from fusewright.backends.cuda.runtime.base import CudaRuntime
from fusewright.backends.targets import backend_for
from fusewright.bench import cuda_ceilings
from fusewright.bench.batch import Batch
from fusewright.bench.gpu import vllm_engine
from fusewright.bench.gpu.random_llama import SHAPES, RandomLlama
from fusewright.bench.gpu.vllm_engine import Load
from fusewright.bench.jobs import step_seconds, whole_seconds
from fusewright.bench.timing import Result, Timer, in_turn, verify
from fusewright.driver.executable import Executable
from fusewright.driver.runner import Runner
from fusewright.engine.model import Model
from fusewright.engine.options import LoadOptions
from fusewright.engine.sampling.settings import SamplingOptions
from fusewright.engine.source import DEFAULT_SEQ_LEN, ModelSource
from fusewright.errors import Error, human_bytes
from fusewright.ir.arrays import to_numpy
from fusewright.models import architecture

CACHED, STEPS = 512, 32
SEQUENCES, BESIDE_VLLM = (1, 2, 4, 8, 16, 64), (1, 16, 64)
PREFILL, SERVED = Load(1, 2048, 1), Load(512, 128, 128)
IDS = np.random.default_rng(0).integers(0, 128000, 2048).tolist()
SAMPLINGS: dict[str, SamplingOptions] = {
    "greedy": {},
    "sampled": {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": 0},
}
BYTES_PER_WEIGHT = 18 / 32
"""q4f16_0 has 16 bytes of codes and 2 of scale for 32 weights."""


def compiled(
    checkpoint: RandomLlama, target: str, invariant: bool = False, activations: str | None = None
) -> Model:
    backend, options = (
        backend_for(target),
        LoadOptions(activations=activations, invariant=invariant),
    )
    source = ModelSource(
        checkpoint, architecture(checkpoint.config), None, DEFAULT_SEQ_LEN, options
    )
    built, weights = source.build(backend)
    return source.model(Executable(Runner(backend, built, list(weights))), invariant)


def _prompt(row: int) -> list[int]:
    return list(IDS[row : row + CACHED])


def decode_timer(model: Model, sequences: int, sampling: str = "greedy") -> Timer:
    prompts = [_prompt(row) for row in range(sequences)]
    return partial(step_seconds, model, prompts, STEPS, SAMPLINGS[sampling])


@cache
def _step_seconds(target: str, shape: str, counts: tuple[int, ...]) -> dict[int, float]:
    """By the number of sequences. Each step's logits must match those of a prefill."""
    model = compiled(RandomLlama(shape), target)
    batch = Batch(model._executable, max(counts), CACHED)
    prefilled = (batch.prefill(row, _prompt(row)) for row in range(max(counts)))
    want = np.concatenate([to_numpy(x.logits) for x in prefilled])
    for count in counts:
        got = batch.decode({row: batch.tokens[row].pop() for row in range(count)})
        verify(f"{shape}'s decode of {count} sequences", got, want[:count], 3e-2)
    del batch
    return dict(zip(counts, in_turn(5, *(decode_timer(model, x) for x in counts)), strict=True))


def step_bytes(shape: str) -> tuple[float, int]:
    """What a step of one sequence must read: every matrix but the embedding, and the KV cache."""
    x = SHAPES[shape]
    queries, keys = (x["head_dim"] * x[f"num_{y}_heads"] for y in ("attention", "key_value"))
    layer = 2 * queries + 2 * keys + 3 * x["intermediate_size"]
    weights = x["hidden_size"] * (x["num_hidden_layers"] * layer + x["vocab_size"])
    return weights * BYTES_PER_WEIGHT, x["num_hidden_layers"] * 2 * keys * CACHED * 2


def _read_rate(target: str) -> float:
    if isinstance(backend := backend_for(target), CudaRuntime):
        return in_turn(5, cuda_ceilings.read_rate(backend.device))[0]
    from fusewright.bench.gpu.timing import read_rate

    return read_rate()


def decode(target: str, shape: str) -> Iterator[Result]:
    times = _step_seconds(target, shape, SEQUENCES if shape == "8B" else (1,))
    bound = _read_rate(target) / sum(step_bytes(shape))
    yield Result(f"{shape}, decode", "tokens/s", 1 / times[1], "the read rate", bound)
    for count in [*times][1:]:
        name = f"{shape}, a step of {count} sequences"
        yield Result(name, "µs", times[count] * 1e6, "a step of one", times[1] * 1e6, True)


@cache
def _load_seconds(target: str, activations: str | None) -> list[float]:
    """For `PREFILL` and `SERVED`. As for vLLM, each is the shorter of two runs."""
    model, times = compiled(RandomLlama(), target, activations=activations), []
    gc.freeze()  # As `fusewright serve` and vLLM do once they have started.
    for requests, prompt, new in PREFILL, SERVED:
        ids = np.random.default_rng(0).integers(0, SHAPES["8B"]["vocab_size"], (requests, prompt))
        times.append(min(whole_seconds(model, ids.tolist(), new) for _ in range(2)))
    gc.unfreeze()
    return times


def _loads(target: str, peer: str, theirs: list[float]) -> Iterator[Result]:
    """A prefill counts its prompt's tokens, and many requests count those that they generate."""
    served = "{} requests of {} tokens in and {} out".format(*SERVED)
    tokens = {f"prefill of {PREFILL.prompt}": PREFILL.prompt, served: SERVED.requests * SERVED.new}
    for activations in [None, "fp8"] if backend_for(target).preferences.fp8_layout else [None]:
        times = zip(tokens.items(), _load_seconds(target, activations), theirs, strict=True)
        for (name, count), own, other in times:
            name += f", in {activations}" if activations else ""
            yield Result(f"8B, {name}", "tokens/s", count / own, peer, count / other)


def serving(target: str) -> Iterator[Result]:
    yield from _loads(target, "float activations", _load_seconds(target, None))


def beside_vllm(target: str, kernel: str) -> Iterator[Result]:
    vllm_engine.require()
    times, title = _step_seconds(target, "8B", SEQUENCES), f"vLLM with {kernel.title()}"
    card = int(target.partition(":")[2] or 0)
    theirs = vllm_engine.measure(kernel, SHAPES["8B"], CACHED, BESIDE_VLLM, [PREFILL, SERVED], card)
    if theirs.weight_bytes > 1.2 * (own_bytes := step_bytes("8B")[0]):
        size = human_bytes(theirs.weight_bytes)
        raise Error(f"{title} has {size} of weights, so it has left some of them unquantized")
    for count, rate in zip(BESIDE_VLLM, theirs.rates, strict=True):
        name = f"8B, decode of {count} sequence{'s' * (count > 1)}"
        yield Result(name, "tokens/s", count / times[count], title, rate)
    yield from _loads(target, title, theirs.seconds)
    yield Result("8B, weights read", "MB", own_bytes / 1e6, title, theirs.weight_bytes / 1e6, True)
