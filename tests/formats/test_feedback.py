"""Error feedback, beside GPTQ as its paper states it, in formats that it knows nothing of."""

import gguf
import numpy as np
import pytest

import fusewright as fw
from fusewright.feedback import hessian, rounding
from fusewright.feedback.codes import block_codes
from fusewright.feedback.matrix import calibrated
from fusewright.formats import BUILT_IN
from fusewright.formats.define import format_named
from tests.support.quantizing import Interpreter

RNG = np.random.default_rng(0)
LEVELS = np.float32([-1, -0.4, -0.15, 0, 0.1, 0.3, 0.6, 1])


def samples(count, depth):
    """Inputs whose directions differ widely in their energy."""
    mixing = np.random.default_rng(1).standard_normal((depth, depth))
    spread = np.geomspace(1, 0.02, depth)[:, None]
    return (RNG.standard_normal((count, depth)) @ (mixing * spread)).astype("float32")


def decoded(parts, format, depth):
    program = fw.trace(lambda *x: fw.dequantize(x, format, depth=depth), *parts)
    return np.asarray(fw.evaluate(program, *parts), "float64")


@fw.weight_format(values_per_block=24)
class Table3:
    """An offset, an uneven table, and codes whose three bits lie in three planes."""

    planes: fw.u8[9]
    scale: fw.f16[1]
    middle: fw.f32[1]

    def decode(self):
        bits = self.planes[..., None] >> fw.arange(8, dtype="uint8") & 1
        bits = bits.reshape(*bits.shape[:-2], 3, 24)
        codes = bits[..., 0, :] << 2 | bits[..., 1, :] | bits[..., 2, :] << 1
        return fw.take(LEVELS, codes) * self.scale + self.middle

    @staticmethod
    def encode(values):
        middle = values.mean(-1, keepdims=True)
        scale = abs(values - middle).max(-1, keepdims=True) + 1e-6
        codes = abs(((values - middle) / scale)[..., None] - LEVELS).argmin(-1)
        bits = fw.concat([codes >> 2, codes & 1, codes >> 1 & 1], -1)
        return (bits.reshape(*bits.shape[:-1], 9, 8) << fw.arange(8)).sum(-1), scale, middle


@fw.weight_format()
class PairsOfColumns:
    """Signed nibbles, packed along N, with one scale for a column."""

    packed: fw.u8["K", "N/2"]  # noqa: F821
    scales: fw.f32[1, "N"]  # noqa: F821

    def decode(self):
        nibbles = fw.stack([self.packed & 15, self.packed >> 4], -1).reshape(
            self.packed.shape[0], -1
        )
        return ((nibbles ^ 8).astype("float32") - 8) * self.scales

    @staticmethod
    def encode(weight):
        scales = abs(weight).max(0, keepdims=True) / 7
        codes = fw.round(weight / scales).astype("int32") & 15
        return codes[:, ::2] | codes[:, 1::2] << 4, scales


@fw.weight_format(values_per_block=2)
class SharedKey:
    key: fw.u8[1]

    def decode(self):
        return fw.concat([self.key.astype("float32"), -self.key.astype("float32")], -1)

    @staticmethod
    def encode(values):
        return values[..., :1]


def gptq(weight, scales, damped, order):
    """Algorithm 1 of Frantar et al., with static scales. `damped` is in `order`."""
    weight, order = weight.astype("float64"), order[::-1]
    upper = np.linalg.cholesky(np.linalg.inv(damped[::-1, ::-1].astype("float64"))).T
    for i, k in enumerate(order):
        rounded = np.clip(np.round(weight[k] / scales[k]), -8, 7) * scales[k]
        weight[order[i:]] -= np.outer(upper[i, i:], (weight[k] - rounded) / upper[i, i])
    return weight


def test_the_first_sweep_is_gptq(monkeypatch):
    monkeypatch.setattr(rounding, "DESCENTS", 0)
    device, x, weight = Interpreter("cpu"), samples(500, 96), RNG.standard_normal((96, 20), "f4")
    found = hessian.products(device, x, x, np.arange(500))
    np.testing.assert_allclose(found, x.astype(float).T @ x, 1e-3, 1e-2)
    factor = hessian.factored(device, found, 500)
    codes = block_codes(format_named("Q4_0"))
    [blocks] = rounding.with_feedback(device, codes, weight.T.copy(), factor)
    scales = (
        blocks.reshape(20, 3, 18)[..., :2].copy().view("float16").repeat(32, -1).reshape(20, -1)
    )
    got = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0).T
    want = gptq(weight, scales.T.astype(float), factor.hessian, factor.order)
    assert (abs(got - want) < 1e-4).mean() > 0.98  # After a near tie, a column goes its own way.


@pytest.mark.parametrize(
    ("format", "depth"),
    [(Table3, 70), (PairsOfColumns, 50), ("q3f16_0", 64), ("q4bf16_1", 40), ("Q5_K", 256)],
)
def test_feedback_lowers_the_error_on_other_inputs(format, depth):
    format, weight = format_named(format), RNG.standard_normal((depth, 6), "f4")
    parts = calibrated(Interpreter("cpu"), format, weight, samples(2000, depth))
    nearest = fw.evaluate(fw.trace(format.encode, weight), weight)
    assert [(x.shape, x.dtype) for x in parts] == [(x.shape, x.dtype) for x in nearest]
    x = samples(500, depth)
    ours, plain = (
        ((x @ (decoded(y, format, depth) - weight)) ** 2).sum() for y in (parts, nearest)
    )
    assert ours < 0.5 * plain


@pytest.mark.parametrize(
    "name", [x for x, y in BUILT_IN.items() if y.can_encode and y.values_per_block]
)
def test_every_encoders_codes_are_found(name):
    codes, kind = block_codes(BUILT_IN[name]), name.removeprefix("i")
    assert codes.places.shape == (BUILT_IN[name].values_per_block, int(kind[1]))
    assert len(codes.levels.values) == 2 ** int(kind[1])


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantize_takes_inputs(target):
    weight, x = RNG.standard_normal((64, 40), "f4"), samples(600, 64)
    got = fw.quantize(weight, "Q4_0", inputs=x.reshape(2, 300, 64), target=target)
    want = calibrated(Interpreter("cpu"), format_named("Q4_0"), weight, x)
    assert (got[0] == want[0]).mean() > 0.95


@pytest.mark.parametrize(
    ("format", "inputs", "message"),
    [
        (
            SharedKey,
            np.ones((4, 32), "f4"),
            r"SharedKey: error feedback needs .* bits of their own",
        ),
        ("q0f16", np.ones((4, 32), "f4"), "1 to 8 bits of their own"),
        ("Q4_0", np.ones((4, 31), "f4"), r"as \[\.\.\., 32\], but got"),
        ("Q4_0", np.ones((4, 32), "i4"), "array of floats"),
        ("Q4_0", np.zeros((4, 32), "f4"), "not all zero"),
        ("Q4_0", np.full((4, 32), np.nan, "f4"), "must be finite"),
    ],
)
def test_what_feedback_refuses(format, inputs, message):
    with pytest.raises(fw.Error, match=message):
        calibrated(Interpreter("cpu"), format_named(format), np.ones((32, 2), "f4"), inputs)
