"""Llama against transformers, and generation."""

import json
import shutil

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support import checkpoints, engines
from tests.support.checkpoints import IDS, ON_GPU, check, decoded_logits, divergence, logits, oracle

VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "bf16, sharded": {"dtype": torch.bfloat16, "max_shard_size": "60KB", "num_key_value_heads": 4},
    "f32, ragged, biased": {
        "dtype": torch.float32,
        **{"vocab_size": 251, "hidden_size": 72, "intermediate_size": 100, "head_dim": 20},
        **{"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("modèle 1"))


@pytest.fixture(scope="module")
def model(folder):
    return fw.load_model(folder, target="cpu", max_seq_len=700)


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
@pytest.mark.parametrize("quantization", [None, "q4f16_0"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, quantization, target, tmp_path):
    folder = checkpoints.save(tmp_path, **VARIANTS[variant])
    check(folder, oracle(folder, quantization), target, quantization)


@pytest.mark.parametrize(("kind", "quantization"), [("llama", "q4f16_0"), ("gpt_neox", None)])
def test_a_step_in_triton(kind, quantization, tmp_path):
    """Short, because without a GPU it runs in Triton's interpreter."""
    folder = checkpoints.save(tmp_path, kind=kind, num_hidden_layers=1)
    model = fw.load_model(folder, quantization=quantization, target="cuda", max_seq_len=16)
    want = logits(oracle(folder, quantization), IDS[:4])
    assert divergence(want[3:], decoded_logits(model, IDS[:4], 3)) < 2e-4


@pytest.mark.parametrize("quantization", [None, "q4f16_0"])
def test_a_real_model(quantization):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = fw.load_model(name, quantization=quantization, target="cpu", activations="float")
    prompt = "The Eiffel Tower is located in the city of"
    answer = model.generate(prompt, max_tokens=40)
    assert answer.startswith(" Paris")
    ids = model.tokenizer.encode(prompt + answer).ids
    got = model.logits(ids)
    assert divergence(logits(oracle(model._checkpoint.path, quantization), ids), got) < 2e-5
    assert divergence(got[10:], decoded_logits(model, ids, 10)) < 2e-5
    assert model.explain().launches == 5 * 30 + 3


def test_a_long_prompt_runs_in_chunks(model, folder):
    want = logits(oracle(folder), IDS)
    assert divergence(want, model.logits(IDS)) < 1e-5
    assert divergence(want[590:], decoded_logits(model, IDS, 590)) < 1e-5


def test_greedy_text_matches_transformers(model, folder):
    ids = model.tokenizer.encode("Hello").ids
    want = oracle(folder).generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)
    assert model.generate("Hello", max_tokens=20) == model.tokenizer.decode(want[0, 5:].tolist())


def test_seeds_repeat_and_streams_may_interleave(model):
    def stream(seed):
        return model.stream("Hi", max_tokens=40, temperature=1, top_p=0.9, seed=seed)

    alone = [list(stream(seed)) for seed in (1, 2)]
    assert alone[0] != alone[1]
    assert list(zip(stream(1), stream(2), strict=False)) == list(zip(*alone, strict=False))
    assert model.generate("Hi", temperature=5, top_k=1) == model.generate("Hi")


def test_generation_ends_where_it_should(model, folder, tmp_path):
    whole = model.generate("Hi", max_tokens=60)
    assert model.generate("Hi", stop=["never", whole[9:12]]) == whole[: whole.index(whole[9:12])]
    assert model.generate("Hi", max_tokens=0) == ""
    short = fw.load_model(folder, target="cpu", max_seq_len=30)
    assert short.generate("Hi") == model.generate("Hi", max_tokens=28)
    first = int(model.logits(model.tokenizer.encode("Hi").ids)[-1].argmax())
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy/generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    assert fw.load_model(tmp_path / "copy", target="cpu").generate("Hi") == ""


PROMPTS = ["Hi", "A longer prompt, " * 9, "é", "日本語", "x" * 690, "Hi"]


@pytest.mark.parametrize(
    "options", [{}, {"stop": ["e", "A"]}, {"temperature": 0.8, "top_k": 5, "seed": 3}], ids=str
)
def test_a_batch_gives_what_each_prompt_gives_alone(model, options):
    alone = [model.generate(prompt, max_tokens=30, **options) for prompt in PROMPTS]
    assert len(set(alone)) > 3
    assert model.generate(PROMPTS, max_tokens=30, **options) == alone


@pytest.mark.parametrize("options", [{}, {"stop": ["e", "A"]}, {"max_tokens": 2}], ids=str)
def test_running_ahead_changes_nothing(model, options, monkeypatch):
    """The host stands in for a target whose tokens are read a step late."""
    options = {"max_tokens": 30, **options}
    sampled = {**options, "temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 3}
    want, want_sampled = model.generate(PROMPTS, **options), model.generate(PROMPTS, **sampled)
    engines.run_ahead(monkeypatch)
    model = engines.fresh(model)
    assert model.generate(PROMPTS, **options) == want
    assert [model.generate(prompt, **options) for prompt in PROMPTS] == want
    assert model.generate(PROMPTS, **sampled) == want_sampled
    assert [model.generate(prompt, **sampled) for prompt in PROMPTS] == want_sampled


def test_more_prompts_than_fit_one_batch(model):
    prompts = [str(i) * (1 + i % 3) for i in range(70)]
    assert model.generate(prompts, max_tokens=4) == [
        model.generate(x, max_tokens=4) for x in prompts
    ]
    assert model.generate([]) == []
    assert model.generate(["a", "b"], max_tokens=0) == ["", ""]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.stream(""), "the prompt is empty"),
        (lambda m: m.stream("x" * 701), "has 701 tokens, but max_seq_len is 700"),
        (lambda m: m.generate(["a", ""]), "prompt 1 is empty"),
        (lambda m: m.chat([{"role": "user", "content": "Hi"}]), "has no chat template"),
        (lambda m: m.stream(7), "must be a string"),
        (lambda m: m.stream("\udcff"), "not valid text"),
        (lambda m: m.stream("x", temperature=-1), "temperature must be a number"),
        (lambda m: m.stream("x", top_p=2), "top_p must be a number from 0 to 1"),
        (lambda m: m.stream("x", max_tokens=1.5), "max_tokens must be an integer"),
        (lambda m: m.stream("x", stop=""), "none of them empty"),
        (lambda m: m.logits([]), "the prompt is empty"),
        (lambda m: m.logits([1, 256]), "token id 256 is outside the vocabulary of 256"),
        (lambda m: m.logits([-1, 2**32 + 1]), "token id -1 is outside"),
        (lambda m: m.logits(np.array([1, 2**32 + 1], ">i8")), "token id 4294967297 is outside"),
        (lambda m: m.logits([[1, 2]]), "one list of integers"),
    ],
)
def test_bad_requests(model, call, message):
    with pytest.raises(fw.Error, match=message):
        call(model)


def edited(folder, tmp_path, **changes):
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = {**json.loads((copy / "config.json").read_text()), **changes}
    (copy / "config.json").write_text(json.dumps(config, indent="\t"), "utf-8-sig", newline="\r\n")
    return copy


def test_a_config_saved_on_windows_reads_the_same(model, folder, tmp_path):
    other = fw.load_model(edited(folder, tmp_path, model_type="Llama"), target="CPU")
    np.testing.assert_array_equal(other.logits(IDS[:4]), model.logits(IDS[:4]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "lama"}, "model_type is 'lama', which neither fusewright nor"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"rope_scaling": {"rope_type": "axial"}}, "rope_scaling.rope_type is 'axial'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.quant_method is missing"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 95}, r"gate_proj.weight is F16 \[96, 64\]"),
    ],
)
def test_bad_configs(folder, tmp_path, changes, message):
    with pytest.raises(fw.Error, match=message):
        fw.load_model(edited(folder, tmp_path, **changes), target="cpu")


def test_changed_weights_are_never_served_from_the_cache(tmp_path):
    before = fw.load_model(checkpoints.save(tmp_path), target="cpu").logits([1, 2])
    changed = oracle(tmp_path)
    changed.lm_head.weight.data *= 2
    changed.half().save_pretrained(tmp_path)
    np.testing.assert_allclose(
        fw.load_model(tmp_path, target="cpu").logits([1, 2]), before * 2, 1e-4
    )
