"""The promise: however a computation is spelled, it takes the same launches and no large memory."""

import numpy as np
import pytest

import fusewright as fw
from tests.support.arrays import assert_close, packed, random, unpacked, wide

K, N = 128, 96
SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


def codes(words):
    """[depth / 8, 8, columns]"""
    return (words[:, None] >> SHIFTS[:, None]) & 15


def by_groups(words, scales):
    """[groups, 32, columns]"""
    return (codes(words).astype(fw.float16).reshape(-1, 32, words.shape[1]) - 7) * scales[:, None]


def plain(words, scales):
    return by_groups(words, scales).reshape(-1, words.shape[1])


def built_in(x, words, scales, bias, a, b):
    return x @ fw.dequantize((words, scales), "q4f16_0") + bias + a + b


def reshaped(x, words, scales, bias, a, b):
    return x @ plain(words, scales) + bias + a + b


def residuals_first(x, words, scales, bias, a, b):
    return b + (a + (bias + fw.matmul(x, plain(words, scales))))


def summed_apart(x, words, scales, bias, a, b):
    return (a + b + bias) + x @ plain(words, scales)


def transposed(x, words, scales, bias, a, b):
    return ((plain(words, scales).T @ x.T + bias[:, None]) + a.T).T + b


def einsum_over_groups(x, words, scales, bias, a, b):
    rows = x.reshape(x.shape[0], scales.shape[0], 32)
    return fw.einsum("mgk,gkn->mn", rows, by_groups(words, scales)) + bias + a + b


def multiply_and_sum(x, words, scales, bias, a, b):
    return (x[:, :, None] * plain(words, scales)).sum(1) + bias + a + b


def gathered(x, words, scales, bias, a, b):
    k = fw.arange(x.shape[1])
    nibbles = (words[k // 8] >> (k % 8 * 4).astype(fw.uint32)[:, None]) & 15
    return x @ ((nibbles.astype(fw.int32) - 7).astype(fw.float16) * scales[k // 32]) + bias + a + b


def stacked(x, words, scales, bias, a, b):
    nibbles = fw.stack([(words >> 4 * j) & 15 for j in range(8)], 1).reshape(x.shape[1], -1)
    return x @ ((nibbles.astype(fw.float16) - 7) * fw.repeat(scales, 32, 0)) + bias + a + b


def divided(x, words, scales, bias, a, b):
    nibbles = (words[:, None] // (np.uint32(1) << SHIFTS)[:, None] % 16).reshape(x.shape[1], -1)
    wide_scales = fw.repeat(scales, 32, 0).astype(fw.float32)
    weight = nibbles * wide_scales - 7 * wide_scales
    return (x.astype(fw.float32) @ weight + bias + a + b).astype(fw.float16)


def batched(x, words, scales, bias, a, b):
    weight = fw.broadcast_to(plain(words, scales), (x.shape[0], x.shape[1], bias.shape[0]))
    return ((x[:, None] @ weight + bias) + a[:, None]).reshape(b.shape) + b


def split_into_heads(x, words, scales, bias, a, b):
    def heads(y):
        return y.reshape(y.shape[0], bias.shape[0] // 8, 8).transpose(1, 0, 2)

    y = heads(x @ plain(words, scales) + bias) + heads(a)
    return (y.transpose(1, 0, 2).reshape(-1) + b.reshape(-1)).reshape(a.shape)


def scaled_afterwards(x, words, scales, bias, a, b):
    nibbles = codes(words).astype(fw.float32).reshape(-1, 32, words.shape[1]) - 7
    partial = x.reshape(x.shape[0], scales.shape[0], 32).transpose(1, 0, 2) @ nibbles
    return ((partial * scales[:, None]).sum(0) + bias + a + b).astype(fw.float16)


def in_two_halves(x, words, scales, bias, a, b):
    left, right = fw.split(plain(words, scales), 2, axis=1)
    return fw.concat([x @ left, x @ right], axis=1) + bias + a + b


SPELLINGS = [
    *(built_in, reshaped, residuals_first, summed_apart, transposed, einsum_over_groups),
    *(multiply_and_sum, gathered, stacked, divided, batched, split_into_heads),
    *(scaled_afterwards, in_two_halves),
]


def operands(rows, depth=K, columns=N):
    x, bias = random((rows, depth), "float16"), random((columns,), "float16")
    a, b = (random((rows, columns), "float16", seed) for seed in (1, 2))
    return x, *packed(depth, columns), bias, a, b


def compiled(spelling, rows, target, bound=False, depth=K, columns=N):
    _, words, scales, bias, _, _ = operands(1, depth, columns)
    x, residual = fw.spec((rows, depth), "float16"), fw.spec((rows, columns), "float16")
    program = fw.trace(spelling, x, words, scales, bias, residual, residual)
    bind = {"words": words, "scales": scales} if bound else {}
    return fw.compile(program, target=target, bind=bind, strict=True)


@pytest.mark.parametrize("bound", [False, True], ids=["unbound", "bound"])
@pytest.mark.parametrize("rows", [1, 20, "rows"])
@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda fn: fn.__name__)
@pytest.mark.slow_to_interpret
def test_every_spelling_is_one_matmul(spelling, rows, bound, target):
    executable = compiled(spelling, rows, target, bound)
    for count in [1, 5, 33] if rows == "rows" else [rows]:
        x, words, scales, bias, a, b = args = operands(count)
        args = (x, bias, a, b) if bound else args
        assert_close(executable(*args), wide(x) @ unpacked(words, scales) + bias + a + b)
        (kernel,) = executable.explain(*args).kernels
        assert kernel.kind.startswith("matmul")
        assert kernel.bytes_written == a.nbytes


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda fn: fn.__name__)
def test_temporaries_do_not_grow_with_the_weight(spelling):
    def temp_bytes(depth, columns):
        program = fw.trace(spelling, *operands(64, depth, columns))
        return fw.compile(program, target="cpu", threads=2).explain().temp_bytes

    assert temp_bytes(2048, 4096) == temp_bytes(512, 2048) < 1 << 20


def test_a_gated_mlp_with_its_norm_is_two_launches(target):
    def mlp(xp, x, gain, gate, up, down):
        h = x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
        opened = h @ gate
        return x + (opened / (1 + xp.exp(-opened)) * (h @ up)) @ down

    shapes = (64,), (64, 80), (64, 80), (80, 64)
    weights = [random(shape, seed=i) for i, shape in enumerate(shapes)]
    program = fw.trace(lambda *x: mlp(fw, *x), fw.spec(("rows", 64)), *weights)
    executable = fw.compile(program, target=target, strict=True)
    for rows, launches in [(1, 2), (4, 2), (40, 3)]:
        args = random((rows, 64)), *weights
        assert_close(executable(*args), mlp(np, *map(wide, args)))
        assert executable.explain(*args).launches == launches


@pytest.mark.parametrize("pairs", ["neighbours", "halves"])
def test_a_rotation_joins_its_matmul(pairs, target):
    def rotated(xp, x, w, angles):
        q = (x @ w).reshape(x.shape[0], 3, 20)
        a, b = (q[..., ::2], q[..., 1::2]) if pairs == "neighbours" else (q[..., :10], q[..., 10:])
        cos, sin = xp.cos(angles), xp.sin(angles)
        turned = [a * cos - b * sin, a * sin + b * cos]
        return xp.stack(turned, -1 if pairs == "neighbours" else -2).reshape(x.shape[0], 60)

    w, angles = random((32, 60)), random((10,))
    program = fw.trace(lambda *x: rotated(fw, *x), fw.spec(("rows", 32)), w, angles)
    executable = fw.compile(program, target=target, bind={1: w}, strict=True)
    for rows in (1, 19):
        x = random((rows, 32))
        assert_close(executable(x, angles), rotated(np, wide(x), wide(w), wide(angles)))
        assert executable.explain(x, angles).launches == 1


@pytest.mark.parametrize(("layers", "rows", "tables"), [(2, 5, 0), (3, 5, 1), (3, "rows", 0)])
def test_cosines_that_many_kernels_share_are_stored_once(layers, rows, tables):
    def turned(xp, x, w, angles):
        cosines = xp.cos(angles)
        for _ in range(layers):
            x = (x @ w) * cosines
        return x

    args = random((5, 32)), random((32, 32)) / 6, random((32,))
    program = fw.trace(lambda *x: turned(fw, *x), fw.spec((rows, 32)), *args[1:])
    executable = fw.compile(program, target="cpu", strict=True)
    assert_close(executable(*args), turned(np, *map(wide, args)))
    assert executable.explain(*args).launches == layers + tables


def patched(x, words, scales):
    weight = plain(words, scales)
    return x @ weight.at[0].set(1)


def test_a_copy_of_a_weight_is_never_silent():
    args = operands(3)[:3]
    program = fw.trace(patched, *args)
    with pytest.warns(fw.FusionWarning, match=r"test_fusion.py:\d+: .*24.0 KiB.*because"):
        executable = fw.compile(program, target="cpu")
    assert_close(executable(*args), fw.evaluate(program, *args))
    with pytest.raises(fw.FusionError, match=r"fw\.materialize"):
        fw.compile(program, target="cpu", strict=True)


def test_materialize_asks_for_the_copy(target):
    args = operands(3)[:3]
    program = fw.trace(lambda x, *w: x @ fw.materialize(plain(*w)), *args)
    executable = fw.compile(program, target=target, strict=True)
    assert_close(executable(*args), wide(args[0]) @ unpacked(*args[1:]))
    assert executable.explain(*args).launches == 2
    assert executable.explain(*args).temp_bytes >= 2 * K * N


def flipped(a, b):
    return (b.T @ a.T).T


@pytest.mark.parametrize("product", [fw.matmul, flipped])
def test_a_norm_marks_the_activation_on_either_side(product):
    def layer(x, w):
        x = x - fw.mean(x, -1, keepdims=True)
        return product(x * fw.rsqrt(fw.mean(x * x, -1, keepdims=True)), w)

    x, w = random((17, 24)), random((24, 160))
    executable = fw.compile(fw.trace(layer, x, w), target="cpu")
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    assert_close(executable(x, w), centred / centred.std(-1, keepdims=True) @ wide(w))
    assert executable.explain(x, w).launches == 2


@pytest.mark.parametrize("product", [fw.matmul, flipped])
def test_rows_gathered_from_a_weight_are_the_activation_on_either_side(product):
    def tied(ids, words, scales):
        w = fw.dequantize((words, scales), "q4f16_0")
        return product(w.T[ids], w)

    ids, (words, scales) = np.array([5, 0, 39], "int32"), packed(64, 40)
    program, w = fw.trace(tied, ids, words, scales), unpacked(words, scales)
    executable = fw.compile(program, target="cpu", bind={1: words, 2: scales}, strict=True)
    assert_close(executable(ids), w.T[ids] @ w)
    (kernel,) = executable.explain(ids).kernels
    assert "repacked" in str(kernel) and "general path" not in str(kernel)


@pytest.mark.parametrize("product", [fw.matmul, flipped])
def test_between_equals_the_results_order_of_axes_picks_the_weight(product):
    def gated(x, w):
        y = product(x, w)
        return fw.silu(y[:, :12]) * y[:, 12:]

    x, w = random((40, 16)), random((16, 24))
    executable, y = fw.compile(fw.trace(gated, x, w), target="cpu"), wide(x) @ wide(w)
    assert_close(executable(x, w), y[:, :12] / (1 + np.exp(-y[:, :12])) * y[:, 12:])
    assert executable.explain(x, w).launches == 1


@pytest.mark.parametrize("last", [fw.materialize, lambda x: x.at[0].set(1.0)])
def test_a_view_that_moves_nothing_is_no_copy(last):
    def launches(fn):
        return fw.compile(fw.trace(fn, x), target="cpu").explain(x).launches

    x = random((6, 10))
    assert launches(lambda x: last(x * 2).reshape(-1).reshape(6, 10)) == launches(
        lambda x: last(x * 2)
    )


def test_a_variance_over_groups_is_not_multiplied_out():
    def spread(x, w):
        return fw.var(1000 + fw.einsum("gk,gkn->ng", x, w), -1)

    x, w = random((4, 32)), random((4, 32, 24))
    want = np.einsum("gk,gkn->ng", wide(x), wide(w)).var(-1)
    assert_close(fw.compile(fw.trace(spread, x, w), target="cpu")(x, w), want, 1e-4)


def test_the_order_of_two_factors_does_not_change_the_plan():
    def launches(multiply):
        def fn(a, b, c):
            return multiply(fw.softmax(fw.tanh(a @ b)), a @ c.T * 2)

        x = [random((40, 40), seed=i) for i in range(3)]
        return [k.ops for k in fw.compile(fw.trace(fn, *x), target="cpu").explain(*x).kernels]

    assert launches(lambda x, y: x * y) == launches(lambda x, y: y * x)


def test_an_empty_result_needs_no_launch():
    def fn(x, w):
        return (x[:0].reshape(4, 0, 2).reshape(0, 8) + 1) @ w @ w

    x, w = random((3, 8)), random((8, 8))
    executable = fw.compile(fw.trace(fn, x, w), target="cpu")
    assert executable(x, w).shape == (0, 8)
    assert executable.explain(x, w).launches == 0


def test_an_update_across_rows_waits_for_every_tile_of_its_base(target):
    def shuffled(x, w, order):
        y = x @ w
        return y.at[order].set(y)

    x, w, order = random((700, 16)), random((16, 24)), np.arange(700)[::-1].copy()
    executable = fw.compile(fw.trace(shuffled, x, w, order), target=target)
    assert_close(executable(x, w, order), (wide(x) @ wide(w))[::-1])
