"""The formats of published checkpoints. `tests.campaigns.formats` compiles all on every path."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.checkpoints.gguf_types import FORMATS
from fusewright.formats.define import format_named
from fusewright.formats.grids import grid
from tests.campaigns import formats
from tests.support.arrays import random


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


@pytest.mark.parametrize(
    ("name", "activations"),
    [("IQ2_XXS", "int8"), ("IQ3_S", None), ("IQ1_M", None), ("Q2_K", "int8"), ("nf4", None)],
)
def test_one_row_on_a_cpu(name, activations):
    formats.check_products(name, "cpu", (1,), activations)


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
