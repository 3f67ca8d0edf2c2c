"""Each architecture against transformers, with random weights."""

import checkpoints
import pytest
from checkpoints import EXPERTS, GAINS, LLAMA_3, ON_GPU, check, edit, oracle

import fusewright as fw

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
LAUNCHES = {}


@pytest.mark.parametrize("target", ["interpreted", ON_GPU])
@pytest.mark.parametrize("quantization", [None, "q4f16_0"])
@pytest.mark.parametrize("name", NETWORKS)
def test_logits(name, quantization, target, tmp_path):
    folder = checkpoints.save(tmp_path, **NETWORKS[name])
    check(folder, oracle(folder, quantization), target, quantization, LAUNCHES.get(name, 5))
