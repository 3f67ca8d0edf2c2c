"""A long chain of maps is not computed again from its start."""

import numpy as np

import fusewright as fw
from tests.support.arrays import assert_close, random


def test_layers_with_a_norm_after_each_branch_have_the_same_kernels():
    def layers(xp, x, *weights):
        for weight in weights:
            y = x @ weight
            x = x + y / xp.sqrt((y * y).mean(-1, keepdims=True))
        return x

    args = [random((1, 64), "float32"), *(random((64, 64), "float32", i) / 8 for i in range(14))]
    exe = fw.compile(fw.trace(lambda *x: layers(fw, *x), *args), target="cpu")
    assert len({x.code for x in exe.explain(*args).kernels}) <= 6
    assert_close(exe(*args), layers(np, *(x.astype(float) for x in args)), 1e-3)
