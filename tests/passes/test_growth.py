"""Long and wide programs become kernels of a bounded size. benchmarks/growth.py times them."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.driver.executable import runner_of
from fusewright.ir.limits import Limits
from fusewright.ir.spec import Section, leaves, loads_in
from fusewright.passes import pipeline
from fusewright.tensor import views
from tests.support.arrays import assert_close, random, run, wide


@pytest.fixture
def limit(monkeypatch):
    """Takes the `Limits` that every target is to state."""
    lower = pipeline.lower

    def use(limits):
        def limited(program, signature, bound, donated, preferences, *rest):
            stated = preferences._replace(limits=limits)
            return lower(program, signature, bound, donated, stated, *rest)

        monkeypatch.setattr(pipeline, "lower", limited)

    return use


def repeated(step, count):
    def chained(x, *rest):
        for i in range(count):
            x = step(x, *rest, i)
        return x

    return chained


def test_views_that_never_cancel():
    """Spelled as one index, their text would double at each."""
    shuffle = repeated(lambda x, _: x.reshape(-1, 6, 10).mT[:, ::-1].reshape(-1, 60), 40)
    assert_close(run(shuffle, x := random((2, 60))), shuffle(x))


def test_butterflies_are_not_written_out_whole():
    """Each of the 64 results of six stages depends on 64 inputs, or on 64 columns of a matmul."""

    def rotate(xp, x):
        for stage in range(6):
            pairs = x.reshape(3, -1, 2, 1 << stage)
            a, b = pairs[:, :, 0], pairs[:, :, 1]
            x = xp.stack([a + b, a - b], 2).reshape(3, 64)
        return x

    x, w = random((3, 64)), random((64, 64))
    program = fw.trace(lambda x, w: rotate(fw, rotate(fw, x) @ w), x, w)
    exe = fw.compile(program, target="cpu", bind={"w": w})
    assert_close(exe(x), rotate(np, rotate(np, wide(x)) @ w))
    parts = [part for spec in runner_of(exe).compiled.specs() for part in spec.parts]
    assert max(len(x.weights) for x in leaves(tuple(parts), Section)) <= 8
    assert max(len(loads_in(part)) for part in parts) < 32


def test_gathers_inside_each_other():
    chase, table = repeated(lambda at, table, _: table[at], 100), np.arange(11) * 7 % 11
    assert_close(run(chase, table, table), chase(table, table))


@pytest.mark.parametrize("start", [lambda x: x, lambda x: x @ x], ids=["loop", "epilogue"])
def test_a_chain_is_cut_into_kernels(start, limit):
    limit(Limits(operations=40, epilogue_operations=20))
    chain, x = repeated(lambda x, i: abs(x - 1) + x / 4, 60), random((5, 5))
    executable = fw.compile(fw.trace(lambda x: chain(start(x)), x), target="cpu")
    assert_close(executable(x), chain(start(wide(x))), 1e-3)
    assert max(kernel.spec.count("abs(") for kernel in runner_of(executable).compiled.kernels) < 20


def test_a_join_of_many_arrays(monkeypatch, limit):
    monkeypatch.setattr(views, "MAX_JOINED", 3)
    limit(Limits().with_arrays(8))
    parts = [random((1 + i % 2, 2), seed=i) for i in range(25)]
    executable = fw.compile(fw.trace(lambda *xs: fw.concat(xs), *parts), target="cpu")
    assert_close(executable(*parts), np.concatenate(parts))
    assert executable.explain().launches > 1


def test_many_matmuls_of_one_input(limit):
    limit(Limits(anchors=2))
    x, *weights = (random((1 if i == 0 else 4, 4), seed=i) for i in range(6))
    program = fw.trace(lambda x, *weights: sum(x @ w for w in weights), x, *weights)
    executable = fw.compile(program, target="cpu")
    assert_close(executable(x, *weights), wide(x) @ sum(map(wide, weights)))
    assert executable.explain().launches == 3


def test_more_results_than_one_opencl_kernel_takes():
    program = fw.trace(lambda *xs: tuple(x * 2 for x in xs), *[fw.spec((3,))] * 100)
    assert fw.compile(program, target="android-dylib").explain().launches == 4
