"""The families whose indexers choose keys. `campaigns.sparse` compiles all of them."""

import sys
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

import fusewright as fw
from tests.campaigns.sparse import IDS, SPARSE, errors, loaded
from tests.support import deepseek4, families, one_step
from tests.support.checkpoints import edit, interpreted, traced
from tests.support.families import CSA, FAMILIES, HCA
from tests.support.one_step import distance

pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")


def saved(folder, name, **changes):
    network = families.network(name, **changes)
    return families.save(folder, network), network


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE)
def test_any_steps_over_any_garbage_on_a_gpu(name, tmp_path):
    assert all(x < 1e-3 for x in errors(*loaded(name, tmp_path, target="cuda")).values())


def test_any_steps_over_any_garbage(tmp_path):
    """One layer of compressed sparse attention has every kind of cache that the others have."""
    one = {"num_hidden_layers": 1, "layer_types": [CSA], "mlp_layer_types": ["hash_moe"]}
    model, want = loaded("deepseek-v4", tmp_path, one, target="cpu")
    assert all(x < 1e-4 for x in errors(model, want).values())


def test_groups_that_are_longer_than_a_page(tmp_path):
    one = {"num_hidden_layers": 1, "layer_types": [HCA], "mlp_layer_types": ["moe"]}
    one["compress_rates"] = {CSA: 4, HCA: 40}
    folder, network = saved(tmp_path, "deepseek-v4", **one)
    assert distance(interpreted(folder, IDS[:90]), families.logits(network, IDS[:90])) < 1e-4


@pytest.mark.parametrize(("name", "heads"), [("glm-5", "index"), ("qwen4", "indexer")])
def test_of_equal_scores_the_earlier_key_wins(name, heads, tmp_path, monkeypatch):
    """With one head, half of all scores are 0. transformers has this rule as an option."""
    folder, network = saved(tmp_path, name, **{f"{heads}_n_heads": 1})
    module = sys.modules[type(network).__module__]
    stable = partial(module.select_topk_indices, deterministic=True)
    monkeypatch.setattr(module, "select_topk_indices", stable)
    assert distance(interpreted(folder, IDS[:40]), families.logits(network, IDS[:40])) < 1e-4


@pytest.mark.parametrize("name", ["glm-5", "qwen4", "deepseek-v4-short-groups"])
def test_two_ranks(name, tmp_path):
    network = families.network(name)
    folder = families.save(tmp_path, network, save_original_format=False)
    got = one_step.logits(one_step.stages(folder, 2), IDS[:24])[0]
    assert distance(got, families.logits(network, IDS[:24])) < 1e-4


def test_a_compressed_cache_has_a_slot_for_each_group(tmp_path):
    _, program = traced(saved(tmp_path, "deepseek-v4")[0])
    pools = [x for x in program.parameters if x.name.startswith("kv.") and len(x.shape) == 4]
    assert sorted(x.shape[2].offset for x in pools) == [1, 8, 8]


def test_deepseek_v4_as_it_is_published(tmp_path):
    folder, network = saved(tmp_path, "deepseek-v4")
    deepseek4.republish(folder, network)
    want = families.logits(network, IDS[:20])
    assert distance(interpreted(folder, IDS[:20]), want) < 2e-3  # Its caches are float16.


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    folder, _ = saved(tmp_path, "deepseek-v4-short-groups")
    tensors = load_file(file := folder / "model.safetensors")
    tensors["model.layers.0.ffn.gate.tid2eid"][5, 1] = 4
    save_file(tensors, file)
    with pytest.raises(fw.Error, match="tid2eid must name experts below 4"):
        interpreted(folder, IDS[:2])


@pytest.mark.parametrize(
    "older",
    [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
)
def test_older_keys_for_shared_indexers(older, tmp_path):
    FAMILIES["glm-5"]().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **{"indexer_types": None, "index_topk_pattern": None} | older)
    (tmp_path / "model.safetensors").touch()
    layers = one_step.source(tmp_path).network.layers
    assert [attention.layer.choice for attention, _ in layers] == [0, 0, 2]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("glm-5", {"indexer_types": ["shared"] * 3}, "leaves the first layer no indexer"),
        ("glm-5", {"indexer_rope_interleave": False}, "indexer_rope_interleave is not"),
        ("glm-5", {"index_head_dim": 4}, "index_head_dim must hold the 8 values"),
        ("deepseek-v3.2", {"q_lora_rank": None}, "q_lora_rank is missing"),
        ("qwen4-moe", {"ple_layer_ids": [1]}, "ple_layer_ids is not supported"),
        ("qwen4-moe", {"indexer_budget": 13}, "must divide indexer_budget"),
        ("qwen4-moe", {"indexer_kv_heads": 2}, "indexer_kv_heads is not supported"),
        ("deepseek-v4", {"layer_types": None, "compress_ratios": [0, 4, 8]}, "0, 4 or 128"),
        ("deepseek-v4", {"norm_topk_prob": False}, "norm_topk_prob is not supported"),
        ("deepseek-v4", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek-v4", {"o_groups": 3}, "o_groups must divide"),
    ],
)
def test_a_setting_that_would_change_results_is_refused(name, changes, message, tmp_path):
    FAMILIES[name]().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **changes)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(fw.Error, match=rf"config\.json: .*{message}"):
        fw.load_model(tmp_path, target="cpu")
