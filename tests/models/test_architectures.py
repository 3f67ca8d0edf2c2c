"""Each architecture against transformers, with random weights."""

import inspect
import json

import pytest

import fusewright as fw
from tests.support import checkpoints
from tests.support.checkpoints import (
    EXPERTS,
    GAINS,
    LLAMA_3,
    ON_GPU,
    check,
    decoded_logits,
    divergence,
    edit,
    logits,
    oracle,
)

SLIDING = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
NETWORKS = {
    "llama 3": {"rope_parameters": LLAMA_3},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "mistral": {"kind": "mistral", "sliding_window": 7},
    "qwen2": {"kind": "qwen2", "tie_word_embeddings": True, **SLIDING},
    "qwen3": {"kind": "qwen3", "head_dim": 32},
    "granite": {"kind": "granite", **GAINS},
    "neox": {"kind": "gpt_neox"},
    "neox, in turn": {
        "kind": "gpt_neox",
        "use_parallel_residual": False,
        "hidden_act": "gelu_fast",
    },
    "mixtral": {"kind": "mixtral", **EXPERTS},
    "granite moe": {"kind": "granitemoe", "tie_word_embeddings": True, **EXPERTS, **GAINS},
}
COMPILED = [("mistral", None), ("qwen3", None), ("neox", "q4f16_0"), ("granite moe", "q4f16_0")]


@pytest.mark.parametrize("target", ["host", ON_GPU])
@pytest.mark.parametrize("quantization", [None, "q4f16_0"])
@pytest.mark.parametrize("name", NETWORKS)
def test_logits(name, quantization, target, tmp_path):
    if target == "host":
        target = "cpu" if (name, quantization) in COMPILED else "interpreted"
    folder = checkpoints.save(tmp_path, **NETWORKS[name])
    check(folder, oracle(folder, quantization), target, quantization)


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
def test_pythia(target):
    model = fw.load_model("EleutherAI/pythia-70m", target=target)
    ids = model.tokenizer.encode(" ".join(inspect.getdoc(json.dumps).split())).ids[:200]
    want = logits(oracle(model._checkpoint.path), ids)
    assert divergence(want, model.logits(ids)) < 5e-3
    assert divergence(want[190:], decoded_logits(model, ids, 190)) < 5e-3


def test_a_mistral_whose_layers_differ(tmp_path):
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 7}
    reference = oracle(checkpoints.save(tmp_path, kind="ministral", head_dim=16, **kinds))
    edit(tmp_path / "config.json", model_type="mistral")
    check(tmp_path, reference, "interpreted")


OLDER = {
    "llama 3": {"rope_theta": 500.0, "rope_scaling": {**LLAMA_3, "rope_theta": None}},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4}},
    "neox": {"rotary_pct": 0.25, "rotary_emb_base": 10000},
    "qwen2": {"layer_types": None},
}


@pytest.mark.parametrize("name", OLDER)
def test_settings_as_transformers_4_spelled_them(name, tmp_path):
    reference = oracle(checkpoints.save(tmp_path, **NETWORKS[name]))
    edit(tmp_path / "config.json", rope_parameters=None, **OLDER[name])
    check(tmp_path, reference, "interpreted")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_parameters": {"rope_type": "axial"}}, "rope_type is 'axial'"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is not supported"),
        ("llama", {"is_causal": False}, "is_causal is not supported"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("mixtral", {"layer_types": ["full_attention"] * 2}, "layer_types is not supported"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types holds 'chunked"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types must have 2 entries"),
        ("gpt_neox", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok must be at most 8"),
    ],
)
def test_a_setting_that_would_change_results_is_refused(kind, changes, message, tmp_path):
    config = {**checkpoints.SHAPE, "model_type": kind, **changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(fw.Error, match=rf"config\.json: .*{message}"):
        fw.load_model(tmp_path, target="cpu")
