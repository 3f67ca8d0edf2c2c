"""The encoders of GGUF's formats and llama.cpp's mixes, beside what llama-quantize makes."""

import gguf
import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.engine import tracing
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.formats.define import format_named
from fusewright.formats.mixes import MIXES, Outline
from fusewright.models import architecture
from fusewright.quantizer.budget import ERRORS
from tests.support import checkpoints, containers, writing

WEIGHTS = np.random.default_rng(0).standard_t(8, (16, 1024)).astype("float32") / 20
GGML_ERRORS = {"Q2_K": 9.917e-02, "Q3_K": 2.715e-02, "Q4_1": 7.064e-03, "Q4_K": 5.996e-03}
GGML_ERRORS |= {"IQ4_NL": 6.828e-03, "IQ4_XS": 6.943e-03, "Q5_0": 2.332e-03}
GGML_ERRORS |= {"Q5_1": 1.677e-03, "Q5_K": 1.547e-03, "Q6_K": 3.839e-04}
"""The relative squared error that `ggml_quantize_chunk` leaves in `WEIGHTS`."""


def encoded(name, rows, importance=None):
    """The rows as the `gguf` package decodes them."""
    program = fw.trace(
        lambda x: format_named(name).encode(x.T, importance and fw.ones(x.shape[1])), rows
    )
    with np.errstate(all="ignore"):
        return gguf.dequantize(fw.evaluate(program, rows)[0], gguf.GGMLQuantizationType[name])


def error(got, want):
    return float(((got - want) ** 2).sum() / (want**2).sum())


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_no_encoder_is_worse_than_ggmls(name):
    assert error(encoded(name, WEIGHTS), WEIGHTS) <= GGML_ERRORS[name]


@pytest.mark.parametrize("name", ERRORS)
def test_a_budget_knows_each_formats_error(name):
    values = np.random.default_rng(1).standard_normal((16, 1024), "float32")
    assert error(encoded(name, values, True), values) == pytest.approx(ERRORS[name], rel=0.1)


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_blocks_that_are_flat_sparse_or_tiny(name):
    rows = np.zeros((9, 256), "float32")
    rows[1], rows[2], rows[3, 7], rows[4, 32:64] = 0.5, -0.25, 3, WEIGHTS[0, :32]
    rows[5] = WEIGHTS[0, :256] / 300
    rows[6:] = WEIGHTS[0, :256] * np.float32([[1e-20], [1e-30], [1e-38]])  # Dead neurons.
    got = encoded(name, rows)
    assert not got[0].any() and (abs(got[6:]) < 1e-5).all()
    for i in range(1, 6):
        assert error(got[i], rows[i]) < 2 * GGML_ERRORS[name], i


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_a_compiled_encoder_takes_stacks_tensors_and_ragged_depths(name):
    stack = torch.tensor(WEIGHTS).reshape(2, 8, 1024).mT
    [blocks] = fw.quantize(stack, name)
    got = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]).reshape(16, -1)
    assert error(got, WEIGHTS) == pytest.approx(error(encoded(name, WEIGHTS), WEIGHTS), rel=0.01)


def mixed(name, tensor, inputs, model, is_head=False):
    layers = (f"blk.{i}.{tensor}.weight" for i in range(model.layers))
    return [MIXES[name].format_for(x, inputs, is_head, model).name for x in layers]


def test_mixes_choose_as_llama_quantize_does_for_smollm2():
    model = Outline(layers=30, experts=0, heads_per_kv_head=3)
    often = [i in (0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29) for i in range(30)]
    assert mixed("Q4_K_M", "attn_v", 576, model) == ["Q8_0" if x else "Q5_0" for x in often]
    assert mixed("Q4_K_M", "ffn_down", 1536, model) == ["Q6_K" if x else "Q4_K" for x in often]
    assert mixed("Q4_K_M", "ffn_up", 576, model) == ["Q5_0"] * 30
    assert mixed("IQ4_XS", "ffn_down", 1536, model) == ["Q5_K"] * 3 + ["IQ4_XS"] * 27
    calibrated = model._replace(is_calibrated=True)
    assert mixed("IQ4_NL", "ffn_down", 1536, calibrated) == ["IQ4_NL"] * 30
    assert [mixed("Q4_0", "", x, model, True)[0] for x in (576, 1024)] == ["Q8_0", "Q6_K"]


def test_a_mix_at_load_time(tmp_path, monkeypatch):
    """In the interpreter. Other tests compile each format's encoder and its matmuls."""

    def quantize(weight, format):
        return fw.evaluate(fw.trace(format_named(format).encode, weight), weight)

    monkeypatch.setattr(tracing, "quantize", quantize)
    shape = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2}
    folder, ids = checkpoints.save(tmp_path, **shape), checkpoints.IDS[:20]
    reference = checkpoints.oracle(folder)
    kinds = {"0.mlp.down": "Q4_K", "1.mlp.down": "Q6_K", "1.self_attn.v": "Q8_0"}
    for name, weight in reference.named_parameters():
        usual = "Q5_0" if "layers" in name else "Q8_0"
        kind = next((y for x, y in kinds.items() if x in name), usual)
        if weight.ndim > 1:
            [blocks] = quantize(weight.data.half().numpy().T, kind)
            weight.data = torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
    got = checkpoints.interpreted(folder, ids, "q4_k_m")
    assert checkpoints.divergence(checkpoints.logits(reference, ids), got) < 2e-5
    assert "(Q4_K_M)" in ModelSource.of(folder, LoadOptions.checked("q4_k_m")).title
    with pytest.raises(fw.Error, match=r"unknown format 'Q4_K_X'(.|\n)*q4_k_m"):
        fw.load_model(folder, quantization="Q4_K_X")


@pytest.mark.parametrize("width", [32, 256])
def test_a_file_in_q5_0_is_in_q4_k_m_only_if_it_is_too_narrow_for_q4_k(width, tmp_path):
    network = checkpoints.network(hidden_size=width, num_hidden_layers=1)
    containers.gguf_file(file := tmp_path / "a.gguf", network, ["Q5_0"])
    source = ModelSource.of(file, LoadOptions.checked("Q4_K_M"))
    assert source.format is (None if width == 32 else MIXES["Q4_K_M"])


def test_a_mix_counts_layers_that_the_settings_only_list(tmp_path):
    config = find(writing.save(tmp_path, writing.network("nemotron-3"))).config
    assert tracing.outline_of(architecture(config)).layers == 4
