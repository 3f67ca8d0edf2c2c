"""Written GGUF files, against llama.cpp's converter, the `gguf` package and transformers."""

import gguf
import numpy as np
import peft
import pytest
import torch

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.formats.define import format_named
from fusewright.writers.gguf import GgufOutput
from tests.campaigns.families import GGUF_SAMPLES
from tests.support import checkpoints, containers, writing
from tests.support.checkpoints import edit, interpreted
from tests.support.families import IDS, rope, yarn
from tests.support.one_step import distance

pytestmark = pytest.mark.filterwarnings("error::fusewright.SourceWarning")
Q8_0 = format_named("Q8_0")
OTHER_LAYOUT = "qwen3.5", "qwen3.5-moe", "gemma-4-moe", "mistral-small-4"
"""Their samples join matrices that are written apart here. llama.cpp reads both."""
SAMPLED = [
    x
    for x in writing.WRITTEN
    if (GGUF_SAMPLES / f"{x}.gguf").exists() and x not in (*writing.CHANGES, *OTHER_LAYOUT)
]
IDLE = {
    "glm-4.7-flash": ["leading_dense_block_count"],  # The sample's is wrong.
    "granite-4-attention": ["feed_forward_length", "attention.head_count_kv"],
    "qwen3-next": ["full_attention_interval"],  # So is this.
    "gemma-4-e": ["attention.head_count_kv"],  # A list of equal numbers.
}
"""Keys that are spelled otherwise in a sample."""


def written(folder, model, format=None, **options):
    output = GgufOutput(find(writing.save(folder / "model", model, **options)), "F16", False)
    writing.write(output, folder / "model.gguf", format)
    return folder / "model.gguf"


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {name: (x.types, x.contents()) for name, x in reader.fields.items()}
    return keys, {x.name: x for x in reader.tensors}


@pytest.mark.parametrize("name", SAMPLED)
def test_a_folder_becomes_what_llama_cpps_converter_makes(name, tmp_path):
    keys, tensors = contents(written(tmp_path, writing.network(name)))
    their_keys, theirs = contents(GGUF_SAMPLES / f"{name}.gguf")
    architecture = keys["general.architecture"][1]
    assert architecture == their_keys["general.architecture"][1]
    shared = [x for x in keys.keys() & their_keys.keys() if x.startswith(f"{architecture}.")]
    assert len(shared) > 7
    for key in (x for x in shared if x.partition(".")[2] not in IDLE.get(name, ())):
        assert keys[key] == (their_keys[key][0], pytest.approx(their_keys[key][1])), key
    for key, x in tensors.items():
        assert (x.tensor_type, x.data.shape) == (theirs[key].tensor_type, theirs[key].data.shape)
        np.testing.assert_allclose(x.data, theirs[key].data, 1e-6, err_msg=key)
    assert tensors.keys() == theirs.keys() or name == "gemma-4-e"  # It has unused keys' weights.


@pytest.mark.parametrize("name", [x for x in writing.WRITTEN if x not in SAMPLED])
def test_a_written_file_has_transformers_logits(name, tmp_path):
    """Half of them have their experts in stacks, as transformers holds them."""
    model, is_original = writing.network(name), bool(len(name) % 2)
    file = written(tmp_path, model, save_original_format=is_original)
    assert distance(interpreted(file, IDS[:20]), writing.logits(model, IDS[:20])) < 2e-3


@pytest.mark.parametrize(("name", "words"), writing.REFUSED.items())
def test_settings_that_llama_cpp_lacks_are_refused(name, words, tmp_path):
    with pytest.raises(fw.Error, match=words):
        written(tmp_path, writing.network(name))


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, "mlp.activation.function is gelu, but would be silu"),
        ("llama", yarn(1e3, 8.0, attention_factor=2.0), "rope.gain is 2"),
        ("llama", yarn(1e3, 8.0, beta_slow=0.01), "rope.frequencies"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 9}, "9"),
        ("qwen2", {"rope_parameters": checkpoints.LLAMA_3}, "rope_type is llama3"),
        ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}, r"1\.self_attn\.rope"),
    ],
)
def test_so_are_those_that_it_would_ignore(kind, settings, words, tmp_path):
    with pytest.raises(fw.Error, match=words):
        written(tmp_path, checkpoints.network(kind, **settings))


def test_mistrals_window_becomes_its_context(tmp_path):
    with pytest.warns(fw.SourceWarning, match="cut to its sliding window, 32 tokens"):
        file = written(tmp_path, checkpoints.network("mistral", sliding_window=32, **rope(1e3)))
    assert contents(file)[0]["llama.context_length"][1] == 32


def test_blocks_are_read_by_the_package_and_the_bytes_repeat(tmp_path):
    source = find(writing.save(tmp_path / "model", writing.network("mixtral")))
    output = GgufOutput(source, "F16", False)
    output.kind = "Q8_0"
    decoded = writing.write(output, tmp_path / "a.gguf", Q8_0)
    keys, tensors = contents(tmp_path / "a.gguf")
    assert keys["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_Q8_0
    assert decoded.keys() == {x for x in tensors if "norm" not in x and "gate_inp" not in x}
    for name, want in decoded.items():
        assert np.array_equal(gguf.dequantize(tensors[name].data, tensors[name].tensor_type), want)
    writing.write(GgufOutput(source, "Q8_0", False), tmp_path / "b.gguf", Q8_0)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    tracer, _ = checkpoints.traced(tmp_path / "a.gguf")
    assert {x.name for x in tracer.bind.values()} == output.tensors.keys()
    with pytest.raises(fw.Error, match="is quantized already"):
        GgufOutput(find(tmp_path / "a.gguf"), "Q8_0", False)


def test_a_matrix_keeps_a_type_that_holds_it(tmp_path):
    model = writing.network("qwen2")
    model.model.layers[0].mlp.up_proj.weight[0, 0] = 1e5
    tensors = contents(written(tmp_path / "wide", model))[1]
    assert [tensors[f"blk.{i}.ffn_up.weight"].tensor_type.name for i in (0, 1)] == ["F32", "F16"]
    tensors = contents(written(tmp_path / "narrow", model.to(torch.bfloat16)))[1]
    assert {x.tensor_type.name for x in tensors.values() if x.data.ndim > 1} == {"BF16"}


def test_a_value_that_outgrows_its_type_is_refused(tmp_path):
    output = GgufOutput(find(writing.save(tmp_path, writing.network("qwen2"))), "F16", False)
    with pytest.raises(fw.Error, match=r"token_embd\.weight has a value that is too large"):
        output.write(tmp_path / "m.gguf", {}, lambda x: np.asarray(output.tensors[x]) * 1e7)


@pytest.mark.parametrize("name", ["gemma-4-moe", "nemotron-3"])
def test_a_float_file_is_carried_over(name, tmp_path):
    their_keys, theirs = contents(sample := GGUF_SAMPLES / f"{name}.gguf")
    output = GgufOutput(find(sample), "F16", False)
    writing.write(output, tmp_path / "same.gguf")
    keys, tensors = contents(tmp_path / "same.gguf")
    assert keys == their_keys and [*tensors] == [*theirs]
    assert all(x.data.tobytes() == theirs[name].data.tobytes() for name, x in tensors.items())
    in_floats = {name for name, x in theirs.items() if x.tensor_type.name == "F32"}
    assert {x for x in theirs if not output.may_quantize(x)} == in_floats


def test_shards_become_one_file_without_their_stale_keys(tmp_path):
    def change(writer, _):
        writer.add_string("quantize.imatrix.file", "old")
        writer.add_key_value("own.bytes", b"\xff", gguf.GGUFValueType.STRING)
        writer.add_uint64("own.wide", 1 << 40)

    model = checkpoints.network()
    containers.gguf_file(tmp_path / "m.gguf", model, ("BF16",), change, split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    writing.write(GgufOutput(find(first), "Q8_0", False), file := tmp_path / "one.gguf", Q8_0)
    fields = gguf.GGUFReader(file).fields
    assert not [x for x in fields if x.startswith(("split.", "quantize."))]
    assert (bytes(fields["own.bytes"].parts[-1]), fields["own.wide"].contents()) == (b"\xff", 2**40)
    assert checkpoints.error(file, model) < 0.03
    second.unlink()
    with pytest.raises(fw.Error, match=r"00002-of-00002\.gguf is missing"):
        GgufOutput(find(first), "Q8_0", False)


def test_other_sources_are_refused(tmp_path):
    model = checkpoints.network(num_hidden_layers=1)
    folder = writing.save(tmp_path / "model", model)
    with pytest.raises(fw.Error, match="Q4_K_XXL"):
        writing.write(GgufOutput(find(folder), "Q4_K_XXL", False), tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()
    edit(folder / "config.json", model_type="olmoe")
    with pytest.raises(fw.Error, match="model_type is 'olmoe', which has no family"):
        GgufOutput(find(folder), "Q8_0", False)
    (tmp_path / "mlc").mkdir()
    containers.mlc_folder(tmp_path / "mlc", model, "q4f16_1")
    with pytest.raises(fw.Error, match="is an MLC folder"):
        GgufOutput(find(tmp_path / "mlc"), "Q8_0", False)


def test_a_rescaled_file_stays_so_and_takes_no_adapter(tmp_path):
    source = find(writing.save(tmp_path / "model", model := checkpoints.network()))
    writing.write(GgufOutput(source, "F16", True), first := tmp_path / "first.gguf")
    writing.write(GgufOutput(find(first), "F16", False), second := tmp_path / "second.gguf")
    assert find(second).is_rescaled and not source.is_rescaled
    peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "lora")
    with pytest.raises(fw.Error, match=r"(?s)no adapter fits it.*--no-rescale"):
        fw.load_model(second, adapters={"a": tmp_path / "lora"})
