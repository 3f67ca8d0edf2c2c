"""Our CUDA C++ kernels: on a GPU if there is one, and else on the host, in a stand-in."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.bench.weights import random_packed
from tests.support.arrays import BF16, assert_close, packed, random, softmax, unpacked, wide

pytestmark = pytest.mark.usefixtures("cuda_cpp")
ROWS = fw.dim("rows", max=16)


def result(executable, *args):
    for kernel in executable.explain(*args).kernels:
        assert kernel.code.startswith('#include "ptx.h"')
    return executable(*args)


def bound(fn, x, *weights):
    program = fw.trace(fn, x, *weights)
    return fw.compile(program, target="cuda", bind=dict(enumerate(weights, 1)), strict=True)


@pytest.mark.parametrize(
    ("name", "depth", "columns", "dtype", "rows"),
    [
        ("q4f16_0", 4128, 35, "float16", (1, 2, 3, 7, 16)),
        ("q4f16_0", 1024, 224, "float16", (1, 9)),
        ("q4bf16_0", 96, 40, "bfloat16", (1, 5)),
        ("Q4_K", 512, 9, "float16", (2, 8)),
        ("Q6_K", 256, 9, "float16", (1, 4)),
        ("Q5_1", 160, 24, "float16", (1, 3)),
        ("Q8_0", 576, 20, "float16", (1, 3)),
        ("q3f16_1", 320, 16, "float16", (1, 3)),
    ],
)
def test_formats_at_ragged_sizes(name, depth, columns, dtype, rows):
    weight = random_packed(name, depth, columns)
    parts = [*weight.parts.values()]
    matrix = wide(fw.evaluate(fw.trace(weight.decode, *parts), *parts))

    def layer(x, *parts):
        return fw.matmul(x, weight.decode(*parts).astype(dtype), dtype="float32")

    executable = bound(layer, fw.spec((ROWS, depth), dtype), *parts)
    for x in (random((count, depth), dtype) for count in rows):
        assert_close(result(executable, x), wide(x) @ matrix, 6e-3 if dtype == "bfloat16" else 1e-3)


@pytest.mark.parametrize("dtype", ["float16", BF16], ids=str)
def test_batches_of_float_weights(dtype):
    weight, x = random((2, 200, 45), dtype), random((2, 3, 200), dtype)
    assert_close(result(bound(lambda x, w: x @ w, x, weight), x), wide(x) @ wide(weight))


@pytest.mark.parametrize(("rows", "depth"), [(1, 160), (3, 2304)])
def test_a_layer_norm_and_two_sections(rows, depth):
    weights, x = [packed(depth, 11 + 12 * (i == 2), i) for i in range(3)], random((rows, depth))

    def normed(x, sqrt):
        centred = x - x.mean(-1, keepdims=True)
        return centred / sqrt((centred * centred).mean(-1, keepdims=True))

    def layer(x, *parts):
        h = normed(x, fw.sqrt).astype("float16")
        a, b, c = (h @ fw.dequantize(parts[i : i + 2], "q4f16_0") for i in (0, 2, 4))
        return a * b, c + 1

    a, b, c = (normed(wide(x), np.sqrt) @ unpacked(*w) for w in weights)
    executable = bound(layer, x, *(part for w in weights for part in w))
    assert_close(result(executable, x), (a * b, c + 1))


@pytest.mark.parametrize(("rows", "depth"), [(2, 20480), (7, 4224)])
def test_blocks_split_a_long_depth(rows, depth):
    parts, x = packed(depth, 20), random((rows, depth), "float16")
    executable = bound(lambda x, *w: x @ fw.dequantize(w, "q4f16_0") + x[:, :20], x, *parts)
    assert "arrives_last" in executable.explain(x).kernels[0].code
    first = result(executable, x)
    assert_close(first, wide(x) @ unpacked(*parts) + x[:, :20])
    assert (executable(x) == first).all()  # The counters are zero again.


def test_an_infinite_activation_stays_in_its_row():
    parts, x = packed(160, 16), random((3, 160), "float16")
    x[1, -1] = np.inf
    got = result(bound(lambda x, *w: x @ fw.dequantize(w, "q4f16_0"), x, *parts), x)
    with np.errstate(invalid="ignore"):
        assert_close(got, wide(x) @ unpacked(*parts))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "is_rounded"),
    [
        (4, 128, 128, "float16", True),
        (11, 64, 96, "float16", False),
        (1, 32, 256, "bfloat16", False),
    ],
)
def test_decode_attention_over_a_window(rows, depth, columns, dtype, is_rounded):
    """The slots that no row sees hold NaN, as unwritten ones may. One batch sees nothing."""
    length, window, ends = 330, 200, np.array([300, 37, 0], "int32")
    q, k = random((3, rows, depth), dtype), random((3, length, depth), dtype)
    v, stops = random((3, length, columns), dtype), ends[:, None, None] - np.arange(rows)[:, None]
    visible = (np.arange(length) < stops) & (np.arange(length) >= stops - window)
    scores = np.where(visible, wide(q) @ wide(k).swapaxes(1, 2) * 0.2, -np.inf)
    want = softmax(scores) @ wide(v)
    k[~visible.any(1)] = v[~visible.any(1)] = np.nan

    def attend(q, k, v, stops):
        key = fw.arange(k.shape[1])
        scores = fw.matmul(q, k.swapaxes(1, 2), dtype="float32") * 0.2
        weights = fw.softmax(fw.where((key < stops) & (key >= stops - window), scores, -np.inf), -1)
        return fw.matmul(weights.astype(dtype) if is_rounded else weights, v, dtype="float32")

    args = q, k, v, stops.astype("int32")
    executable = fw.compile(fw.trace(attend, *args), target="cuda", strict=True)
    assert_close(result(executable, *args), want, 1e-3 if is_rounded else 2e-5)


def test_paged_attention_reports_a_page_that_does_not_exist():
    q, pool = random((2, 2, 64), "float16"), random((2, 9, 16, 64), "float16")
    table = np.array([[7, 0, 3, 3, 8], [1, 2, 4, 5, 6]], "int32")

    def attend(q, pool, table, softmax=lambda x: fw.softmax(x, -1).astype("float16")):
        k, v = (pool[i][table].reshape(2, 80, 64) for i in (0, 1))
        return softmax(q @ k.swapaxes(1, 2) * 0.125) @ v

    executable = fw.compile(fw.trace(attend, q, pool, table), target="cuda", strict=True)
    assert_close(result(executable, q, pool, table), attend(wide(q), wide(pool), table, softmax))
    table[1, 4] = 9
    with pytest.raises(fw.Error, match="index 9 is out of range for size 9"):
        executable(q, pool, table)


def test_loops_and_folds():
    x, ids = random((5, 4100)), np.array([3, 0, 3], "int64")
    x[2, 77] = x[2, 4000] = 9

    def work(x, ids, m=fw):
        small = (x[:, :40] * 9).astype("int8")
        rows = x.argmax(-1), m.exp(x[ids]).sum(-1), x[:, :100].min(-1), (small > 3).any(-1)
        return *rows, m.where(x > 0, x, -x).astype(BF16), abs(small) // 3 + small

    executable = fw.compile(fw.trace(work, x, ids), target="cuda")
    assert_close(result(executable, x, ids), work(x, ids, np))


def test_a_norm_of_heads_whose_halves_change_places():
    def turned(xp, x):
        x = x / xp.sqrt((x * x).mean(-1, keepdims=True))
        return xp.concat([-x[:, 64:], x[:, :64] * 2], axis=-1)

    x = random((11, 128))
    executable = fw.compile(fw.trace(lambda x: turned(fw, x), x), target="cuda")
    assert_close(executable(x), turned(np, wide(x)))
    assert "for (idx vector" not in executable.explain(x).kernels[0].code


def test_a_norm_of_long_rows_and_an_argmax_that_blocks_split():
    x, gain, logits = random((3, 4104)), random((4104,), "float16"), random((2, 40001))
    logits[0, [39999, 123, 20000]], logits[1, [30000, 35000]] = 9, np.nan

    def norm(x, gain, sqrt=fw.sqrt):
        return x / sqrt((x * x).mean(-1, keepdims=True)) * gain

    assert_close(result(bound(norm, x, gain), x), norm(wide(x), gain, np.sqrt))
    best = fw.compile(fw.trace(lambda x: x.argmax(-1), logits), target="cuda")
    assert "arrives_last" in best.explain(logits).kernels[0].code
    assert result(best, logits).tolist() == best(logits).tolist() == [123, 30000]
