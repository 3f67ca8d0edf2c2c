"""Compiles formats on every path, against their own packages' decoders.

    python -m tests.campaigns.formats TARGET [FORMAT...]

Each must give the right product at one row, a few and many, in one launch, with float and with int8
activations. It must stay packed, and also work as an embedding and as a stack of experts.
"""

import sys
import time

import numpy as np

import fusewright as fw
from fusewright.driver.executable import runner_of
from tests.support import oracles, quantizers
from tests.support.arrays import assert_close, random, wide

NAMES = [*oracles.MORE_BLOCKS, *oracles.GRIDS, *quantizers.SAMPLES, "IQ4_NL", "MXFP4"]


def sample_of(name, depth, columns, seed=0):
    make = quantizers.sample if name in quantizers.SAMPLES else oracles.blocks
    return make(name, depth, columns, seed)


def bound(sample, fn, *specs, **options):
    def program(*args):
        weight = fw.dequantize(args[len(specs) :], sample.format, **sample.options)
        return fn(weight, *args[: len(specs)])

    bind = dict(enumerate(sample.parts, len(specs)))
    return fw.compile(fw.trace(program, *specs, *sample.parts), bind=bind, strict=True, **options)


def check_products(name, target, activations=None, dtype="float32"):
    sample = sample_of(name, 768, 136)
    options = {"target": target, "activations": activations}
    spec = fw.spec(("rows", 768), dtype)
    exe = bound(sample, lambda weight, x: x @ weight.astype(dtype), spec, **options)
    for x in (random((count, 768), dtype) for count in (1, 3, 21)):
        assert_close(exe(x), wide(x) @ sample.matrix, 2e-2 if activations else None)
        assert exe.explain(x).launches == 1
    if target.startswith("cpu"):
        np.testing.assert_array_equal(exe(x[:1]), exe(x)[:1])
        fw.verify(exe, x[:1])


def check_size(name, target, activations=None):
    sample = sample_of(name, 2048, 1024)
    exe = bound(
        sample,
        lambda w, ids: w.T[ids] @ w,
        fw.spec((1,), "int32"),
        target=target,
        activations=activations,
    )
    held, given = (sum(x.nbytes for x in xs) for xs in (runner_of(exe).weights, sample.parts))
    assert held <= 1.15 * given, held / given
    assert_close(exe(np.int32([77])), sample.matrix.T[[77]] @ sample.matrix, activations and 2e-2)


def check_experts(name, target):
    samples = [sample_of(name, 256, 40, seed) for seed in range(3)]
    parts = tuple(map(np.stack, zip(*(x.parts for x in samples), strict=True)))
    specs = fw.spec(("rows", 1, 256)), fw.spec(("rows",), "int32")
    stack = samples[0]._replace(parts=parts)
    exe = bound(stack, lambda weights, x, ids: x @ weights[ids], *specs, target=target)
    for rows in (2, 21):
        x, ids = random((rows, 1, 256)), np.int32(np.arange(rows) * 2 % 3)
        assert_close(exe(x, ids), wide(x) @ np.stack([each.matrix for each in samples])[ids])


def check(name, target):
    check_products(name, target)
    if target.startswith("cpu"):
        check_products(name, target, activations="int8")
        check_size(name, target, "int8")
    else:
        check_products(name, target, dtype="float16")
    check_size(name, target)
    check_experts(name, target)


if __name__ == "__main__":
    for name in sys.argv[2:] or NAMES:
        start = time.perf_counter()
        check(name, sys.argv[1])
        print(f"{name} passes, in {time.perf_counter() - start:.1f} s", flush=True)
