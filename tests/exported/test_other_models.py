"""Models with no file of ours, against transformers. A campaign tries them all."""

import json
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import fusewright as fw
from fusewright.engine.options import LoadOptions
from fusewright.engine.parallel.tracing import RankTracer
from fusewright.engine.source import ModelSource
from tests.checkpoints.test_hub import hub  # noqa: F401
from tests.support import oracles, quantizers, shrunken
from tests.support.checkpoints import decoded_logits, edit, in_eight_bits
from tests.support.mock_hub import NAME
from tests.support.shrunken import IDS, distance, logits, worst_error
from tests.support.steps import Interpreted

GPT2 = "openai-community/gpt2"
WARM = """
import sys, fusewright as fw
model = fw.load_model(sys.argv[1], target="cpu", quantization="Q8_0", activations="float")
print(model.logits([5, 6]).argmax(), {"torch", "transformers"} & {*sys.modules})
"""


def saved(folder, kind, layers=1, **settings):
    return shrunken.save(shrunken.shrunken(kind, layers, **settings), folder)


def states(ours):
    return [ours.program.parameters[i] for i in ours.tracer.states]


def test_gpt2_writes_what_it_writes_in_transformers():
    ours = fw.load_model(GPT2, target="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(ours._checkpoint.path)
    ids = ours.tokenizer.encode(prompt := "The capital of France is").ids
    want = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    text = ours.generate(prompt, max_tokens=12, temperature=0)
    assert text == ours.tokenizer.decode(want.tolist())
    assert ours.explain().launches <= 5 * theirs.config.n_layer + 3


@pytest.mark.parametrize(
    ("kind", "settings", "kinds"),
    [
        ("mpt", {}, "kv kv"),  # ALiBi, counted from the end.
        ("gpt_neo", {"attention_types": [[["local"], 1]], "num_layers": 1}, "window8 window8"),
        ("granite_swa", {"layer_types": ["sliding_attention"]}, "window8 window8"),  # Log-sum-exp.
        ("roberta", {}, "recurrent kv kv"),  # Positions that skip the padding token.
        ("lfm2_moe", {"layer_types": ["conv"], "num_hidden_layers": 1}, "window3"),
    ],
)
def test_each_way_to_combine_tokens(kind, settings, kinds, tmp_path):
    theirs, ours = saved(tmp_path, kind, **settings), Interpreted(tmp_path)
    assert worst_error(ours, theirs) < 1e-5
    assert [x.name.partition(".")[0] for x in states(ours)] == kinds.split()
    if kind == "granite_swa":  # With GQA, the cache has only the keys' own heads.
        assert [x.shape[1].offset for x in states(ours)] == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", "gpt2 bloom falcon cohere2 olmoe granite_swa roberta".split())
def test_on_a_gpu(kind, tmp_path):
    want, ours = logits(saved(tmp_path, kind, 2), IDS), fw.load_model(tmp_path, target="cuda")
    assert distance(ours.logits(IDS), want) < 1e-3
    assert distance(decoded_logits(ours, IDS, len(IDS) - 3), want[-3:]) < 1e-3


def test_experts_are_quantized_and_a_warm_load_needs_no_torch(tmp_path):
    theirs = saved(tmp_path, "olmoe")
    for name, weight in theirs.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            rows = weight.numpy().reshape(-1, weight.shape[-1])
            rows[...] = in_eight_bits(rows)
    ours = fw.load_model(tmp_path, target="cpu", quantization="Q8_0", activations="float")
    want = logits(theirs, IDS)
    assert distance(ours.logits(IDS), want) < 1e-3
    assert distance(decoded_logits(ours, IDS, 37), want[37:]) < 1e-3
    said = subprocess.check_output([sys.executable, "-c", WARM, tmp_path], text=True)
    assert said.split() == [str(ours.logits([5, 6]).argmax()), "set()"]

    source = ModelSource.of(tmp_path, LoadOptions())
    compiler = SimpleNamespace(has_int8=False, always_invariant=False)
    before, source.network.version = source.identity(compiler), "99"
    assert metadata.version("transformers") in repr(before)
    assert source.identity(compiler) != before
    with pytest.raises(fw.Error, match="not written for tensor parallelism"):
        RankTracer(source.checkpoint, None, 0, 2).stages(source.network, False)
    with pytest.raises(fw.Error, match=r"'olmoe', .* without adapters"):
        ModelSource._of(source.checkpoint, LoadOptions(adapters={"some": tmp_path}))


def test_gptq_of_matrices_that_the_module_holds_transposed(tmp_path):
    theirs = saved(tmp_path, "gpt2")
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, layer in theirs.named_modules():
        if isinstance(layer, transformers.Conv1D):
            sample = oracles.gptq(*layer.weight.shape, seed=len(name))
            layer.weight.copy_(torch.tensor(sample.matrix))
            del tensors[f"{name}.weight"]
            parts = zip(("qweight", "qzeros", "scales", "g_idx"), sample.parts, strict=True)
            tensors |= {f"{name}.{x}": torch.tensor(y).contiguous() for x, y in parts}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    method = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit(tmp_path / "config.json", quantization_config=method)
    assert worst_error(Interpreted(tmp_path), theirs) < 5e-3  # They decode to float16.

    del tensors["transformer.ln_f.bias"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(fw.Error, match=r"lacks the tensor transformer\.ln_f\.bias"):
        Interpreted(tmp_path)


def test_bitsandbytes_puts_their_outputs_first(tmp_path):
    theirs = saved(tmp_path, "gpt2")
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, layer in theirs.named_modules():
        if isinstance(layer, transformers.Conv1D):
            made, decoded = quantizers.bitsandbytes(layer.weight.T.contiguous(), quant_type="nf4")
            layer.weight.copy_(decoded.T)
            tensors |= {name + suffix: x.contiguous() for suffix, x in made.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    method = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit(tmp_path / "config.json", quantization_config=method)
    assert worst_error(Interpreted(tmp_path), theirs) < 5e-3  # They decode to float16.


def test_the_callers_state_of_torch_does_not_reach_the_trace(tmp_path):
    theirs = saved(tmp_path, "gptj", rotary_dim=8)
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        ours = Interpreted(tmp_path)
    assert worst_error(ours, theirs) < 1e-5


def test_a_sequence_ends_with_the_table_of_positions(tmp_path):
    saved(tmp_path, "roberta", max_position_embeddings=42, pad_token_id=1)
    with pytest.raises(fw.Error, match="max_seq_len is 41, but the model takes at most 40"):
        ModelSource.of(tmp_path, LoadOptions(max_seq_len=41))


def test_max_seq_len_chooses_the_frequencies_of_longrope(tmp_path):
    factors = {"short_factor": [1.0] * 2, "long_factor": [3.0] * 2, "partial_rotary_factor": 0.25}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    theirs = saved(tmp_path, "stablelm", rope_parameters=rope, max_position_embeddings=64)
    assert ModelSource.of(tmp_path, LoadOptions()).max_seq_len == 16
    for length in 16, 17:
        got = Interpreted(tmp_path, max_seq_len=length).step((0, 0, IDS[:length]))
        assert distance(got, logits(theirs, IDS[:length])) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bart", {"is_encoder_decoder": True}, "is_encoder_decoder is not supported"),
        ("xlm", {}, r"xlm\.py:\d+: .* depend on a tensor's values"),
        ("rwkv", {}, "would run kernels from the hub"),
        ("gpt2", {"n_head": 5}, "transformers cannot build that.*divisible"),
        ("gpt2", {"n_layer": 10**9}, "n_layer must be at most 1024"),
        ("gpt2", {"n_layer": -1}, "n_layer must be a number, not negative"),
        ("gpt2", {"layer_norm_epsilon": -1}, "layer_norm_epsilon must be a number, not negative"),
        (
            "gpt2",
            {"model_type": "llava", "text_config": {"model_type": "rwkv"}},
            "would run kernels",
        ),
        ("gpt2", {"model_type": "vit"}, "'vit', which neither .* as a causal language model"),
    ],
)
def test_refusals(kind, settings, message, tmp_path):
    saved(tmp_path, kind, layers=1 + (kind == "rwkv"))
    edit(tmp_path / "config.json", **settings)
    with pytest.raises(fw.Error, match=message) as caught:
        Interpreted(tmp_path)
    assert "did you mean" not in str(caught.value)


def test_what_cannot_compile_is_refused_before_its_download(hub):  # noqa: F811
    saved(hub.main, "bert", is_decoder=False)
    with pytest.raises(fw.Error, match=r"bert\.py:\d+: `matmul` .* may attend to later ones"):
        fw.load_model(NAME, target="cpu")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_code_that_a_checkpoint_names_is_never_run(tmp_path):
    theirs = saved(tmp_path, "gpt2")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    chosen = dict.fromkeys(["attn_implementation", "_attn_implementation"], "flash_attention_2")
    edit(tmp_path / "config.json", auto_map=names, **chosen)
    assert worst_error(Interpreted(tmp_path), theirs) < 1e-5
    edit(tmp_path / "config.json", model_type="own")
    with pytest.raises(fw.Error, match="a checkpoint's own code is never run"):
        fw.load_model(tmp_path, target="cpu")
    assert not (tmp_path / "ran").exists()


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(fw.Error, match=r"(?s)transformers cannot be imported.*pip install"):
        fw.load_model(tmp_path, target="cpu")
