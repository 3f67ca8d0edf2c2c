"""Ranks give one process's results from a share of the weights, and stop together."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.engine.parallel.tracing import RankTracer
from fusewright.formats.define import format_named
from fusewright.models import architecture
from tests.checkpoints.test_containers import AWQ, MIXTRAL, NEOX, compressed, gptq
from tests.support import checkpoints, containers, one_step, oracles, ranks
from tests.support.checkpoints import EXPERTS, GAINS, IDS, divergence, interpreted, logits, network

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
KINDS = {"dense": {}, "experts": MIXTRAL}
WIDER = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
"""A share fills whole tiles, so that no padding counts among its bytes."""
ON_CPU = {"quantization": "Q4_0", "activations": "float", "target": "cpu"}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def stages_of(path, rank, count, quantization=None):
    checkpoint = find(path)
    tracer = RankTracer(checkpoint, quantization and format_named(quantization), rank, count)
    return tracer.stages(architecture(checkpoint.config), prefers_fp16=False)


def layer_bytes(bound):
    """Of the matrices that are read. Norms and routers are whole on every rank."""
    split = (x for x in bound if re.search("layers|blk", x.name))
    return sum(np.asarray(x).nbytes for x in split if len(x.shape) > 1)


def saved(folder, model):
    model.half().save_pretrained(folder)
    model.float()
    return folder


def gguf(*types):
    return lambda folder, model: containers.gguf_file(folder / "m.gguf", model, types)


def mlc(quantization):
    return partial(containers.mlc_folder, quantization=quantization)


def packed(settings, **options):
    method = settings["quant_method"].partition("-")[0]
    is_compressed = method == "compressed"
    fields = "weight_packed weight_scale weight_zero_point" if is_compressed else None
    fields = (fields or "qweight qzeros scales g_idx").split()
    make = partial(getattr(oracles, method), **options)
    return partial(containers.quantized_folder, make=make, fields=fields, settings=settings)


def stacks(folder, model):
    model.save_pretrained(folder, save_original_format=False)
    return folder


BIASED = {"attention_bias": True, "mlp_bias": True}
K_QUANTS = {"head_dim": 128, "hidden_size": 256, "intermediate_size": 512}
CONTAINERS = {
    "biases": (saved, {**BIASED, "tie_word_embeddings": True, "num_hidden_layers": 2}),
    "norms of heads": (saved, {"kind": "qwen3", "head_dim": 32}),
    "stacked experts": (stacks, {"kind": "granitemoe", **EXPERTS, **GAINS}),
    "pickles": (containers.pickles, {**NEOX, "use_parallel_residual": False}),
    "gguf": (gguf(*"Q4_0 Q5_0 Q8_0 Q4_1 Q5_1 IQ4_NL MXFP4 BF16".split()), BIASED),
    "gguf k-quants": (gguf("Q6_K", "Q4_K", "Q5_K"), {**K_QUANTS, "initializer_range": 0.05}),
    "gguf neox": (gguf("Q4_0"), NEOX),
    "gguf experts": (gguf("Q4_0", "Q8_0"), MIXTRAL),
    "mlc": (mlc("q4f32_1"), {}),
    "mlc three bits": (mlc("q3f16_0"), {"head_dim": 20, "intermediate_size": 160}),
    "mlc neox": (mlc("q4f16_0"), NEOX),
    "mlc experts": (mlc("q4f16_1"), MIXTRAL),
    "gptq three bits": (
        packed(gptq(bits=3, checkpoint_format="gptq_v2"), bits=3, version=2),
        NEOX,
    ),
    "gptq act-order": (packed(gptq(desc_act=True), shuffles=True), {"kind": "qwen2"}),
    "gptq one group": (packed(gptq(group_size=128), group=128), {}),
    "awq experts": (packed(AWQ), MIXTRAL),
    "compressed": (packed(compressed(symmetric=False), symmetric=False), {}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_shares_of_each_container_add_up(name, tmp_path):
    write, settings = CONTAINERS[name]
    path = write(tmp_path, model := network(**SHAPE | settings))
    every = [stages_of(path, rank, 2) for rank in range(2)]
    assert divergence(logits(model, IDS[:4]), one_step.logits(every, IDS[:4])[0]) < 2e-4
    assert len(every[0]) - 1 <= 2 * model.config.num_hidden_layers
    whole = layer_bytes(checkpoints.traced(path)[0].bind.values())
    for stages in every:
        assert layer_bytes(x for stage in stages for x in stage.bind.values()) <= 0.6 * whole


@fw.weight_format(name="a scale for each column")
class ByColumn:
    codes = fw.i8["K", "N"]
    scales = fw.f32[1, "N"]

    def decode(self):
        return self.codes.astype("float32") * self.scales

    @staticmethod
    def encode(weight):
        scales = abs(weight.astype("float32")).max(-2, keepdims=True) / 7
        return fw.round(weight / scales), scales


@pytest.mark.parametrize("quantization", ["Q4_0", ByColumn], ids=["Q4_0", "by column"])
def test_quantizing_at_load_gives_one_processs_weights(quantization, tmp_path):
    square = {"vocab_size": 64, "intermediate_size": 64, "num_key_value_heads": 4}
    path = checkpoints.save(tmp_path, **SHAPE | square)
    every, ids = [stages_of(path, rank, 2, quantization) for rank in range(2)], [5, 60, 17]
    want = interpreted(path, ids, quantization)
    np.testing.assert_allclose(one_step.logits(every, ids)[0], want, 0, 2e-3)


REFUSED = {
    r"config\.json: num_attention_heads is 4, which cannot be split over 3 ranks": (3, saved, {}),
    r"config\.json: num_key_value_heads is 2, .* 4 ranks\nhint: .* divides 2": (4, saved, {}),
    r"config\.json: intermediate_size is 65": (2, saved, {"intermediate_size": 65}),
    r"m\.gguf: llama\.attention\.head_count_kv is 2": (4, gguf("F16"), {}),
    r"down_proj\.weight cannot be split .* 48 inputs is not whole groups in q4f16_0": (
        *(2, saved, {"intermediate_size": 96}),
        "q4f16_0",
    ),
    r"ffn_down\.weight cannot .* groups of 32 in Q4_0": (
        2,
        gguf("Q4_0"),
        {"intermediate_size": 96},
    ),
    r"o_proj\.q_weight cannot .* groups of 40 in q3f16_1": (2, mlc("q3f16_1"), {}),
    r"down_proj\.qweight cannot .* groups of 32 in awq": (
        2,
        packed(AWQ),
        {"intermediate_size": 96},
    ),
}


@pytest.mark.parametrize("message", REFUSED, ids=range(len(REFUSED)))
def test_a_split_that_does_not_divide_is_refused_by_name(message, tmp_path):
    count, write, settings, *quantization = REFUSED[message]
    path = write(tmp_path, network(**SHAPE | settings))
    with pytest.raises(fw.Error, match=message):
        stages_of(path, 0, count, *quantization)


def test_it_needs_a_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(fw.Error, match=r"RANK is not set\nhint: start it with torchrun"):
        fw.load_model("nowhere", tensor_parallel=True)
    with pytest.raises(fw.Error, match="tensor_parallel must be True or False, but got 2"):
        fw.load_model("nowhere", tensor_parallel=2)


def model_folder(folder, kind, **settings):
    checkpoints.save(folder, **SHAPE | WIDER | KINDS[kind] | settings)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def gives_one_processs_results(group, name, path, want, tolerance):
    for got in group(ranks.call, name, "logits", IDS[:24]):
        assert divergence(want, got) < tolerance
    layers = find(path).config.count("num_hidden_layers")
    for got, all_reduces in group(ranks.decoded, name, IDS[:24], 20):
        assert divergence(want[20:], got) < tolerance
        assert all_reduces == 2 * layers
    for report in group(ranks.call, name, "explain"):
        assert [x.kind for x in report.kernels].count("all-reduce") == 2 * layers


def agree(group, name):
    """With no seed, each rank's own generator would draw other tokens."""
    first, *others = group(ranks.call, name, "generate", "Hi", temperature=1.0, max_tokens=24)
    assert len(first) > 4 and not first.startswith("error") and all(x == first for x in others)
    prompts, options = ["One", "and another"], {"temperature": 1.0, "stop": [*"aeiou"]}
    first, *others = group(ranks.call, name, "generate", prompts, max_tokens=24, **options)
    assert len(first) == 2 and all(x == first for x in others)


def test_ranks_exchange_no_pickles():
    """Only the cache on this machine's own disk holds any."""
    texts = {x: x.read_text() for x in (Path(fw.__file__).parent / "engine").rglob("*.py")}
    assert [x.name for x, text in texts.items() if "import pickle" in text] == ["model_cache.py"]
    assert not re.search(r"dist\.\w*_object", "".join(texts.values()))


def test_two_ranks(tmp_path):
    """One test, because ranks take seconds to start."""
    # One is quantized as it loads, and the other was before. Equal shapes need fewer encoders.
    square = {"num_key_value_heads": 4}
    experts = network(**SHAPE | WIDER | MIXTRAL | square)
    paths = {
        "dense": model_folder(tmp_path / "dense", "dense", **square),
        "experts": containers.gguf_file(tmp_path / "m.gguf", experts, ["Q4_0"]),
    }
    with ranks.launched(2) as group:
        for kind, path in paths.items():
            assert all(x.startswith("cpu") for x in group(ranks.load, kind, path, **ON_CPU))
            want = interpreted(path, IDS[:24], ON_CPU["quantization"])
            gives_one_processs_results(group, kind, path, want, 1e-6)
            bound = checkpoints.traced(path, ON_CPU["quantization"])[0].bind.values()
            whole = sum(np.asarray(x).nbytes for x in bound if re.search("layers|blk", x.name))
            embedding = sum(np.asarray(x).nbytes for x in bound if "emb" in x.name)
            for *layers, _ in group(ranks.weight_bytes, kind):
                assert 0.5 * whole <= sum(layers) - embedding <= 0.6 * whole
        agree(group, "dense")
        repeating = {"max_tokens": 40, "logit_bias": {7: 99}, "logprobs": 1}
        (guessed, other), (plain, _) = (
            group(ranks.call, "dense", "generate", [7] * 9, speculate=x, **repeating)
            for x in (True, False)
        )
        assert guessed.accepted_tokens > 20 and guessed.logprobs == other.logprobs == plain.logprobs
        commands_use_one_terminal(group, paths["dense"])
        misuse_is_an_error_on_every_rank(group, paths)
        group.start(1, ranks.fail_in_a_step, "dense", IDS[:3])
        group.start(0, ranks.call, "dense", "logits", IDS[:3])
        assert "another rank has stopped" in group.result(0) and "memory" in group.result(1)
        assert all("ranks have parted" in x for x in group(ranks.call, "dense", "logits", [1]))

        group(ranks.start_again, tmp_path / "store")
        group(ranks.load, "dense", paths["dense"], **ON_CPU)
        group.start(1, ranks.die_in_a_step, "dense", IDS[:3])
        group.start(0, ranks.call, "dense", "logits", IDS[:3])
        assert "another rank has stopped" in group.result(0)


def commands_use_one_terminal(group, path):
    flags = [x for name, value in ON_CPU.items() for x in (f"--{name}", value)]
    flags += ["--tensor-parallel", "--max-tokens", 8, "--json"]
    text, _ = group(ranks.call, "dense", "generate", "Hi", max_tokens=8)

    def texts(*args):
        (status, printed, warned), other = group(ranks.command, *args, *flags)
        assert (status, warned, other) == (0, "", (0, "", ""))
        return [json.loads(line)["text"] for line in printed.splitlines()]

    assert texts("generate", path, "Hi") == [text]

    messages = []
    for line in ("Hi", "And?"):
        messages.append({"role": "user", "content": line})
        text, _ = group(ranks.call, "dense", "chat", messages, max_tokens=8)
        messages.append({"role": "assistant", "content": text})
    with group.processes[0].stdin as terminal:
        terminal.write(b"Hi\n\nAnd?\n")
    group.processes[0].stdin = None
    assert texts("chat", path) == [x["content"] for x in messages[1::2]]

    first, second = group(ranks.command, "generate", path, "", *flags)
    assert first[0] == 1 and "the prompt is empty" in first[2] and second == (1, "", "")


def misuse_is_an_error_on_every_rank(group, paths):
    def apart(function, first, second, **options):
        group.start(0, function, *first, **options)
        group.start(1, function, *second, **options)
        return group.result(0), group.result(1)

    for x in apart(ranks.call, ("dense", "logits", [1, 2]), ("dense", "logits", [1, 2, 3])):
        assert "rank 1 is out of step with rank 0" in x
    for rank in range(2):
        group.start(rank, ranks.call, "dense", "generate", "Hi", max_tokens=2 + rank)
    assert all("out of step" in group.result(rank) for rank in range(2))
    for x in apart(ranks.load, ("x", paths["dense"]), ("x", paths["experts"]), **ON_CPU):
        assert "rank 1 has another model than rank 0" in x
    for x in apart(ranks.call, ("dense", "logits", [1]), ("experts", "logits", [1])):
        assert "out of step" in x
    tuned = shutil.copytree(paths["dense"], paths["dense"].with_name("tuned"))
    np.memmap(tuned / "model.safetensors", "uint8")[-100_000:] ^= 1
    for x in apart(ranks.load, ("x", paths["dense"]), ("x", tuned), **ON_CPU):
        assert "rank 1 has another model than rank 0" in x
    for rank, kind in enumerate(["float", "int8"]):
        group.start(rank, ranks.load, "x", tuned, **ON_CPU | {"activations": kind})
    assert all("another kind of activations" in group.result(rank) for rank in range(2))
    lost = paths["dense"] / "lost"
    first, second = apart(ranks.load, ("x", paths["dense"]), ("x", lost), **ON_CPU)
    assert "rank 1 failed: there is no file" in first and "there is no file" in second


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "transport"), [(2, "gloo"), (1, "nccl")])
def test_on_one_gpu(count, transport, tmp_path):
    """Ranks that share a card choose gloo, and one that has it to itself chooses NCCL."""
    options = {"quantization": "q4f16_0", "target": f"cuda:{torch.cuda.current_device()}"}
    with ranks.launched(count) as group:
        for kind in KINDS:
            path = model_folder(tmp_path / kind, kind, num_hidden_layers=2)
            assert group(ranks.load, kind, path, **options) == [options["target"]] * count
            want = logits(checkpoints.oracle(path, "q4f16_0"), IDS[:24])
            gives_one_processs_results(group, kind, path, want, 2e-4)
            agree(group, kind)
            assert f"by {transport}" in str(group(ranks.call, kind, "explain")[0])
        if count > 1:
            group.start(1, ranks.die_in_a_step, "dense", IDS[:3])
            group.start(0, ranks.call, "dense", "logits", IDS[:3])
            assert "another rank has stopped" in group.result(0)


@pytest.mark.gpu
def test_in_the_callers_own_nccl_group(tmp_path):
    path = model_folder(tmp_path, "dense", num_hidden_layers=2)
    with ranks.launched(1) as group:
        group(ranks.start_group, "nccl")
        assert group(ranks.load, "dense", path, quantization="q4f16_0") == ["cuda:0"]
        want = logits(checkpoints.oracle(path, "q4f16_0"), IDS[:24])
        gives_one_processs_results(group, "dense", path, want, 2e-4)
        assert "by nccl" in str(group(ranks.call, "dense", "explain")[0])
