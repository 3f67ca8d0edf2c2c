"""Every weight format against its oracle: decoded, multiplied, looked up and chosen."""

import re

import gguf
import numpy as np
import pytest

import fusewright as fw
from fusewright.driver.executable import runner_of
from fusewright.engine import source
from tests import ROOT
from tests.support import checkpoints, oracles
from tests.support.arrays import BF16, ISAS, assert_close, random, run, wide
from tests.support.oracles import FORMATS


def sample_of(name, seed=0):
    make, depth, columns = FORMATS[name]
    return make(depth, columns, seed)


def decoded(sample, parts):
    return fw.dequantize(parts, sample.format, **sample.options)[..., : len(sample.matrix), :]


def bound(sample, fn, *specs, target):
    program = fw.trace(
        lambda *x: fn(decoded(sample, x[len(specs) :]), *x[: len(specs)]), *specs, *sample.parts
    )
    return fw.compile(
        program, target=target, strict=True, bind=dict(enumerate(sample.parts, len(specs)))
    )


@pytest.mark.parametrize("name", FORMATS)
def test_decoding(name, target):
    """Exact, up to the rounding of the result's own type."""
    sample = sample_of(name)
    got = run(lambda *parts: decoded(sample, parts), *sample.parts, target=target)
    np.testing.assert_allclose(wide(got), wide(sample.matrix.astype(got.dtype)), 2e-7, 1e-7)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow_to_interpret
def test_one_copy_serves_every_row_count_and_a_look_up(name, target):
    sample = sample_of(name)
    depth, columns = sample.matrix.shape

    def both(weight, x, ids):
        return fw.matmul(x, weight, dtype="float32"), weight.T[ids].astype("float32")

    executable = bound(
        sample, both, fw.spec(("rows", depth)), fw.spec((2,), "int32"), target=target
    )
    dtype = fw.dequantize(sample.parts, sample.format, **sample.options).dtype
    for rows in (1, 3, 21):
        x, ids = random((rows, depth)), np.int32([columns - 1, 5])
        looked_up = sample.matrix.T[ids].astype(dtype)  # Only the matmul may skip this rounding.
        assert_close(executable(x, ids), (wide(x) @ sample.matrix, looked_up))
        report = executable.explain(x, ids)
        assert report.launches <= 1 + ("act-order" in name and rows > 8)
        assert re.search(r"decodes \d-bit codes in groups", str(report))


@pytest.mark.parametrize("name", [x for x in FORMATS if "act-order" not in x])
def test_repacking_adds_few_bytes(name):
    sample = FORMATS[name][0](3840 if "zeros" in name or "q3" in name else 1280, 64)
    sample = sample._replace(parts=sample.parts[:3])  # No embedding has a g_idx.

    def tied(weight, ids):
        return weight.T[ids] @ weight

    executable = bound(sample, tied, fw.spec((1,), "int32"), target="cpu")
    assert sum(x.nbytes for x in runner_of(executable).weights) < 1.15 * sum(
        x.nbytes for x in sample.parts
    )


@pytest.mark.parametrize("shift", [7, 8])
def test_fields_of_a_code_that_are_joined_again_stay_one_byte(shift):
    def decode(xp, codes):
        bits = codes.astype("uint16")
        return (bits & 128) << 8 | (bits & 63) << shift | (bits & 64) >> 2

    def layer(x, codes):
        return x @ fw.bitcast(decode(fw, codes), "float16").astype("float32").T

    x, codes = random((1, 512)), random((512, 512), "uint8")
    exe = fw.compile(fw.trace(layer, x, codes), target="cpu", bind={"codes": codes})
    assert_close(exe(x), x @ wide(decode(np, codes).view("float16")).T)
    assert sum(x.bytes_read for x in exe.explain(x).kernels) < 1.1 * codes.size


@pytest.mark.parametrize("target", [*ISAS[1:], "cuda"])
@pytest.mark.parametrize("name", ["Q5_K", "Q6_K", "IQ4_NL", "q3f16_1", "gptq, 2 bits"])
def test_half_activations_on_other_instruction_sets(name, target):
    sample = sample_of(name)
    spec = fw.spec(("rows", len(sample.matrix)), "float16")
    executable = bound(sample, lambda weight, x: x @ weight.astype("float16"), spec, target=target)
    for rows in (1, 3, 21):
        x = random((rows, len(sample.matrix)), "float16")
        assert_close(executable(x), wide(x) @ sample.matrix)


@pytest.mark.parametrize(
    "name", ["Q4_K", "Q5_1", "MXFP4", "q3f16_0", "gptq, act-order", "gptq, 3 bits", "awq", "rtp_ck"]
)
@pytest.mark.slow_to_interpret
def test_weights_need_not_be_bound(name, target):
    sample = sample_of(name)
    depth = len(sample.matrix)
    program = fw.trace(
        lambda x, *parts: x @ decoded(sample, parts), fw.spec(("rows", depth)), *sample.parts
    )
    executable = fw.compile(program, target=target, strict=True)
    for rows in (1, 21):
        x = random((rows, depth))
        assert_close(executable(x, *sample.parts), wide(x) @ sample.matrix)
        assert executable.explain(x, *sample.parts).launches == 1


@pytest.mark.parametrize(
    "name", ["Q6_K", "IQ4_NL", "q4f16_1", "gptq, act-order", "awq", "compressed, with zeros"]
)
@pytest.mark.slow_to_interpret
def test_experts(name, target):
    samples = [sample_of(name, seed) for seed in range(3)]
    stack = samples[0]._replace(
        parts=tuple(map(np.stack, zip(*(x.parts for x in samples), strict=True)))
    )
    specs = fw.spec(("rows", 1, len(stack.matrix))), fw.spec(("rows",), "int32")
    executable = bound(stack, lambda weights, x, ids: x @ weights[ids], *specs, target=target)
    for rows in (2, 9):
        x, ids = random((rows, 1, len(stack.matrix))), np.int32(np.arange(rows) * 2 % 3)
        assert_close(executable(x, ids), wide(x) @ np.stack([each.matrix for each in samples])[ids])


def test_known_words():
    weight = np.zeros((32, 1), np.float16)
    weight[:8, 0] = [-7, 7, 0, 0.5, 1.5, -0.5, -1.5, 1]
    words, scales = fw.quantize(weight, "q4f16_0")
    assert (words[0, 0], scales[0, 0]) == (0x866887E0, 1)
    plain, kernel, ones = (
        np.full((32, 1), 0x2F, "i1"),
        np.full((1, 4), 0x75316420, "u4").view("i1"),
        np.ones((1, 2), "f2"),
    )
    assert run(lambda *x: fw.dequantize(x, "rtp_plain"), plain, ones)[0].tolist() == [-1, 2]
    assert run(lambda *x: fw.dequantize(x, "rtp_ck"), kernel, ones[:, :1])[:8, 0].tolist() == list(
        range(-8, 0)
    )


def test_zeros_that_were_lessened_a_word_at_a_time():
    zeros = np.array([8, 0, 0, 8, 15, 0, 1, 8], np.uint32)
    stored = (zeros << np.arange(0, 32, 4, dtype="u4")).sum(dtype="u4", keepdims=True) - np.uint32(
        0x11111111
    )
    parts = np.zeros((4, 8), "i4"), stored[None], np.ones((1, 8), "f2")
    assert run(lambda *x: fw.dequantize(x, "gptq", borrows=True), *parts)[0].tolist() == [
        -x for x in zeros.tolist()
    ]


def test_whole_codes_in_each_word_as_older_compressed_tensors_has_them():
    codes = random((2, 70), "uint32") % 8
    words = (codes.reshape(2, 7, 10) << np.arange(0, 30, 3, dtype="u4")).sum(-1, dtype="u4")
    words = np.tile(words, 4)
    got = run(
        lambda *x: fw.dequantize(x, "compressed-tensors", bits=3, depth=280),
        words,
        np.ones((2, 1), "f2"),
    )
    assert_close(got, np.tile(codes, 4).T - 4.0)


@pytest.mark.parametrize("name", oracles.MLC)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.slow_to_interpret
def test_mlc_quantizers_match_the_definition(name, order, target):
    weight = random((150, 37)) * np.geomspace(1e-8, 1e3, 37)
    weight[:80, 3] = 0
    weight = weight.astype(BF16 if order == "F" else "float32", order=order)
    made = fw.quantize(weight, f" {name.upper()}", target=target)
    for got, want in zip(made, oracles.mlc_encoded(name, weight).parts, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("dtype", ["float32", BF16], ids=str)
def test_block_quantizers_match_gguf(name, dtype, target):
    weight = random((3, 40, 250)).astype(dtype)
    weight[0, 1] = 0
    (got,) = fw.quantize(weight.swapaxes(1, 2), name, target=target)
    whole = np.pad(weight.astype("float32"), ((0, 0), (0, 0), (0, 6)))
    np.testing.assert_array_equal(got, gguf.quantize(whole, gguf.GGMLQuantizationType[name]))


def test_a_format_with_annotated_fields_and_joined_halves(target):
    @fw.weight_format(values_per_block=32)
    class Q4_0:
        scale: fw.f16[1]
        codes: fw.u8[16]

        def decode(self) -> fw.f32[32]:
            nibbles = fw.concat([self.codes & 0xF, self.codes >> 4], axis=-1)
            return (nibbles.astype(fw.f32) - 8) * self.scale.astype(fw.f32)

    sample, x = oracles.blocks("Q4_0", 256, 64)._replace(format=Q4_0), random((1, 256))
    executable = bound(sample, lambda weight, x: x @ weight, x, target=target)
    assert_close(executable(x), wide(x) @ sample.matrix)
    assert sum(weight.nbytes for weight in runner_of(executable).weights) == sample.parts[0].nbytes
    assert fw.quantize(x.T, "Q4_0")[0].shape == (1, 144)


def test_encoders_are_held_to_their_fields():
    def made(encode, block=None, **fields):
        body = {**fields, "encode": encode, "decode": lambda self: self.values}
        fw.weight_format(values_per_block=block, name="my-own")(type("Own", (), body))
        return fw.quantize(weight, "my-own")

    weight, matrix, block = random((4, 4)), fw.f16["K", "N"], {"a": fw.f16[1], "b": fw.f16[4]}
    halves = weight.astype("float16")
    for encode in (lambda x: x, lambda self, x: (x, None)):
        (got,) = made(encode, values=matrix, more=matrix | None)
        np.testing.assert_array_equal(got, halves, strict=True)
    (got,) = made(lambda x: (2.0, x), 4, **block)
    np.testing.assert_array_equal(got.view("float16"), np.c_[np.full(4, 2), halves.T])
    with pytest.raises(fw.Error, match="must give `a` the shape"):
        made(lambda x: (x.max(-1), x), 4, **block)
    with pytest.raises(fw.Error, match="must give values, more"):
        made(lambda x: x, values=matrix, more=matrix)


def test_a_model_asks_an_encoder_only_for_its_own_sizes(tmp_path, monkeypatch):
    def grouped(gain):
        @fw.weight_format()
        class Groups48:
            groups = fw.f16["K/48", 48, "N"]

            def decode(self):
                return self.groups.reshape(-1, self.groups.shape[-1]) * gain

            @staticmethod
            def encode(weight):
                return weight.reshape(-1, 48, weight.shape[-1])

        return Groups48

    keys = []
    monkeypatch.setattr(source, "cached_executable", lambda key, *_: keys.append(key))
    monkeypatch.setattr(source.ModelSource, "model", lambda *_: None)
    checkpoints.save(tmp_path, hidden_size=48, num_hidden_layers=1)
    for gain in (1.0, 1.0, 2.0):
        fw.load_model(tmp_path, quantization=grouped(gain), target="cpu")
    assert keys[0] == keys[1] != keys[2]


def test_the_format_in_the_manual(target):
    page = (ROOT / "docs" / "formats.md").read_text()
    (code,), names = re.findall(r"```python\n(import numpy[^`]*weight_format[^`]*)```", page), {}
    assert len(code.splitlines()) < 20
    exec(code, names)
    weight, x = random((256, 48)), random((1, 256))
    groups = weight.reshape(4, 64, 48)
    scales = wide(np.abs(groups).max(1, keepdims=True).astype("float16"))
    nearest = np.abs(
        (groups / np.abs(groups).max(1, keepdims=True))[..., None] - names["LEVELS"]
    ).argmin(-1)
    sample = oracles.Sample(
        fw.quantize(weight, "cubic4"),
        "cubic4",
        (names["LEVELS"][nearest] * scales).reshape(256, 48),
    )
    executable = bound(sample, lambda weight, x: x @ weight, x, target=target)
    assert_close(executable(x), wide(x) @ sample.matrix)
    assert (
        "decodes 4-bit codes in groups of 64 in registers, through a table"
        in executable.explain().kernels[0].notes
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fw.quantize(random((32, 2)), "q4f16"), "did you mean 'q4f16_"),
        (
            lambda: fw.quantize(random((32,)), "q4f16_0"),
            r"a matrix of floats, but got float32\[32\]",
        ),
        (lambda: fw.quantize(random((256, 2)), "IQ2_S"), "no encoder"),
        (
            lambda: fw.dequantize(sample_of("q4f16_0").parts[::-1], "q4f16_0"),
            "`words` must be uint32",
        ),
        (
            lambda: fw.dequantize(sample_of("q4f16_0").parts[0], "q4f16_0"),
            r"takes \(words: .*, scales",
        ),
        (lambda: fw.dequantize(np.zeros((2, 20), "u1"), "Q4_0"), "whole blocks of 18"),
        (lambda: fw.dequantize(sample_of("awq").parts, "awq", bits=4), "unexpected keyword"),
        (lambda: fw.dequantize(np.zeros((2, 18), "u1"), "Q4_0", depth=33), "hold K = 32"),
        (lambda: fw.weight_format(values_per_block=32)(type("Empty", (), {})), "it needs fields"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(fw.Error, match=message):
        call()


def test_a_table_in_each_block_stays_packed(target):
    @fw.weight_format(values_per_block=48)
    class OwnTable:
        table: fw.f32[4]
        codes: fw.u8[12]

        def decode(self):
            codes = fw.concat([self.codes >> shift & 3 for shift in (0, 2, 4, 6)], -1)
            return fw.take_along_axis(self.table, codes.astype("int32"), -1)

    table, codes, x = random((8, 3, 4)), random((8, 3, 12), "uint8"), random((1, 144))
    blocks = np.concatenate([table.view("uint8"), codes], -1).reshape(8, -1)
    picks = np.concatenate([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1)
    sample = oracles.Sample(
        (blocks,), OwnTable, np.take_along_axis(table, picks, -1).reshape(8, -1).T
    )
    executable = bound(sample, lambda weight, x: x @ weight, x, target=target)
    assert_close(executable(x), wide(x) @ sample.matrix)
    assert sum(weight.nbytes for weight in runner_of(executable).weights) == blocks.nbytes


@pytest.mark.parametrize(("bits", "group"), [(3, 20), (4, 12), (2, 10)])
def test_groups_of_any_size_take_the_fast_path(bits, group, target):
    sample = oracles.compressed(480, 9, bits=bits, group=group)
    spec = fw.spec(("rows", 480), "float16")
    executable = bound(sample, lambda weight, x: x @ weight.astype("float16"), spec, target=target)
    for rows in (1, 3, 21):
        x = random((rows, 480), "float16")
        assert_close(executable(x), wide(x) @ sample.matrix)
        assert f"{bits}-bit codes in groups of {group}" in str(executable.explain(x))
