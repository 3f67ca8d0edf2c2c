"""Each container gives transformers' logits, and its faults get errors that say where."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.checkpoints.find import find
from tests.support import checkpoints, containers
from tests.support.checkpoints import EXPERTS, GAINS, LLAMA_3, ON_GPU, check, edit, network, traced

targets = pytest.mark.parametrize("target", ["interpreted", ON_GPU])
ONE_LAYER = {"num_hidden_layers": 1}
NEOX = {"kind": "gpt_neox", "num_key_value_heads": 4}
MIXTRAL = {"kind": "mixtral", **EXPERTS}


def small(**settings):
    return network(**ONE_LAYER | settings)


@targets
@pytest.mark.parametrize(
    "options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_pickles(options, target, tmp_path):
    model = small(**NEOX)
    check(containers.pickles(tmp_path, model, **options), model, target)


@pytest.mark.parametrize(
    "settings", [NEOX, MIXTRAL, {**EXPERTS, "kind": "granitemoe"}], ids=lambda x: x["kind"]
)
def test_tensors_under_the_names_that_transformers_5_holds_them_by(settings, tmp_path):
    model = small(**settings)
    model.save_pretrained(tmp_path, save_original_format=False)
    check(tmp_path, model, "interpreted")


MLC = {
    "llama": ("q4f16_0", {"rope_parameters": LLAMA_3}),
    "tied": ("q4f16_0", {"tie_word_embeddings": True}),
    "three bits": ("q3f16_1", {}),
    "f32": ("q4f32_1", {}),
    "neox": ("q4f16_0", NEOX),
    "mixtral": ("q4f16_1", MIXTRAL),
}


@targets
@pytest.mark.parametrize("name", MLC)
def test_mlc(name, target, tmp_path):
    quantization, settings = MLC[name]
    model, index = (
        small(**settings),
        "ndarray-cache.json" if name == "neox" else "tensor-cache.json",
    )
    check(containers.mlc_folder(tmp_path, model, quantization, index), model, target)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
GGUF = {
    "llama": ("Q4_0 Q5_0 Q8_0 Q4_1 Q5_1 IQ4_NL MXFP4 BF16 F16", {"rope_parameters": LLAMA_3}),
    "k-quants": ("Q6_K Q4_K Q5_K", {**WIDE, "tie_word_embeddings": True}),
    "biased": ("F32", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Q8_0", {"kind": "qwen2", "tie_word_embeddings": True}),
    "qwen3": ("Q4_0", {"kind": "qwen3", "head_dim": 32}),
    "neox": ("Q4_0", {**NEOX, "use_parallel_residual": False}),
    "mixtral": ("Q4_0 Q8_0", MIXTRAL),
    "granite moe": ("Q4_0", {"kind": "granitemoe", **EXPERTS, **GAINS}),
}


@targets
@pytest.mark.parametrize("name", GGUF)
def test_gguf(name, target, tmp_path):
    types, settings = GGUF[name]
    model = small(**settings)
    check(containers.gguf_file(tmp_path / "m.gguf", model, types.split()), model, target)


def test_asking_for_the_format_that_a_file_has_changes_nothing(tmp_path):
    path = containers.gguf_file(tmp_path / "m.gguf", model := small(), ["Q4_0", "Q8_0"])
    check(path, model, "cpu", "Q4_0")
    with pytest.raises(fw.Error, match=r"m\.gguf: the tensor token_embd\.weight is Q4_0 already"):
        fw.load_model(path, quantization="q4f16_0", target="cpu")


def test_tensors_that_the_config_has_no_use_for_get_a_warning(tmp_path):
    edit(checkpoints.save(tmp_path) / "config.json", **ONE_LAYER)
    with pytest.warns(fw.SourceWarning, match=r"the tensor model\.layers\.1\.\S+ and 8 more"):
        traced(tmp_path)


def test_a_split_gguf_file(tmp_path):
    containers.gguf_file(tmp_path / "m.gguf", model := small(), split_max_tensors=5)
    check(tmp_path, model, "interpreted")
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(fw.Error, match=r"m-00002-of-00003\.gguf is missing.* tensor blk\.0\."):
        traced(tmp_path)


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, **settings}


def compressed(**weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, **weights}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
METHODS = {
    "gptq": (gptq(), {}, {}),
    "gptq v2": (gptq(bits=3, checkpoint_format="gptq_v2"), {"bits": 3, "version": 2}, NEOX),
    "gptq, act-order": (gptq(desc_act=True), {"shuffles": True}, {"kind": "qwen2"}),
    "gptq, a short group": (gptq(bits=8, group_size=64), {"bits": 8, "group": 64}, {}),
    "gptq experts": (gptq(), {}, MIXTRAL),
    "gptq experts, act-order": (gptq(desc_act=True), {"shuffles": True}, MIXTRAL),
    "awq": (AWQ, {}, {}),
    "awq neox": (AWQ, {}, NEOX),
    "awq experts": (AWQ, {}, MIXTRAL),
    "compressed": (compressed(), {}, {}),
    "compressed, with zeros": (
        compressed(num_bits=8, symmetric=False),
        {"bits": 8, "symmetric": False},
        {},
    ),
}


def quantized(folder, name):
    from tests.support import oracles

    config, options, settings = METHODS[name]
    method, model = config["quant_method"].partition("-")[0], small(**settings)
    fields = (
        "weight_packed weight_scale weight_zero_point"
        if method == "compressed"
        else "qweight qzeros scales g_idx"
    )
    make = partial(getattr(oracles, method), **options)
    return containers.quantized_folder(folder, model, make, fields.split(), config), model


@targets
@pytest.mark.parametrize("name", METHODS)
def test_quantized_folders(name, target, tmp_path):
    # Matrices that each have an order of their own cannot share a launch.
    check(*quantized(tmp_path, name), target, more_launches=3 * ("act-order" in name))


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
def test_matrices_in_one_act_order_share_a_launch(target, tmp_path):
    from tests.support import oracles

    def make(depth, columns, seed):
        return oracles.gptq(depth, columns, shuffles=True)

    model, fields = small(), ["qweight", "qzeros", "scales", "g_idx"]
    check(containers.quantized_folder(tmp_path, model, make, fields, gptq()), model, target)


def test_awq_scales_the_activations_of_neox(tmp_path):
    folder, model = quantized(tmp_path, "awq neox")
    scales, state = torch.linspace(0.3, 2, 96).half(), load_file(folder / "model.safetensors")
    save_file(state | {"gpt_neox.layers.0.mlp.act.scales": scales}, folder / "model.safetensors")
    model.gpt_neox.layers[0].mlp.dense_4h_to_h.weight /= scales
    check(folder, model, "interpreted")


def test_gptq_settings_and_weights_in_files_of_their_own(tmp_path):
    folder, model = quantized(tmp_path, "gptq")
    edit(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    check(folder, model, "interpreted")
    with pytest.raises(fw.Error, match=r"q_proj\.qweight is gptq already"):
        traced(folder, "q4f16_0")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    checkpoints.save(root / "safetensors", **ONE_LAYER)
    checkpoints.save(root / "shards", max_shard_size="60KB", **ONE_LAYER)
    containers.pickles(root / "pickle", small())
    containers.pickles(root / "pickles", small(), shards=2)
    containers.mlc_folder(root / "mlc", small(), "q4f16_1")
    for name in ("gptq", "awq", "compressed"):
        quantized(root / name, name)
    return root


def cut(name, count):
    return lambda folder: os.truncate(folder / name, count % (folder / name).stat().st_size)


def remove(name):
    return lambda folder: (folder / name).unlink()


def setting(**changes):
    def change(folder):
        if (path := folder / "mlc-chat-config.json").exists():
            edit(path, model_config=json.loads(path.read_text())["model_config"] | changes)
        else:
            edit(folder / "config.json", **changes)

    return change


def retyped(name, dtype):
    def change(folder):
        is_pickle = (path := folder / "pytorch_model.bin").exists()
        state = torch.load(path) if is_pickle else load_file(path := folder / "model.safetensors")
        if dtype:
            state[name] = state[name].to(dtype)
        else:
            del state[name]
        (torch.save if is_pickle else save_file)(state, path)

    return change


def respelled(name, old, new):
    return lambda folder: (folder / name).write_bytes(
        (folder / name).read_bytes().replace(old, new)
    )


UP = "model.layers.0.mlp.up_proj"
DEEPER, NARROWER = setting(num_hidden_layers=2), setting(intermediate_size=64)
FAULTS = [
    (
        "safetensors",
        cut("model.safetensors", -9),
        r"model\.safetensors: the tensor model\.norm\.weight ends 9 bytes after",
    ),
    ("safetensors", cut("model.safetensors", 99), r"model\.safetensors: it ends inside its table"),
    ("safetensors", cut("model.safetensors", 0), r"model\.safetensors: it ends inside its table"),
    ("safetensors", remove("model.safetensors"), r"has no model\.safetensors"),
    ("safetensors", DEEPER, r"model\.safetensors lacks the tensor model\.layers\.1\."),
    (
        "safetensors",
        NARROWER,
        r"model\.safetensors: .*gate_proj\.weight is F16 \[96, 64\].*\[64, 64\]",
    ),
    (
        "safetensors",
        retyped(f"{UP}.weight", torch.complex64),
        r"model\.safetensors: .*up_proj\.weight has the type C64",
    ),
    (
        "safetensors",
        retyped(f"{UP}.weight", torch.float8_e4m3fn),
        r"model\.safetensors: .*up_proj\.weight is F8_E4M3",
    ),
    (
        "safetensors",
        retyped(f"{UP}.weight", torch.int8),
        r"model\.safetensors: .*up_proj\.weight is I8",
    ),
    (
        "shards",
        remove("model-00002-of-00003.safetensors"),
        r"00002-of-00003\.safetensors is missing.* the tensor \w+\.",
    ),
    ("shards", DEEPER, r"every shard .* lacks the tensor model\.layers\.1\."),
    ("pickle", cut("pytorch_model.bin", -9000), r"pytorch_model\.bin: it is cut short"),
    ("pickle", DEEPER, r"pytorch_model\.bin lacks the tensor model\.layers\.1\."),
    ("pickle", NARROWER, r"pytorch_model\.bin: .*gate_proj\.weight is F16 \[96, 64\]"),
    (
        "pickle",
        retyped(f"{UP}.weight", torch.complex64),
        r"pytorch_model\.bin: .*up_proj\.weight has the type complex64",
    ),
    (
        "pickles",
        remove("pytorch_model-00002-of-00002.bin"),
        r"00002\.bin is missing.* the tensor \w+\.",
    ),
    ("mlc", cut("params_shard_0.bin", -1), r"params_shard_0\.bin: the tensor \S+ ends 1 byte"),
    ("mlc", remove("params_shard_0.bin"), r"params_shard_0\.bin is missing.* the tensor model\."),
    ("mlc", remove("tensor-cache.json"), r"cannot read .*tensor-cache\.json"),
    ("mlc", DEEPER, r"tensor-cache\.json lacks the tensor model\.layers\.1\."),
    ("mlc", NARROWER, r"params_shard_\d\.bin: .*gate_up_proj\.q_weight is U32 \[192, 8\]"),
    (
        "mlc",
        respelled("tensor-cache.json", b"uint32", b"int4"),
        r"params_shard_0\.bin: .*q_weight has the type int4",
    ),
    (
        "mlc",
        respelled("tensor-cache.json", b'"name": "', b'"name": "param_'),
        r"tensor-cache\.json has the tensor param_.*2023",
    ),
    (
        "mlc",
        respelled("mlc-chat-config.json", b"q4f16_1", b"q4f16_ft"),
        "quantization is 'q4f16_ft'",
    ),
    (
        "mlc",
        respelled("mlc-chat-config.json", b"q4f16_1", b"q4f16_0"),
        r"params_shard_\d\.bin: .*qkv_proj\.q_weight is U32",
    ),
    (
        "gptq",
        retyped(f"{UP}.qzeros", None),
        r"model\.safetensors lacks the tensor .*up_proj\.qzeros",
    ),
    (
        "gptq",
        retyped(f"{UP}.qweight", torch.int64),
        r"model\.safetensors: .*up_proj\.qweight is I64",
    ),
    ("gptq", NARROWER, r"model\.safetensors: .*gate_proj\.qweight is I32 \[8, 96\]"),
    (
        "awq",
        retyped(f"{UP}.scales", None),
        r"model\.safetensors lacks the tensor .*up_proj\.scales",
    ),
    ("awq", NARROWER, r"model\.safetensors: .*gate_proj\.qweight is I32 \[64, 12\]"),
    ("compressed", NARROWER, r"model\.safetensors: .*gate_proj\.weight_packed is I32 \[96, 8\]"),
    (
        "compressed",
        setting(quantization_config=compressed(symmetric=False)),
        r"lacks the tensor .*q_proj\.weight_zero_point",
    ),
    (
        "compressed",
        setting(quantization_config=compressed(type="codebook")),
        r"weights\.type is 'codebook'",
    ),
    (
        "gptq",
        setting(quantization_config=gptq(checkpoint_format="marlin")),
        "checkpoint_format is 'marlin'",
    ),
    ("awq", setting(quantization_config=AWQ | {"version": "gemv"}), "version is 'gemv'"),
    (
        "awq",
        setting(quantization_config={"quant_method": "hqq"}),
        "quant_method is 'hqq'",
    ),
]


@pytest.mark.parametrize(("kind", "damage", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(originals, kind, damage, message, tmp_path):
    damage(folder := shutil.copytree(originals / kind, tmp_path / kind))
    with pytest.raises(fw.Error, match=message):
        fw.load_model(folder, target="cpu")


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_never_runs_its_code(originals, zipped, tmp_path):
    folder = shutil.copytree(originals / "pickle", tmp_path / "model")
    state = {"x": Intruder(tmp_path / "ran")}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(fw.Error, match=r"pytorch_model\.bin: it holds code, which is never run"):
        fw.load_model(folder, target="cpu")
    assert not (tmp_path / "ran").exists()


def with_tensor(name, shape, dtype="float32", kind=None):
    def change(writer, tensors):
        import gguf

        tensors[name] = np.zeros(shape, dtype), kind and gguf.GGMLQuantizationType[kind]

    return change


FFN_UP = "blk.0.ffn_up.weight"
GGUF_FAULTS = [
    (lambda _, tensors: tensors.pop(FFN_UP), f"lacks the tensor {FFN_UP}"),
    (with_tensor(FFN_UP, (95, 64)), rf"{FFN_UP} has shape \[95, 64\].*\[96, 64\]"),
    (with_tensor(FFN_UP, (96, 292), "uint8", "Q8_K"), f"{FFN_UP} has the type Q8_K"),
    (with_tensor("blk.0.attn_sinks.weight", 4), "blk.0.attn_sinks.weight is not supported"),
    (lambda writer, _: writer.add_string("llama.rope.scaling.type", "ntk"), "type is 'ntk'"),
    (lambda writer, _: writer.add_clamp_kqv(8.0), "llama.attention.clamp_kqv is not supported"),
    (lambda writer, _: writer.kv_data[0].pop("llama.block_count"), "llama.block_count is missing"),
]


@pytest.mark.parametrize(("change", "message"), GGUF_FAULTS, ids=range(len(GGUF_FAULTS)))
def test_a_fault_in_gguf_is_named(change, message, tmp_path):
    path = containers.gguf_file(tmp_path / "m.gguf", small(), change=change)
    with pytest.raises(fw.Error, match=rf"m\.gguf.*{message}"):
        fw.load_model(path, target="cpu")


def test_a_gguf_file_cut_anywhere(tmp_path):
    path = containers.gguf_file(tmp_path / "m.gguf", small(), ["Q4_0"])
    os.truncate(path, path.stat().st_size - 40)
    with pytest.raises(fw.Error, match=r"m\.gguf: the tensor output\.weight ends 40 bytes after"):
        fw.load_model(path, target="cpu")
    for length in range(1100, 0, -7):
        os.truncate(path, length)
        with pytest.raises(fw.Error, match=r"m\.gguf (ends in|is no GGUF)"):
            find(path)
