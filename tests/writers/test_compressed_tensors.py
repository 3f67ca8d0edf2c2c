"""Written compressed-tensors folders, as transformers and fusewright load them."""

import json

import numpy as np
import pytest
import torch
import transformers

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.writers import safetensors
from fusewright.writers.compressed_tensors import CompressedTensorsOutput, group_format
from tests.campaigns.families import GGUF_SAMPLES
from tests.support import writing

pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")


@pytest.mark.parametrize(("name", "kind"), [("neox", "W8A16"), ("mixtral", "W4A16")])
def test_transformers_and_fusewright_read_what_was_encoded(name, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_SHARD", 40_000 if name == "neox" else 1 << 30)
    output, decoded = writing.compressed(tmp_path, model := writing.network(name), kind)
    assert len(decoded) >= 8 and not [x for x in decoded if "embed" in x or "gate.w" in x]
    assert (len(find(tmp_path / "packed").files) > 1) == (name == "neox")
    theirs, ours = writing.packing_errors(tmp_path, model, output, decoded)
    assert theirs < 1e-6 and ours < 2e-3  # A quantized model has its KV cache in float16.


@pytest.mark.parametrize(("width", "group"), [(192, 64), (128, 128)])
def test_the_group_is_the_largest_that_divides_every_width(width, group, tmp_path):
    model = writing.network("qwen2", hidden_size=128, intermediate_size=width, num_hidden_layers=1)
    output, _ = writing.compressed(tmp_path, model.to(torch.bfloat16))
    config = transformers.AutoConfig.from_pretrained(tmp_path / "packed").quantization_config
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == group
    assert output.format.block_bytes == 2 + group // 2 and find(tmp_path / "packed").is_rescaled
    for name in "tokenizer.json", "generation_config.json":
        assert (tmp_path / "packed" / name).read_bytes() == (
            tmp_path / "floats" / name
        ).read_bytes()


def test_a_matrix_that_no_group_divides_stays_in_floats(tmp_path):
    writing.compressed(
        tmp_path, writing.network("qwen2", intermediate_size=48, num_hidden_layers=1)
    )
    config = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    assert [x for x in config["ignore"] if "lm_head" not in x] == ["model.layers.0.mlp.down_proj"]


@pytest.mark.parametrize("bits", [4, 8])
def test_scales_are_positive_and_beat_the_usual_ones(bits):
    format = group_format(bits, 32, np.dtype("float16"))
    values = np.random.default_rng(0).normal(size=(32, 64)).astype("float32")
    values[:, 0] = 0
    [blocks] = fw.evaluate(fw.trace(format.encode, values), values)
    got = fw.evaluate(fw.trace(format.decode, blocks), blocks)
    scales = blocks[:, :2].copy().view("float16")
    assert (scales[1:] > 0).all() and not got[:, 0].any()
    top, values = 2 ** (bits - 1), values[:, 1:]
    usual = abs(values).max(0) / (top - 0.5)
    rounded = np.clip(np.round(values / usual), -top, top - 1) * usual
    assert np.linalg.norm(got[:, 1:] - values) < np.linalg.norm(rounded - values)


def test_what_has_no_such_layout_is_refused(tmp_path):
    with pytest.raises(fw.Error, match=r"(?s)holds several experts.*\.gguf"):
        writing.compressed(tmp_path, writing.network("granite-moe"))
    with pytest.raises(fw.Error, match="W4A16"):
        CompressedTensorsOutput(find(tmp_path / "floats"), "W4A4", False)
    with pytest.raises(fw.Error, match="only from a Hugging Face folder"):
        CompressedTensorsOutput(find(GGUF_SAMPLES / "phi-3.gguf"), "W4A16", False)
