"""LoRA adapters that a request chooses, written by PEFT and compared with it."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import fusewright as fw
from fusewright.backends.targets import backend_for
from fusewright.bench.batch import Batch
from fusewright.engine.forward import Span
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.ir.arrays import to_numpy
from fusewright.ir.dtypes import F16, F32
from tests.checkpoints.test_hub import go_offline, hub  # noqa: F401
from tests.support import checkpoints, containers, one_step, tiny
from tests.support.checkpoints import IDS, ON_GPU, logits
from tests.support.mock_hub import NAME
from tests.support.one_step import distance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS, SOME = "adapter_model.safetensors", IDS[:5]


def adapted(folder, net, size=0.1, **settings):
    """Saves a random adapter, and gives PEFT's model with it."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(net), config).eval().requires_grad_(False)
    source = torch.Generator().manual_seed(len(str(settings)))
    for name, x in model.named_parameters():
        if "lora_" in name:
            x.copy_(torch.randn(x.shape, generator=source) * size)
    model.save_pretrained(folder)
    return model


ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "patterns": (
        {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True},
        {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 20}, "alpha_pattern": {"o_proj": 20}},
    ),
    "some layers": (
        {"num_hidden_layers": 2},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
    ),
    "both ends": ({}, {"target_modules": ENDS}),
    "a tied head": ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"], "r": 24}),
    "a tied embedding": ({"tie_word_embeddings": True}, {"target_modules": ENDS[:1]}),
    "norms of heads": ({"kind": "Qwen3"}, {}),
    "neox": ({"kind": "GPTNeoX"}, {}),
    "neox's ends": ({"kind": "GPTNeoX"}, {"target_modules": ["embed_in", "embed_out", "lm_head"]}),
    "attention beside experts": ({"kind": "Mixtral"}, {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize("name", KINDS)
def test_logits_match_peft(name, tmp_path):
    net = tiny.network(**KINDS[name][0])
    theirs = adapted(tmp_path / "a", net, **KINDS[name][1])
    path, want = tiny.save(tmp_path / "m", net), [logits(x, SOME) for x in (theirs, net)]
    assert distance(*want) > 0.02
    for ranks in (1, 2) if name in ("patterns", "neox", "both ends") else (1,):
        every = one_step.stages(path, ranks, adapters={"a": tmp_path / "a"})
        assert distance(one_step.logits(every, SOME, [1, 0]), np.array(want)) < 2e-5


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_over_a_gguf_file_whose_rows_are_permuted(kind, tmp_path):
    net = checkpoints.network(kind, num_hidden_layers=1)
    path = containers.gguf_file(tmp_path / "m.gguf", net, ["Q4_0", "Q8_0"])
    want = logits(adapted(tmp_path / "a", net), SOME)
    for prefers_fp16 in False, True:
        every = one_step.stages(path, 1, prefers_fp16, adapters={"a": tmp_path / "a"})
        assert distance(one_step.logits(every, SOME, [1])[0], want) < 3e-3


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A packed model, and three adapters with other ranks and modules. One overflows float32."""
    folder, net = tmp_path_factory.mktemp("adapters"), tiny.network()
    path = tiny.save_compressed(folder / "m", net, layers=(4, 32))
    peers = {None: net, "a": adapted(folder / "a", net)}
    peers["b"] = adapted(folder / "b", net, target_modules=["q_proj", "down_proj"], r=24)
    adapted(folder / "wild", net, size=1e15, target_modules=["gate_proj", "up_proj"])
    return path, {x: folder / x for x in ("a", "b", "wild")}, peers


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
def test_one_batch_of_several_adapters(target, files):
    path, adapters, peers = files
    model = fw.load_model(path, target=target, activations="float", adapters=adapters)
    assert model.adapters == ["a", "b", "wild"]
    options = {"adapter": "a", "logit_bias": {9: 99}, "logprobs": 2, "max_tokens": 40}
    if target == "cpu":  # Drafted tokens get their request's adapter too.
        got, want = (model.generate([9] * 30, speculate=x, **options) for x in (True, False))
        assert got.accepted_tokens and got.logprobs == want.logprobs
    alone = {name: model.logits(IDS[:41], adapter=name) for name in peers}
    for name, peer in peers.items():
        assert distance(alone[name], logits(peer, IDS[:41])) < 5e-3
    batch, names = Batch(model._executable, 6, 64), ["b", None, "wild", "a", None, "b"]
    numbers = [[None, *adapters].index(x) for x in names]
    # A long prefill and six decoding rows are sorted by adapter, and two rows are not.
    for rows, start, stop in (6, 0, 39), (6, 39, 40), (2, 40, 41):
        spans = [Span(IDS[start:stop], start, batch._pages[i], 1, numbers[i]) for i in range(rows)]
        for name, got in zip(
            names[:rows], to_numpy(batch._forward.run(spans).logits), strict=False
        ):
            if name == "wild":
                assert not np.isfinite(got).any()
            else:
                assert distance(got, alone[name][stop - 1]) <= (0 if target == "cpu" else 5e-3)
    with pytest.raises(fw.Error, match="unknown adapter 'c'"):
        model.logits(SOME, adapter="c")


def test_no_adapter_is_the_plain_model_with_int8_activations(files):
    path, adapters, _ = files
    one = {"a": adapters["a"]}
    plain, model = (tiny.load(path, activations="int8", adapters=x) for x in (None, one))
    assert distance(model.logits(IDS[:41]), plain.logits(IDS[:41])) < 1e-6
    assert model.explain().launches <= plain.explain().launches + 5
    replies = (
        model.generate(IDS[:70], max_tokens=1),
        model.generate(IDS[:70], max_tokens=1, adapter="a"),
    )
    assert [x.cached_tokens for x in replies] == [41, 0]


@pytest.mark.parametrize("power", [-30, 20])
def test_float16_is_proved_with_and_without_each_adapter(power, tmp_path):
    """The adapter makes values too large, or lifts those that are too small without it."""
    net = tiny.network().bfloat16()
    net.model.layers[0].self_attn.v_proj.weight *= 2.0 ** min(power, 0)
    net.model.layers[0].self_attn.o_proj.weight *= 2.0 ** -min(power, 0)
    path, net = tiny.save(tmp_path / "m", net), net.float()
    size = 2.0 ** (max(power, 0) / 2) / 10
    theirs = adapted(tmp_path / "a", net, size, target_modules=["v_proj"])
    for prefers_fp16 in False, True:
        every = one_step.stages(path, 1, prefers_fp16, adapters={"a": tmp_path / "a"})
        assert one_step.state_types(every) == [F16, F32]
        for got, peer in zip(one_step.logits(every, SOME, [0, 1]), (net, theirs), strict=True):
            assert distance(got, logits(peer, SOME)) < (2e-2 if prefers_fp16 else 2e-3)


def edited(change):
    def edit(folder):
        tensors = load_file(folder / WEIGHTS)
        change(tensors, min(tensors))
        save_file(tensors, folder / WEIGHTS)

    return edit


def moved(tensors, _):
    tensors |= {x.replace(".0.", ".7."): tensors[x] for x in tensors}


def trained(tensors, _):
    tensors["base_model.model.lm_head.base_layer.weight"] += 0.1


REFUSED = {
    "use_dora is not": ({"use_dora": True}, None),
    "modules_to_save is not": ({"modules_to_save": ["lm_head"]}, None),
    "lora_bias is not": ({"lora_bias": True}, None),
    r"_proj\.bias is no LoRA factor": ({"bias": "all", "target_modules": ["q_proj"]}, None),
    "init_lora_weights is 'pissa'": ({"init_lora_weights": "pissa"}, None),
    "differs from the model's own": ({"target_modules": ["lm_head"]}, edited(trained)),
    r"layers\.7\..*none of the model's": ({}, edited(moved)),
    "holds a NaN": ({}, edited(lambda x, name: x[name].fill(np.nan))),
    r"is F32 \[4, 9\].* call for": ({}, edited(lambda x, y: x.update({y: np.ones((4, 9), F32)}))),
    "lora_B.* call for": ({}, edited(dict.pop)),
    "too large for float32": ({"size": 1e25}, None),
    "holds no LoRA": ({}, edited(lambda x, _: x.clear())),
    "but no adapter_model": ({}, lambda x: (x / WEIGHTS).unlink()),
    "has no adapter_config": ({}, lambda x: (x / "adapter_config.json").unlink()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_applied_is_refused(message, tmp_path):
    net, (settings, edit) = tiny.network(attention_bias="bias" in message), REFUSED[message]
    adapted(tmp_path / "a", net, **settings)
    if edit:
        edit(tmp_path / "a")
    with pytest.raises(fw.Error, match=message):
        one_step.logits(
            one_step.stages(tiny.save(tmp_path, net), adapters={"a": tmp_path / "a"}), SOME
        )


@pytest.mark.parametrize(
    ("adapters", "message"),
    [
        ("folder", "must be a dictionary"),
        ({"": "."}, "name must be printable"),
        ({"a": 3}, "'a' must be a folder"),
        ({"a": "./no/such"}, "'a' is at no/such, which does not exist"),
        ({str(i): "." for i in range(257)}, "the limit is 256"),
    ],
)
def test_bad_options(adapters, message, files):
    with pytest.raises(fw.Error, match=message):
        tiny.load(files[0], adapters=adapters)


def test_the_cache_key_follows_the_adapters(files, tmp_path):
    def key(*folders, **options):
        adapters = {str(i): x for i, x in enumerate(folders)}
        source = ModelSource.of(files[0], LoadOptions.checked(adapters=adapters, **options))
        return repr(source.identity(backend_for("cpu", 1)))

    adapted(tmp_path, files[2][None])
    other, config = files[1]["a"], tmp_path / "adapter_config.json"
    keys = [key(), key(kv_cache="int8"), key(tmp_path, other), key(other, tmp_path), key(tmp_path)]
    assert key(tmp_path) == keys[-1]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 3}))
    keys.append(key(tmp_path))
    edited(lambda x, name: x[name].fill(1))(tmp_path)
    assert len({*keys, key(tmp_path)}) == 7


def test_an_adapter_on_the_hub(hub, files):  # noqa: F811
    def file(name):
        return ModelSource.of(files[0], LoadOptions.checked(adapters={"a": name})).loras.files[0]

    adapted(hub.main / "inner", files[2][None])
    with pytest.raises(fw.Error, match=r"me/tiny has no adapter_config\.json"):
        file(NAME)
    assert file(f"{NAME}/inner").read_bytes() == (hub.main / "inner" / WEIGHTS).read_bytes()
    assert sorted(hub.downloads) == ["inner/adapter_config.json", f"inner/{WEIGHTS}"]
    go_offline()
    assert file(f"{NAME}/inner").is_file()
