"""Hopper's GEMM: on such a GPU if there is one, and else on the host, in a stand-in."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda.kernels.gemm import configs
from fusewright.backends.targets import backend_for
from fusewright.bench.batch import Batch
from fusewright.bench.gpu import random_llama, steps
from fusewright.bench.weights import random_packed
from tests.support.arrays import assert_close, packed, random, unpacked, wide

ROWS = fw.dim("rows", min=17, max=400)


@pytest.fixture(autouse=True)
def hopper(cuda_cpp):
    if not backend_for("cuda").gpu.has_wgmma:
        pytest.skip("needs a GPU with wgmma")


@pytest.fixture
def only(monkeypatch):
    """Takes the strands and the rows of the one tile that may be chosen."""
    return lambda *shape: monkeypatch.setattr(configs, "SHAPES", [shape])


def bound(fn, x, *weights, **options):
    program, bind = fw.trace(fn, x, *weights), dict(enumerate(weights, 1))
    return fw.compile(program, target="cuda", bind=bind, strict=True, **options)


def result(executable, *args):
    assert '#include "wgmma.h"' in executable.explain(*args).kernels[-1].code
    return executable(*args)


def layer_of(name, depth, columns, dtype="float16", rows=ROWS, **options):
    weight = random_packed(name, depth, columns)
    parts = [*weight.parts.values()]

    def layer(x, *parts):
        return fw.matmul(x, weight.decode(*parts).astype(dtype), dtype="float32")

    matrix = wide(fw.evaluate(fw.trace(weight.decode, *parts), *parts))
    return bound(layer, fw.spec((rows, depth), dtype), *parts, **options), matrix


@pytest.mark.parametrize(
    ("name", "depth", "columns", "dtype", "shape", "rows"),
    [
        ("q4f16_0", 160, 132, "float16", (2, 64), (17, 70)),
        ("q4bf16_0", 96, 40, "bfloat16", (2, 160), (81,)),
        ("Q4_0", 128, 260, "float16", (4, 64), (19,)),
        pytest.param("Q4_K", 256, 12, "float16", (2, 32), (19,), marks=pytest.mark.gpu),
        ("Q6_K", 256, 12, "float16", (2, 32), (20,)),
        pytest.param("Q5_1", 160, 24, "float16", (2, 32), (20,), marks=pytest.mark.gpu),
        pytest.param("Q8_0", 192, 20, "float16", (2, 32), (20,), marks=pytest.mark.gpu),
        pytest.param("Q2_K", 256, 8, "float16", (2, 32), (20,), marks=pytest.mark.gpu),
        pytest.param("gptq", 256, 16, "float16", (2, 32), (20,), marks=pytest.mark.gpu),
    ],
)
def test_formats_at_ragged_sizes(name, depth, columns, dtype, shape, rows, only):
    only(*shape)
    executable, matrix = layer_of(name, depth, columns, dtype)
    for x in (random((count, depth), dtype) for count in rows):
        assert_close(result(executable, x), wide(x) @ matrix, 6e-3 if dtype == "bfloat16" else 1e-3)


@pytest.mark.parametrize("columns", [8, 392])
def test_blocks_share_the_depth_of_the_last_wave(columns, only):
    """With the stand-in's three SMs: one tile in three parts, alone and after a full wave."""
    only(2, 32)
    parts, x = packed(2048, columns), random((18, 2048), "float16")
    executable = bound(lambda x, *w: x @ fw.dequantize(w, "q4f16_0") + x[:, :columns], x, *parts)
    first = result(executable, x)
    assert_close(first, wide(x) @ unpacked(*parts) + x[:, :columns])
    assert columns > 8 or (executable(x) == first).all()  # The counters are zero again.


@pytest.mark.parametrize("shape", [pytest.param((2, 32), marks=pytest.mark.gpu), (4, 64)], ids=str)
def test_a_norm_and_two_sections(shape, only):
    only(*shape)
    weights, x = [packed(128, 12 + 8 * (i == 2), i) for i in range(3)], random((21, 128))

    def normed(x, sqrt):
        return x / sqrt((x * x).mean(-1, keepdims=True))

    def layer(x, *parts):
        h = normed(x, fw.sqrt).astype("float16")
        a, b, c = (h @ fw.dequantize(parts[i : i + 2], "q4f16_0") for i in (0, 2, 4))
        return a / (1 + b * b), c + 1

    a, b, c = (normed(wide(x), np.sqrt) @ unpacked(*w) for w in weights)
    executable = bound(layer, x, *(part for w in weights for part in w))
    assert_close(result(executable, x), (a / (1 + b * b), c + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", configs.SHAPES, ids=str)
@pytest.mark.parametrize("activations", ["float", "fp8"])
def test_every_tile_over_several_waves(shape, activations, only):
    only(*shape)
    executable, matrix = layer_of(
        "q4f16_0", 2080, 4612, rows=fw.dim("rows", min=17), activations=activations
    )
    for x in (random((count, 2080), "float16") for count in (17, 129, 1100)):
        got = result(executable, x)
        assert (
            distance(got, x.astype("f4") @ matrix.astype("f4")) < (1e-3, 5e-2)[activations == "fp8"]
        )
        assert (executable(x) == got).all()


def test_an_infinite_activation_stays_in_its_row():
    parts, x = packed(160, 16), random((19, 160), "float16")
    x[1, -1] = np.inf
    got = result(bound(lambda x, *w: x @ fw.dequantize(w, "q4f16_0"), x, *parts), x)
    with np.errstate(invalid="ignore"):
        assert_close(got, wide(x) @ unpacked(*parts))


def in_fp8(x, bound):
    unit = np.maximum(bound, 1e-30) / 448
    return wide((x / unit).astype(ml_dtypes.float8_e4m3fn)) * unit


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_fp8_rounds_each_row_and_each_column_to_its_own_range():
    (words, scales), x = packed(288, 12), random((20, 288), "float16")
    x *= np.logspace(-3, 3, 20, dtype="float16")[:, None]
    x[3], scales[:, 1], scales[:, 2] = 0, 0, scales[:, 2] * 100
    executable = bound(
        lambda x, *w: fw.matmul(x, fw.dequantize(w, "q4f16_0"), dtype="float32"),
        fw.spec(("rows", 288), "float16"),
        *(words, scales),
        activations="fp8",
    )
    rows = in_fp8(wide(x), abs(wide(x)).max(1, keepdims=True))
    want = rows @ in_fp8(matrix := unpacked(words, scales), 8 * abs(wide(scales)).max(0))
    got = result(executable, x)
    assert not got[3].any() and not got[:, 1].any()
    sizes = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(matrix, axis=0)) + 1e-30
    # Weights pass through float16, which turns a few near-ties. The rounding itself makes 3e-2.
    assert distance(got / sizes, want / sizes) < 1e-2
    assert "rounds its input and its weights to fp8" in str(executable.explain(x))
    assert "no fp8 activations, because there are at most 16 rows" in str(executable.explain(x[:2]))
    assert_close(executable(x[9:11]), wide(x[9:11]) @ matrix, 1e-3)
    with pytest.raises(fw.Error, match="does not round to fp8"):
        fw.verify(executable, x)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [pytest.param("Q6_K", "bfloat16", marks=pytest.mark.gpu), ("Q4_1", "bfloat16")],
)
def test_fp8_with_other_formats(name, dtype, only):
    only(2, 32)
    executable, matrix = layer_of(name, 256, 8, dtype, activations="fp8")
    x = random((17, 256), dtype)
    assert 1e-2 < distance(result(executable, x), wide(x) @ matrix) < 5e-2


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("q4f16_0", {"target": "cpu"}, "this target has no fp8 kernels"),
        ("q4f16_0", {"invariant": True}, "a row's bits would depend"),
        ("q4f16_0", {"bind": {}}, "a weight is not bound"),
        ("IQ4_NL", {}, "a weight is not integer codes"),
    ],
)
def test_explain_says_why_activations_are_not_fp8(name, options, why):
    weight, x = random_packed(name, 128, 8), random((17, 128), "float16")
    parts = [*weight.parts.values()]
    program = fw.trace(lambda x, *w: x @ weight.decode(*w).astype("float16"), x, *parts)
    options = {"target": "cuda", "bind": dict(enumerate(parts, 1)), **options}
    executable = fw.compile(program, activations="fp8", **options)
    args = [x] if options["bind"] else [x, *parts]
    assert f"no fp8 activations, because {why}" in " ".join(str(executable.explain(*args)).split())


def test_rows_that_are_picked_keep_floats():
    def head(x, rows, *parts):
        return x[rows] @ fw.dequantize(parts, "q4f16_0")

    args, parts = (random((20, 128), "float16"), np.arange(17)), packed(128, 8)
    program, bind = fw.trace(head, *args, *parts), dict(enumerate(parts, 2))
    executable = fw.compile(program, target="cuda", bind=bind, activations="fp8")
    assert "its rows are picked by an index" in str(executable.explain(*args).kernels[-1].notes)


@pytest.mark.gpu
def test_only_a_models_output_layer_keeps_floats(monkeypatch):
    small = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    monkeypatch.setitem(random_llama.SHAPES, "8B", random_llama.SHAPES["8B"] | small)
    model = steps.compiled(random_llama.RandomLlama(), "cuda", activations="fp8")
    arguments = Batch(model._executable, 17, 1).arguments({row: [1] for row in range(17)})
    kernels = [str(x.notes) for x in model._executable.explain(*arguments).kernels]
    *layer, head = (x for x in kernels if "fp8" in x)
    assert len(layer) == 4 and all("rounds its input and its weights to fp8" in x for x in layer)
    assert "because its rows are picked by an index" in head
