"""The formats of published checkpoints. `tests.campaigns.formats` compiles all on every path."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.checkpoints.gguf_types import FORMATS
from fusewright.driver.executable import runner_of
from fusewright.formats.define import format_named
from fusewright.formats.grids import grid
from tests.campaigns import formats
from tests.support.arrays import ISAS, assert_close, random, wide


def decoded(parts, format, **options):
    program = fw.trace(lambda *x: fw.dequantize(x, format, **options), *parts)
    return fw.evaluate(program, *parts)


def test_every_type_that_gguf_decodes_has_its_format():
    for kind in set(gguf.quants._type_traits) - {gguf.GGMLQuantizationType.BF16}:
        format = format_named(FORMATS[kind])
        assert format.name == kind.name
        assert (format.values_per_block, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_grids(name):
    (theirs := getattr(gguf.quants, name)).init_grid()
    np.testing.assert_array_equal(grid(name), theirs.grid[0, 0])


@pytest.mark.parametrize("name", formats.NAMES)
def test_decoding(name):
    sample = formats.sample_of(name, 768, 136)
    got = decoded(sample.parts, name, **sample.options)
    np.testing.assert_allclose(got, sample.matrix, 3e-7)


def test_every_scale_of_nvfp4():
    blocks = random((64, 36), "uint8")
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    want = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    np.testing.assert_array_equal(decoded([blocks], "NVFP4").T, want)


def test_the_types_that_only_ggml_decodes():
    """The values are those of its `dequantize_row_q1_0` and so on."""
    block = np.uint8([[0, 0x38, 0b11100100, *[0] * 15]])  # The scale is 0.5.
    assert decoded([block], "Q1_0")[:8, 0].tolist() == [-0.5, -0.5, 0.5, -0.5, -0.5, 0.5, 0.5, 0.5]
    assert decoded([block], "Q2_0")[:5, 0].tolist() == [-0.5, 0, 0.5, 1, -0.5]
    every = np.arange(256, dtype="uint8")[None]
    want = every.view(ml_dtypes.float8_e4m3fn).astype("float32")
    np.testing.assert_array_equal(decoded([every], "F8_E4M3").T, want)


KERNELS = [
    ("IQ2_XXS", None, "negate_by_word"),
    ("IQ3_S", None, "negate_by_word"),
    ("IQ1_M", None, "Codebook matmul"),
    ("IQ2_XS", "int8", "table_gather"),
    ("IQ3_XXS", "int8", "table_gather"),
    ("IQ1_S", "int8", "table_gather"),
    ("Q2_K", "int8", "Int8 matmul"),
    ("TQ1_0", None, "lane for each column"),
    ("nf4", None, "four_f32"),
    ("nvfp4_packed", None, "four_bf16"),
    ("fp8", None, "four_e4m3"),
]


@pytest.mark.parametrize(("name", "activations", "text"), KERNELS)
def test_one_row_on_a_cpu_stays_packed_and_takes_its_fast_path(name, activations, text):
    sample, x = formats.sample_of(name, 1024, 256), random((1, 1024))
    target = "cpu:avx2" if "cpu:avx2" in ISAS and text.startswith("four") else "cpu"
    exe = formats.bound(sample, lambda w, x: x @ w, x, target=target, activations=activations)
    assert_close(exe(x), wide(x) @ sample.matrix, 2e-2 if activations else None)
    (kernel,) = exe.explain().kernels
    assert text in kernel.code or (text.startswith("four") and target == "cpu")
    assert "EACH_LANE" not in kernel.code or name == "IQ1_M"
    held = (y.nbytes for y in runner_of(exe).weights if y.nbytes != grid("IQ1_S").nbytes)
    assert sum(held) <= 1.15 * sum(y.nbytes for y in sample.parts) + 4096


def test_a_codebook_beside_other_weights_becomes_words():
    """llama.cpp gives V more bits than Q and K, and all three share a launch."""
    query, value = formats.sample_of("IQ2_S", 256, 64), formats.sample_of("Q3_K", 256, 32)

    def both(weight, x):
        return x @ weight, x @ fw.dequantize(value.parts, "Q3_K")

    exe = formats.bound(query, both, x := random((1, 256)), target="cpu")
    assert_close(exe(x), (wide(x) @ query.matrix, wide(x) @ value.matrix))
    (kernel,) = exe.explain().kernels
    assert "table_gather" in kernel.code
    fw.verify(exe, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", formats.NAMES)
def test_every_path_on_a_gpu(name):
    formats.check(name, "cuda")


@pytest.mark.parametrize(
    ("shape", "block", "message"),
    [
        ((2, 2), None, r"scales \(2, 2\) do not cover a matrix \(5, 8\)"),
        ((2, 2), (2, 4), "in blocks of 2 x 4"),
        ((2, 2), (4, 0), "block must be two sizes"),
    ],
)
def test_scales_that_do_not_fit_are_explained(shape, block, message):
    with pytest.raises(fw.Error, match=message):
        fw.dequantize((np.zeros((5, 8), "int8"), np.ones(shape, "float32")), "int8", block=block)
