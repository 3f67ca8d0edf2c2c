"""Equal layers are lowered once. The oracle is the plan of the whole graph."""

from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.targets import backend_for
from fusewright.driver.compile import build
from fusewright.driver.executable import Executable
from fusewright.driver.runner import Runner
from fusewright.passes import pipeline
from fusewright.passes.launches.fills import Repack
from tests.support import checkpoints, families
from tests.support.arrays import assert_close, random

LAYERS = 8


@pytest.fixture
def lowered_sizes(monkeypatch):
    """The number of nodes in each graph that goes through the passes."""
    sizes = []

    def observe(stage, name, state):
        sizes.extend([len(state.program.nodes)] * (name == "simplify"))

    monkeypatch.setattr(pipeline, "OBSERVERS", [*pipeline.OBSERVERS, observe])
    return sizes


def canonical(lowered):
    """All that a plan says, whatever it numbers its kernels, weights, temporaries and values."""
    plan, numbers = lowered.plan, {}

    def first_seen(*key):
        return numbers.setdefault(key, len(numbers))

    def array(kind, number):
        if kind == "temporary":
            return first_seen(kind, number), plan.temporaries[number]
        if kind != "weight":
            return kind, number
        weight = lowered.weights[number]
        if not isinstance(weight, Repack):
            return first_seen(kind, number), source(weight)
        how = lowered.setup_specs[weight.launch.kernel], weight.result
        return first_seen(kind, number), *how, *map(source, weight.sources)

    def source(x):
        return x.tobytes() if isinstance(x, np.ndarray) else id(x)

    def launch(x):
        values = [first_seen("value", i) for i in x.description.identities]
        operands = [(array(*place), offset) for place, offset in x.operands]
        return lowered.specs[x.kernel], operands, x.when, x.description[:-1], values

    return [*map(launch, plan.launches), replace(plan, launches=(), temporaries=())]


def both_plans(folder, quantization=None, preferences=None):
    tracer, program = checkpoints.traced(folder, quantization, prefers_fp16=bool(preferences))
    chosen = preferences or backend_for("cpu", None).preferences
    options = program.signature, tracer.bind, {*tracer.states}, chosen, not preferences
    return [canonical(pipeline.lower(program, *options, cuts)) for cuts in (tracer.cuts, ())]


def deep(name):
    config = families.FAMILIES[name]().get_text_config()
    times = -(-LAYERS // config.num_hidden_layers)
    lists = {x: y * times for x, y in vars(config).items() if x.endswith("layer_types") and y}
    return families.network(name, num_hidden_layers=config.num_hidden_layers * times, **lists)


def test_a_llama_gets_the_plan_of_its_whole_graph(tmp_path, lowered_sizes):
    folder = checkpoints.save(tmp_path, num_hidden_layers=LAYERS)
    short, whole = both_plans(folder, "Q4_0")
    assert short == whole
    assert lowered_sizes[-2] < lowered_sizes[-1] / 2


def test_so_do_layers_of_several_kinds_with_experts_and_recurrences(tmp_path, lowered_sizes):
    short, whole = both_plans(families.save(tmp_path, deep("granite-4-h")))
    assert short == whole
    assert lowered_sizes[-2] < lowered_sizes[-1]


def run_chain(layer, *weights):
    """Compiles `LAYERS` layers with cuts between them, and checks the result. Each has weights."""
    cuts, x = [], random((3, 32))
    arrays = [make(i) for i in range(LAYERS) for make in weights]

    def chain(x, *arrays):
        stream = [x]
        for i in range(0, len(arrays), len(weights)):
            stream.append(layer(stream, *arrays[i : i + len(weights)]))
        cuts.extend(y.node for y in stream[1:])
        return stream[-1] * 2

    program, backend = fw.trace(chain, x, *arrays), backend_for("cpu", None)
    compiled, made = build(program, backend, dict(enumerate(arrays, 1)), (), True, cuts=cuts)
    got = Executable(Runner(backend, compiled, [*made]))(x)
    assert_close(got, fw.evaluate(program, x, *arrays))


def matrix(seed):
    return np.random.default_rng(seed).standard_normal((32, 32), np.float32) / 8


def order(seed):
    return np.random.default_rng(seed).permutation(32).astype(np.int32) // 16


def codes(seed):
    return np.random.default_rng(seed).integers(0, 4, (32, 32), np.uint8)


def test_copies_read_their_own_weights(lowered_sizes):
    run_chain(lambda xs, w: xs[-1] + fw.tanh(xs[-1] @ w), matrix)
    assert len(lowered_sizes) == 1
    assert lowered_sizes[0] < 4 * LAYERS


def skipping(xs, w):
    return xs[-1] @ w + xs[min(len(xs) - 1, 2)]


def normed_after(xs, w):
    y = xs[-1] @ w
    return xs[-1] + y / abs(y).max(-1, keepdims=True)


def in_sorted_groups(xs, codes, groups, scales):
    return xs[-1] @ (codes.astype("float32") * scales[:2][groups] / 2)


@pytest.mark.parametrize(
    ("layer", "weights", "attempts"),
    [
        (skipping, [matrix], 1),
        (normed_after, [matrix], 3),
        (in_sorted_groups, [codes, order, matrix], 2),
    ],
)
def test_layers_that_cannot_be_copied_are_all_lowered(layer, weights, attempts, lowered_sizes):
    run_chain(layer, *weights)
    assert len(lowered_sizes) == attempts
