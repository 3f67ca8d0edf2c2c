"""q4f16_0, bit for bit."""

import numpy as np
import pytest
from support import BF16, assert_close, encoded, random, run, unpacked

import fusewright as fw


def test_ties_round_to_even():
    weight = np.zeros((32, 1), np.float16)
    weight[:8, 0] = [-7, 7, 0, 0.5, 1.5, -0.5, -1.5, 1]
    words, scales = fw.quantize(weight, "q4f16_0")
    assert (words[0, 0], scales[0, 0]) == (0x866887E0, 1)


@pytest.mark.parametrize("dtype", ["float16", BF16, "float32"], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_the_quantizer_matches_the_definition(dtype, order, target):
    weight = random((150, 37)) * np.geomspace(1e-8, 1e3, 37)
    weight[32:64, 3] = 0
    weight = weight.astype(dtype, order=order)
    for got, want in zip(
        fw.quantize(weight, " Q4F16_0", target=target), encoded(weight), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_decoding(target):
    parts = encoded(random((64, 9)))
    assert_close(
        run(lambda *x: fw.dequantize(x, "q4f16_0"), *parts, target=target), unpacked(*parts)
    )


def test_bad_input_is_explained():
    with pytest.raises(fw.Error, match="did you mean 'q4f16_0'"):
        fw.quantize(random((32, 2)), "q4f16")
    with pytest.raises(fw.Error, match=r"a matrix of floats, but got float32\[32\]"):
        fw.quantize(random((32,)), "q4f16_0")
    with pytest.raises(fw.Error, match="q4f16_0 takes uint32"):
        fw.dequantize(encoded(random((64, 9)))[::-1], "q4f16_0")
