"""A log-sum-exp of the scores, and weights with no softmax, need no matrix of scores either."""

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support.arrays import assert_close, random, softmax, wide

SIZES = (1, 700), (40, 150), (5, 3)
"""Rows and keys. The last has rows that see no key."""


def causal(xp, s):
    rows, keys = s.shape[-2:]
    return xp.arange(keys) <= xp.arange(rows)[:, None] + (keys - rows)


def traced(function, dtype="float32"):
    """`function` takes the scores and the values of four query heads, which share two others."""

    def program(q, k, v):
        k, v = (fw.repeat(x, 2, 0) for x in (k, v))
        return function(fw.matmul(q, k.mT, dtype="float32") * 0.25, v)

    shapes = (4, "rows", 32), (2, "keys", 32), (2, "keys", 32)
    return fw.trace(program, *(fw.spec(x, dtype) for x in shapes))


def arguments(rows, keys, dtype="float32"):
    """The arguments, and their scores and values in float64."""
    shapes = (4, rows, 32), (2, keys, 32), (2, keys, 32)
    q, k, v = args = [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    return args, wide(q) @ wide(k).repeat(2, 0).mT * 0.25, wide(v).repeat(2, 0)


def beside_softmax(s, v):
    s = fw.where(causal(fw, s), s, -fw.inf)
    return fw.matmul(fw.softmax(s).astype(v.dtype), v, dtype="float32"), fw.logsumexp(s, -1)


def before_exp(s, v):
    s = fw.where(causal(fw, s), s, -fw.inf)
    return fw.exp(fw.log_softmax(s)) @ v.astype("float32"), fw.logsumexp(s, -1)


def test_probabilities_that_come_from_a_log_softmax_need_no_other_launch():
    executable = fw.compile(traced(before_exp), target="linux-aarch64", strict=True)
    assert executable.explain(*arguments(9, 20)[0]).launches == 1


def test_a_log_sum_exp_comes_from_the_same_launch(target):
    executable = fw.compile(traced(beside_softmax, "float16"), target=target, strict=True)
    for size in SIZES:
        args, s, v = arguments(*size, "float16")
        s = np.where(causal(np, s), s, -np.inf)
        result, total = executable(*args)
        assert_close(result, softmax(s) @ v, 2e-3)
        assert_close(total, torch.logsumexp(torch.tensor(s), -1).numpy())
        assert executable.explain(*args).launches == 1
    fw.verify(executable, *arguments(9, 20, "float16")[0])


def test_statistics_of_scores_that_are_not_finite():
    def statistics(s, v):
        return fw.softmax(s) @ v, s.max(-1), fw.logsumexp(s, -1), fw.exp(s - 3).sum(-1)

    (q, k, v), _, _ = arguments(3, 300)
    q[..., 0], k[0, 7, 0], k[1, 290, 0], q[1, :, 0] = 1, np.inf, np.nan, -1
    s = torch.tensor(wide(q) @ wide(k).repeat(2, 0).mT * 0.25)
    _, *got = fw.compile(traced(statistics), target="cpu", strict=True)(q, k, v)
    for each, want in zip(got, (s.amax(-1), s.logsumexp(-1), (s - 3).exp().sum(-1)), strict=True):
        assert_close(each, want.numpy())


def test_scores_that_are_stored_anyway_keep_their_own_maximum():
    program = traced(lambda s, v: (fw.softmax(s) @ v, s, s == s.max(-1, keepdims=True)))
    *_, is_greatest = fw.compile(program, target="cpu")(*arguments(20, 50)[0])
    assert is_greatest.any(-1).all()


def test_a_shared_prefix_has_its_own_attention(target):
    def cascade(xp, q, prefix, own, length):
        hidden = xp.where(xp.arange(own.shape[1]) < length, q @ own.mT, -np.inf)
        weights = (softmax if xp is np else fw.softmax)(xp.concat([q @ prefix.T, hidden], -1) / 4)
        count = prefix.shape[0]
        return weights[..., :count] @ prefix + weights[..., count:] @ own

    specs = map(fw.spec, [(5, 4, 16), ("shared", 16), (5, "own", 16)])
    program = fw.trace(lambda *x: cascade(fw, *x), *specs, 0)
    executable = fw.compile(program, target=target, strict=True)
    for shared, length in (150, 7), (3, 0), (0, 9):
        args = random((5, 4, 16)), random((shared, 16), seed=1), random((5, 9, 16), seed=2)
        assert_close(executable(*args, length), cascade(np, *map(wide, args), length))
        flops = [kernel.flops for kernel in executable.explain(*args, length).kernels]
        assert sorted(flops) == sorted(2 * 20 * keys * 32 for keys in (shared, 9))


def sigmoid(xp, s):
    return 1 / (1 + xp.exp(-s))


WEIGHTS = {
    "sigmoid of a mask": lambda xp, s: sigmoid(xp, xp.where(causal(xp, s), s - 2, -np.inf)),
    "signed": lambda xp, s: s * 1000 * causal(xp, s),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_with_no_softmax(name, target):
    program = traced(lambda s, v: WEIGHTS[name](fw, s) @ v.astype("float32"), "float16")
    executable = fw.compile(program, target=target, strict=True)
    for size in SIZES:
        args, s, v = arguments(*size, "float16")
        assert_close(executable(*args), WEIGHTS[name](np, s) @ v)
        (kernel,) = executable.explain(*args).kernels
        assert kernel.kind == "attention"
        assert "skips the keys that the mask hides" in kernel.notes
    fw.verify(executable, *arguments(9, 20, "float16")[0])


def test_rounded_weights_with_no_softmax_pass_over_unwritten_slots(target):
    def attend(q, k, v, flags):
        return fw.where(flags, -fw.maximum(q @ k.T, 0), 0) @ v

    q, k, v = (random((n, 16), "float16", seed) for seed, n in enumerate([70, 300, 300]))
    flags = np.arange(300) % 200 < 37
    want = -np.maximum(wide(q) @ wide(k)[flags].T, 0) @ wide(v)[flags]
    k[~flags] = v[~flags] = np.nan
    cache = fw.spec(("keys", 16), "float16")
    program = fw.trace(attend, q, cache, cache, fw.spec(("keys",), bool))
    assert_close(fw.compile(program, target=target)(q, k, v, flags), want)


@pytest.mark.parametrize("is_weighted", [True, False])
def test_scores_that_are_summed_over_heads(is_weighted, target):
    def index(xp, q, k, weights):
        terms = xp.maximum(q @ k.T, 0)
        terms = xp.where(causal(xp, terms[:, 0])[:, None], terms, 0)
        return (terms * weights[..., None] if is_weighted else terms).sum(axis=1)

    specs = map(fw.spec, [("tokens", 5, 16), ("keys", 16), ("tokens", 5)])
    program = fw.trace(lambda q, k, weights: index(fw, q, k, weights), *specs)
    executable = fw.compile(program, target=target, strict=True)
    args = random((3, 5, 16)), random((150, 16), seed=1), random((3, 5), seed=2)
    assert_close(executable(*args), index(np, *map(wide, args)))
    assert [x.kind for x in executable.explain(*args).kernels] == ["attention"]


def test_an_mlp_stays_two_matmuls():
    specs = map(fw.spec, [(300, 64), (64, 1024), (1024, 64)])
    program = fw.trace(lambda x, up, down: fw.maximum(x @ up, 0) @ down, *specs)
    kernels = fw.compile(program, target="linux-aarch64").explain().kernels
    assert [kernel.kind for kernel in kernels] == ["matmul, many rows"] * 2
