"""A model that is cut into stages, or has scales moved between its weights, computes the same."""

import pytest

from tests.support import quantizing, writing
from tests.support.families import IDS

MOVES = {
    "llama-biased": 8,
    "granite-moe": 8,
    "neox": 4,  # Its values share a matrix with its keys, and its MLP has no gate.
    "phi-3": 8,
    "gemma-2": 8,
    "gemma-4-e": 10,
    "gpt-oss": 6,  # Its GLU is clamped.
    "granite-4-h": 6,
    "deepseek-v3": 5,
}
"""tests/campaigns/quantizing.py has all the families."""


@pytest.mark.parametrize("name", MOVES)
def test_stages_and_rescaling_give_transformers_logits(name, tmp_path):
    found = quantizing.errors(name, tmp_path, "interpreted")
    assert [*found] == ["stages", f"{MOVES[name]} moves"]
    assert max(found.values()) < 2e-5


def test_a_layer_is_four_stages_which_pass_on_two_or_three_tensors(tmp_path):
    folder = writing.save(tmp_path, writing.network("mistral", num_hidden_layers=3))
    _, stages = quantizing.staged_logits(folder, [IDS[:5]], "interpreted")
    names = [[y.split(".")[-2] for x in stage.sites for y in x.names] for stage in stages.each]
    layer = [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]
    assert names == [*layer * 3, ["lm_head"], []]
    assert max(len(x.live) for x in stages.each) <= 3
    assert len(stages._by_fingerprint) <= 7
