"""Each family against transformers, with random weights. `campaigns.families` compiles them all."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.checkpoints.gguf_dialect import GgufHeader
from fusewright.models.families.deepseek import gguf_router
from tests.campaigns.families import GGUF_SAMPLES, through_the_engine
from tests.support import checkpoints, families, one_step
from tests.support.checkpoints import edit, interpreted, traced
from tests.support.families import FAMILIES
from tests.support.one_step import distance

IDS = families.IDS[:30]
pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")
network = cache(families.network)


def saved(folder, name, **options):
    return families.save(folder, network(name), **options), families.logits(network(name), IDS)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_with_the_defaults_left_out(name, tmp_path):
    folder, want = saved(tmp_path, name)
    assert (
        distance(interpreted(families.leave_defaults_out(folder), IDS, is_long=True), want) < 1e-4
    )


@pytest.mark.parametrize("file", sorted(GGUF_SAMPLES.glob("*.gguf")), ids=lambda x: x.stem)
def test_a_file_from_llama_cpps_converter(file):
    want = np.load(GGUF_SAMPLES / "logits.npz")[file.stem]
    assert distance(interpreted(file, IDS, is_long=True)[-len(want) :], want) < 2e-3


SPLIT = """
    phi-3 qwen3-next gemma-4-e gemma-4-moe gpt-oss llama-4-chunked deepseek-v3-no-query-latent
    minimax-m2 nemotron-3-latent granite-4-h lfm2-biased
""".split()


@pytest.mark.parametrize("name", SPLIT)
def test_two_ranks(name, tmp_path):
    """The experts are stored in stacks here, as transformers holds them."""
    folder, want = saved(tmp_path, name, save_original_format=False)
    got = one_step.logits(one_step.stages(folder, 2), IDS[:9], earlier=6)[0]
    assert distance(got, want[:9]) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "smollm3"])
def test_two_ranks_of_a_gguf_file(name):
    file = GGUF_SAMPLES / f"{name}.gguf"
    got = one_step.logits(one_step.stages(file, 2), IDS[:9])[0]
    assert distance(got, interpreted(file, IDS[:9])) < 2e-3


@pytest.mark.parametrize(
    ("name", "target"),
    [(x, "cpu") for x in ("qwen3.5", "deepseek-v3", "gemma-4-e")]
    + [pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in FAMILIES],
)
def test_decoding_a_prefix_hit_and_a_mixed_batch(name, target, tmp_path):
    model = fw.load_model(saved(tmp_path, name)[0], target=target, threads=1, max_seq_len=100)
    assert max(through_the_engine(model, network(name)).values()) < 1e-3


def test_longrope_is_short_unless_sequences_may_be_long(tmp_path):
    folder, _ = saved(tmp_path, "phi-4-mini")
    short = families.logits(network("phi-4-mini"), IDS[:16])
    assert distance(interpreted(folder, IDS[:16]), short) < 1e-4
    usual, long = (one_step.source(folder, max_seq_len=x) for x in (None, 17))
    assert (usual.max_seq_len, usual.is_long, long.is_long) == (16, False, True)


@pytest.mark.parametrize("name", ["gemma-3-scaled", "olmo-3", "deepseek-v3", "qwen3.5", "lfm2"])
def test_activations_past_float16(name, tmp_path):
    """Each branch's hidden values are made huge, and its output matrix undoes that."""
    model, big, small = families.network(name), 2.0**10, 2.0**-10
    gains = {
        "up_proj": big,
        "gate_proj": big,
        "w1": big,
        "w3": big,
        "down_proj": small,
        "w2": small,
    }
    gains |= {"v_proj": 4 * big, "in_proj_z": big, "in_proj": 2.0**6, "out_proj": small}
    gains |= dict.fromkeys(["input_layernorm", "kv_a_layernorm"], 2.0**6)
    for module, weight in model.named_parameters():
        if ".experts." not in module:
            weight *= gains.get(module.split(".")[-2], 1)
    folder = families.save(tmp_path, model.half())
    want = families.logits(model.float(), IDS[:9])
    assert distance(interpreted(folder, IDS[:9], prefers_fp16=True), want) < 2e-2


def adapter(folder, name, modules, **settings):
    config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(families.network(name), config).requires_grad_(False)
    adapted.save_pretrained(folder)
    return families.logits(adapted, IDS[:5])


def adapted_logits(path, lora, ranks=1):
    return one_step.logits(one_step.stages(path, ranks, adapters={"a": lora}), IDS[:5], [1])[0]


@pytest.mark.parametrize(("name", "ranks"), [("phi-3", 2), ("qwen3.5", 2), ("nemotron-3", 1)])
def test_an_adapter_of_joined_and_reordered_modules(name, ranks, tmp_path):
    """With "all-linear", it also adapts a vision tower."""
    modules = ["q_proj", "in_proj"] if name == "nemotron-3" else "all-linear"
    alphas = {"qkv_proj": 20, "q_proj": 20}
    want = adapter(lora := tmp_path / "lora", name, modules, alpha_pattern=alphas)
    assert distance(adapted_logits(saved(tmp_path / "model", name)[0], lora, ranks), want) < 1e-4
    assert distance(adapted_logits(GGUF_SAMPLES / f"{name}.gguf", lora), want) < 3e-3


def test_an_adapter_beside_a_towers_weights(tmp_path):
    folder, _ = saved(tmp_path, "gemma-3")
    want = adapter(folder, "gemma-3", ["q_proj", "v_proj"])
    assert distance(interpreted(folder, IDS[:5]), want) < 1e-4


def test_an_adapter_beside_matrices_that_have_their_outputs_last(tmp_path):
    model = checkpoints.network("gpt2", num_hidden_layers=1)
    families.save(tmp_path, model)
    settings = {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.requires_grad_(False).save_pretrained(tmp_path)
    got = one_step.logits(one_step.stages(tmp_path), IDS[:5])[0]
    assert distance(got, families.logits(adapted, IDS[:5])) < 1e-4


def test_an_adapter_of_what_mla_absorbs_is_refused(tmp_path):
    adapter(tmp_path, "deepseek-v3", ["kv_b_proj"])
    with pytest.raises(fw.Error, match=r"adapts model\.layers\.0\.self_attn\.kv_b_proj"):
        adapted_logits(GGUF_SAMPLES / "deepseek-v3.gguf", tmp_path)


def test_keys_that_published_gguf_files_lack(tmp_path):
    def without(name, key):
        data = (GGUF_SAMPLES / f"{name}.gguf").read_bytes()
        assert data.count(key) == 1
        (file := tmp_path / f"{name}.gguf").write_bytes(data.replace(key, key.upper()))
        return file

    want = np.load(GGUF_SAMPLES / "logits.npz")["gpt-oss"]
    assert distance(interpreted(without("gpt-oss", b"yarn_truncate"), IDS)[-4:], want) < 2e-3
    gemma = one_step.source(without("gemma-2", b"sliding_window")).network
    assert [x[0].layer.window for x in gemma.layers] == [4096, None]
    header = GgufHeader({"block_count": 61, "expert_count": 256}, tmp_path, "", {}, None)
    assert [gguf_router(header)[x] for x in ("n_group", "topk_group")] == [8, 4]


def test_a_tower_with_no_head(tmp_path):
    folder, _ = saved(tmp_path, "qwen3.5")
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if "lm_head" not in name}, file)
    edit(folder / "config.json", tie_word_embeddings=None)
    with pytest.raises(fw.Error, match=r"lacks the tensor lm_head\.weight"):
        traced(folder)


def test_tensors_that_published_checkpoints_also_hold(tmp_path):
    def with_tensors(name, *extra, **settings):
        folder, _ = saved(tmp_path / name, name)
        tensors = load_file(file := folder / "model.safetensors")
        save_file(tensors | {x: torch.ones(3) for x in extra}, file)
        edit(folder / "config.json", **settings)
        traced(folder)

    with_tensors("gemma-4-e", "model.language_model.layers.3.self_attn.k_proj.weight")
    with_tensors("glm-4.5", "model.layers.2.enorm.weight", num_nextn_predict_layers=1)
    with_tensors("qwen3.5", "mtp.fc.weight")
    with pytest.warns(fw.SourceWarning, match=r"model\.layers\.2\.enorm"):
        with_tensors("phi-3", "model.layers.2.enorm.weight")


OLDER = {
    "gemma-3": {"rope_theta": 1e3, "rope_local_base_freq": 1e2, "layer_types": None}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_parameters": None},
    "gemma-4-moe": {
        "per_layer_config": None,
        "global_head_dim": 32,
        "num_global_key_value_heads": 2,
    },
    "phi-4-mini": {"rope_scaling": {"type": "su", **families.LONG}, "rope_parameters": None}
    | {"rope_theta": 1e3, "partial_rotary_factor": 0.75},
    "gemma-2": {"hidden_activation": None},
    "nemotron-3": {
        "mlp_hidden_act": None,
        "layers_block_type": None,
        "hybrid_override_pattern": "ME*-",
    },
    "granite-4-h": {"layer_types": ["mamba", "attention"], "time_step_limit": [0, np.inf]},
    "minimax-m2": {"rope_parameters": None, "rope_theta": 5e6, "rotary_dim": 8},
}


def edit_text(folder, **changes):
    whole = json.loads((file := Path(folder, "config.json")).read_text())
    whole.get("text_config", whole).update(changes)
    file.write_text(json.dumps(whole))


@pytest.mark.parametrize("name", OLDER)
def test_settings_as_they_were_published(name, tmp_path):
    folder, want = saved(tmp_path, name)
    edit_text(folder, **OLDER[name])
    assert distance(interpreted(folder, IDS[:20], is_long=True), want[:20]) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "gemma-3",
            {"use_bidirectional_attention": True},
            "text_config.use_bidirectional_attention is",
        ),
        ("gemma-4-e", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not"),
        ("gemma-4-e", {"vocab_size_per_layer_input": 60}, "must be at least vocab_size"),
        ("gemma-4-e", {"num_kv_shared_layers": 3}, "leaves layer 1 no cache to share"),
        (
            "gemma-4-moe",
            {"per_layer_config": {"1": {"sliding_window": 3}}},
            "1.sliding_window is not",
        ),
        ("deepseek-v3", {"n_group": 3}, "n_group must divide the experts"),
        ("deepseek-v3", {"topk_group": 1, "num_experts_per_tok": 3}, "topk_group leaves fewer"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ("qwen3.5", {"layer_types": ["mamba3", "conv"]}, "layer_types holds 'mamba3'"),
        ("nemotron-3", {"mlp_hidden_act": "relu3"}, "mlp_hidden_act is 'relu3'"),
        ("phi-4-mini", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "takes the place of"),
    ],
)
def test_a_setting_that_would_change_results_is_refused(name, changes, message, tmp_path):
    FAMILIES[name]().save_pretrained(tmp_path)
    edit_text(tmp_path, **changes)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(fw.Error, match=rf"config\.json: .*{message}") as refusal:
        fw.load_model(tmp_path, target="cpu")
    assert "did you mean" not in str(refusal.value)
