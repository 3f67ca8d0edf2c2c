"""Each setting and tensor of a checkpoint means what it does to the format's own tools."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.cli import app
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.models import architecture
from tests.checkpoints.test_containers import AWQ, NEOX, compressed, gptq, quantized, small
from tests.support import containers, tiny
from tests.support.checkpoints import EXPERTS, GAINS, edit, error, network, traced

pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")
Q = "model.layers.0.self_attn.q_proj"


def changed(folder, changes):
    """None removes a tensor."""
    state = load_file(path := folder / "model.safetensors") | changes
    save_file({name: x for name, x in state.items() if x is not None}, path)
    return folder


@pytest.mark.parametrize("kind", ["Llama", "GPTNeoX"])
def test_a_stored_head_is_used_though_the_config_ties_it(kind, tmp_path):
    tiny.save(tmp_path, net := tiny.network(kind), config={"tie_word_embeddings": True})
    assert error(tmp_path, net) < 1e-4


@pytest.mark.parametrize("kind", ["Llama", "GPTNeoX"])
@pytest.mark.parametrize("without", ["embed_", "lm_head", "nothing"])
def test_a_tied_matrix_is_held_once_under_either_name_or_both(kind, without, tmp_path):
    net = tiny.network(kind, tie_word_embeddings=True)
    tiny.save(
        tmp_path, net, tensors={k: x for k, x in net.state_dict().items() if without not in k}
    )
    assert error(tmp_path, net) < 1e-4
    assert [x.shape for x in traced(tmp_path)[0].bind.values()].count((320, 128)) == 1


ROPES = {
    "dynamic": ("Llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama under neox's name": ("Llama", {"rotary_emb_base": 50}),
    "neox under llama's names": ("GPTNeoX", {"rope_theta": 50, "rotary_emb_base": 700}),
    "two names for the kind": (
        "Llama",
        {"rope_scaling": {"type": "llama3", "rope_type": "linear", "factor": 2.0}},
    ),
}


@pytest.mark.parametrize("name", ROPES)
def test_rope_as_transformers_reads_it(name, tmp_path):
    kind, settings = ROPES[name]
    net = tiny.network(kind)
    tiny.save(tmp_path, net, config={"rope_parameters": None, **settings})
    assert error(tmp_path, type(net).from_pretrained(tmp_path)) < 1e-4


def test_the_config_may_name_the_file_of_weights(tmp_path):
    tiny.save(tmp_path, net := tiny.network(), config={"transformers_weights": "a.safetensors"})
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({"other": torch.ones(1)}, tmp_path / "model.safetensors")
    assert error(tmp_path, net) < 1e-4


@pytest.mark.parametrize("kind", ["Qwen2", "Qwen3"])
@pytest.mark.parametrize("name", ["rope_theta", "position_embedding_base"])
def test_mlc_takes_either_name_for_the_base(kind, name, tmp_path):
    net = tiny.network(kind, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert error(tiny.save_mlc(tmp_path, net, **{name: 1e6}, head_dim=32), net) < 1e-4


def test_mlc_uses_a_stored_head_and_names_unused_tensors(tmp_path):
    net = tiny.network("Qwen2", num_hidden_layers=2)
    assert error(tiny.save_mlc(tmp_path, net, tie_word_embeddings=True, head_dim=0), net) < 1e-4
    with pytest.warns(fw.SourceWarning, match=r"the tensor model\.layers\.1\."):
        traced(tiny.save_mlc(tmp_path, net, num_hidden_layers=1))


def test_the_top_level_of_an_mlc_config_has_the_last_word(tmp_path):
    def read(kind, **top):
        containers.mlc_folder(tmp_path, small(kind=kind), "q4f16_1", **top)
        found = architecture(find(tmp_path).config)
        return found.max_positions, [x[0].layer.window for x in found.layers]

    assert read("mistral", context_window_size=99, sliding_window_size=-1) == (99, [None])
    assert read("mistral", sliding_window_size=7, attention_sink_size=0) == (1024, [7])
    assert read("mistral", sliding_window_size=7, attention_sink_size=4) == (7, [7])
    assert read("llama", sliding_window_size=7) == (7, [None])


@pytest.mark.parametrize(
    ("kind", "without"),
    [("Llama", "o_proj.bias"), ("Llama", ("k_proj.bias", "up_proj.bias")), ("Qwen2", "bias")],
)
def test_a_bias_that_gguf_leaves_out_is_zero(kind, without, tmp_path):
    net = tiny.network(kind, attention_bias=True, mlp_bias=True)
    assert error(tiny.save_gguf(tmp_path / "m.gguf", net, without=without), net) < 1e-4


def test_granite_gains_that_gguf_leaves_out_or_zeroes(tmp_path):
    def change(writer, _):
        del (
            writer.kv_data[0]["granite.attention.scale"],
            writer.kv_data[0]["granite.residual_scale"],
        )
        writer.add_residual_scale(0.0)

    gains = GAINS | {"attention_multiplier": 16**-0.5, "residual_multiplier": 1.0}
    model = small(kind="granite", **gains)
    assert error(containers.gguf_file(tmp_path / "m.gguf", model, ["F32"], change), model) < 1e-4


def test_the_rope_of_neox_in_gguf(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    model = small(**NEOX, rope_parameters=rope)
    assert error(containers.gguf_file(tmp_path / "m.gguf", model, ["F32"]), model) < 1e-4


@pytest.mark.parametrize(
    ("adder", "key", "value", "message"),
    [
        ("float32", "granitemoe.rope.scaling.attn_factor", 1.2, "attn_factor is not supported"),
        ("bool", "granitemoe.rope.scaling.finetuned", False, "finetuned is not supported"),
        ("float32", "granitemoe.expert_weights_scale", 2.0, "weights_scale is not supported"),
        ("uint32", "granitemoe.expert_group_count", 2, "group_count is not supported"),
        ("uint32", "granitemoe.nextn_predict_layers", 1, "predict_layers is not supported"),
        ("uint32", "prism.hadamard.version", 1, "hadamard.version is not supported"),
        ("uint16", "split.count", 2, "split.count is 2, but the file's name says 1"),
        ("string", "general.type", "adapter", "is an adapter, not a model"),
        (None, "granitemoe.logit_scale", None, "logit_scale is missing"),
        (None, "granitemoe.attention.layer_norm_rms_epsilon", None, "epsilon is missing"),
    ],
)
def test_a_gguf_key_that_would_change_results_is_refused(adder, key, value, message, tmp_path):
    def change(writer, _):
        getattr(writer, f"add_{adder}")(key, value) if adder else writer.kv_data[0].pop(key)

    model = small(kind="granitemoe", **EXPERTS)
    with pytest.raises(fw.Error, match=rf"m\.gguf.*{message}"):
        find(containers.gguf_file(tmp_path / "m.gguf", model, change=change))


def test_a_gguf_tensor_that_comes_twice(tmp_path):
    path = containers.gguf_file(tmp_path / "m.gguf", small())
    path.write_bytes(path.read_bytes().replace(b"attn_k.weight", b"attn_v.weight"))
    with pytest.raises(fw.Error, match=r"attn_v\.weight has the name of an earlier one"):
        find(path)


def test_compressed_tensors_with_two_widths(tmp_path):
    tiny.save_compressed(tmp_path, net := tiny.network(), attn=(7, 32), mlp=(8, 64))
    assert error(tmp_path, net) < 1e-2


def test_the_order_of_compressed_tensors_targets(tmp_path):
    from compressed_tensors.utils.match import match_targets

    targets = ["Linear", "re:.*proj", "re:.*mlp", "re:.*(k|v)_proj$", Q, "Embedding", "re:q_proj"]
    groups = {
        str(i): {"targets": [x], "weights": {"num_bits": i + 1, "group_size": 32}}
        for i, x in enumerate(targets)
    }
    method = compressed() | {"config_groups": groups}
    tiny.save(tmp_path, net := tiny.network(), config={"quantization_config": method})
    for name, module in net.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            want = targets.index(match_targets(name, module, targets)[0]) + 1
            assert find(tmp_path).method.scheme(name).bits == want


@pytest.mark.parametrize("first", [8, None])
def test_gptq_experts_that_differ(first, tmp_path):
    net = tiny.network("Mixtral", num_local_experts=4)
    tensors = {k.replace("mlp", "block_sparse_moe"): x for k, x in net.state_dict().items()}
    prefix = "model.layers.0.block_sparse_moe.experts."
    both, down = tensors.pop(f"{prefix}gate_up_proj"), tensors.pop(f"{prefix}down_proj")
    for i, bits in enumerate([4, first, 4, 4]):
        for role, weight in zip("132", (*both[i].chunk(2), down[i]), strict=True):
            parts = {"weight": weight}
            if bits:
                codes, scales = tiny.requantize(weight, bits, 32)
                zeros = tiny.words(np.full(scales.T.shape, (1 << bits - 1) - 1), bits)
                parts = {"qweight": tiny.words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
            tensors |= {f"{prefix}{i}.w{role}.{key}": x for key, x in parts.items()}
    own = {r"+:.*experts\.1\..*": {"bits": first}} if first else {r"-:.*experts\.1\..*": {}}
    method = gptq(dynamic={"-:.*self_attn.*": {}, "-:.*gate$": {}} | own)
    tiny.save(tmp_path, net, tensors=tensors, config={"quantization_config": method})
    assert error(tmp_path, net, prefers_fp16=True) < 1e-2
    if first:
        assert tiny.error(tiny.load(tmp_path), net) < 1e-2


def test_gptq_takes_a_group_size_from_dynamic(tmp_path):
    folder, model = quantized(tmp_path, "gptq, a short group")
    changed(folder, {x: None for x in load_file(folder / "model.safetensors") if "g_idx" in x})
    method = gptq(bits=8, group_size=48, dynamic={".*_proj": {"group_size": 64}})
    edit(folder / "config.json", quantization_config=method)
    assert error(folder, model) < 1e-2


def test_the_layout_may_be_stated_only_beside_the_config(tmp_path):
    folder, model = quantized(tmp_path, "gptq v2")
    edit(folder / "config.json", quantization_config=gptq(bits=3))
    (folder / "quantize_config.json").write_text(json.dumps(gptq(bits=3, format="gptq_v2")))
    assert error(folder, model) < 1e-2
    edit(folder / "config.json", quantization_config=gptq(bits=3, format="gptq"))
    with pytest.raises(fw.Error, match=r"quantize_config\.json: format is 'gptq_v2', unlike"):
        find(folder)


def test_only_a_bias_of_zeros_is_passed_over(tmp_path):
    folder, _ = quantized(tmp_path, "gptq")
    traced(changed(folder, {f"{Q}.bias": torch.zeros(64)}))
    with pytest.warns(fw.SourceWarning, match=r"q_proj\.bias"):
        traced(changed(folder, {f"{Q}.bias": torch.ones(64)}))


DISAGREEMENTS = [
    ("gptq", gptq(desc_act=True), {f"{Q}.g_idx": None}, r"lacks the tensor .*q_proj\.g_idx"),
    ("gptq", gptq(), {f"{Q}.g_idx": torch.arange(64).int()}, "names the group 2, but"),
    ("gptq", gptq(format="gptq", checkpoint_format="gptq_v2"), {}, "disagree"),
    ("gptq", gptq(dynamic={"-:.*q_proj": {}}), {}, "dynamic leaves .*q_proj out"),
    ("gptq", gptq(dynamic={"(": {}}), {}, "no regular expression"),
    ("gptq", gptq(dynamic={".*": {"adapter": {"rank": 8}}}), {}, "adapter is not supported"),
    ("awq", AWQ | {"backend": "llm-awq"}, {}, "backend is 'llm-awq'"),
    ("awq", AWQ | {"checkpoint_format": "gemv"}, {}, "checkpoint_format is 'gemv'"),
    ("compressed", compressed(num_bits=8), {}, "at 8 bits, in groups of 32"),
    ("compressed", compressed(group_size=16), {}, "at 4 bits, in groups of 16"),
    ("compressed", compressed(actorder="group"), {}, r"lacks the tensor .*weight_g_idx"),
    ("compressed", compressed() | {"ignore": ["re:.*q_proj"]}, {}, "ignore covers .*q_proj"),
    ("compressed", compressed(), {f"{Q}.weight_shape": torch.tensor([64, 63])}, "is not .64, 64"),
    (
        "compressed",
        compressed(),
        {f"{Q}.weight_packed": None, f"{Q}.weight": torch.ones(64, 64)},
        r"lacks the tensor .*q_proj\.weight_packed",
    ),
]


@pytest.mark.parametrize("number", range(len(DISAGREEMENTS)))
def test_quantized_tensors_that_disagree_with_their_settings(number, tmp_path):
    name, method, tensors, message = DISAGREEMENTS[number]
    folder = changed(quantized(tmp_path, name)[0], tensors)
    edit(folder / "config.json", quantization_config=method)
    with pytest.raises(fw.Error, match=message):
        traced(folder)


def adapt(folder, tensors, **settings):
    named = {f"base_model.model.{name}": x.clone() for name, x in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def factors(outputs, inputs, module=Q):
    torch.manual_seed(1)
    a, b = torch.randn(4, inputs) / 8, torch.randn(outputs, 4) / 8
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, b @ a


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"alpha_pattern": {"proj": 1, "self_attn.q_proj": 12}}, 3),
        ({"use_dora": True}, 2),
    ],
)
def test_an_adapter_beside_the_weights_is_applied(settings, scale, tmp_path):
    tiny.save(tmp_path, net := tiny.network())
    before, (tensors, change) = find(tmp_path).identity, factors(128, 128)
    weight = net.get_submodule(Q).weight.add_(scale * change)
    if "use_dora" in settings:
        lengths = tensors[f"{Q}.lora_magnitude_vector"] = torch.linspace(1, 2, 128)
        weight *= (lengths / weight.norm(dim=1))[:, None]
    adapt(tmp_path, tensors | {"model.norm.weight": net.model.norm.weight.mul_(2)}, **settings)
    assert error(tmp_path, net) < 1e-4
    assert find(tmp_path).identity != before


def test_an_adapter_on_the_embedding_leaves_a_tied_head(tmp_path):
    (net := network(tie_word_embeddings=True)).save_pretrained(tmp_path)
    tensors, change = factors(64, 256)
    names = (f"model.embed_tokens.lora_embedding_{x}" for x in "AB")
    adapt(tmp_path, dict(zip(names, tensors.values(), strict=True)))
    net.model.embed_tokens.weight = torch.nn.Parameter(net.lm_head.weight + 2 * change.T)
    assert error(tmp_path, net) < 1e-4


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({}, {"layer_replication": [[0, 1]]}, "layer_replication is not supported"),
        ({"score.weight": torch.ones(1)}, {}, r"score\.weight is no part of LoRA"),
        (factors(64, 64)[0], {}, r"adapts .*q_proj\.weight, which the model does not hold as"),
        (factors(64, 64, "lm_head")[0], {}, r"lora_B\.weight is F32 \[64, 4\], but"),
    ],
)
def test_an_adapter_that_cannot_be_applied(tensors, settings, message, tmp_path):
    adapt(quantized(tmp_path, "gptq")[0], tensors, **settings)
    with pytest.raises(fw.Error, match=rf"adapter_.*{message}"):
        traced(tmp_path)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "name",
    "model.safetensors pytorch_model.bin m.gguf config.json tokenizer.json "
    "adapter_model.safetensors params_shard_0.bin".split(),
)
def test_a_git_lfs_pointer_is_called_that(name, line_end, tmp_path):
    tiny.save(tmp_path, net := tiny.network("Qwen2"))
    if name.startswith("params"):
        tiny.save_mlc(tmp_path, net)
    elif name.startswith("adapter"):
        adapt(tmp_path, {})
    elif name.startswith("pytorch"):
        (tmp_path / "model.safetensors").unlink()
    lines = "version git-lfs", f"oid sha256:{'a' * 64}", "size 269060552", ""
    (tmp_path / name).write_bytes(line_end.join(lines).encode())
    path = tmp_path / name if name.endswith(".gguf") else tmp_path
    with pytest.raises(fw.Error, match=f"{name} is a git-lfs pointer"):
        _ = traced(path), find(path).tokenizer


def test_mlcs_padding_tokens_are_never_chosen(tmp_path):
    net, folder = tiny.scripted(tokenizer := tiny.byte_level(), "Go:", "ok"), tmp_path / "mlc"
    net.lm_head.weight[319] = 2 * net.lm_head.weight.sum(0)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = tiny.save_mlc(folder, net) / "mlc-chat-config.json"
    index = folder / "ndarray-cache.json"
    index.write_text(index.read_text().replace("c_attn", "qkv_proj"))
    edit(config, active_vocab_size=300, eos_token_id=2)
    line = ["build", str(folder), "-o", str(tmp_path / "built"), "--activations=float"]
    CliRunner().invoke(app, line, catch_exceptions=False)
    for model in map(tiny.load, (folder, tmp_path / "built")):
        logits = model.logits(tokenizer.encode("Go:").ids)[-1:]
        assert logits.argmax() == 319
        assert model.generate("Go:") == model.generate("Go:", temperature=0.1, seed=0) == "ok"


def test_a_gguf_file_is_not_in_a_format_that_few_of_its_layers_weights_have(tmp_path):
    types = "Q8_0", "Q8_0", *["Q4_0"] * 9
    path = containers.gguf_file(tmp_path / "m.gguf", network(num_hidden_layers=1), types)
    assert ModelSource.of(path, LoadOptions.checked("Q4_0", None, None)).format is None
    with pytest.raises(fw.Error, match="is Q4_0 already"):
        tiny.load(path, quantization="Q8_0")


@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Qwen2", "Qwen3", "Mixtral", "GPTNeoX"])
def test_a_config_with_no_length_gets_that_of_transformers(kind, tmp_path):
    config = tiny.save(tmp_path, net := tiny.network(kind)) / "config.json"
    values = json.loads(config.read_text())
    del values["max_position_embeddings"]
    config.write_text(json.dumps(values))
    assert (
        architecture(find(tmp_path).config).max_positions
        == type(net.config)().max_position_embeddings
    )
