"""Small checkpoints with random weights, and transformers as their oracle."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fusewright as fw
from fusewright.bench.batch import Batch
from fusewright.checkpoints.find import find
from fusewright.engine.tracing import ModelTracer
from fusewright.formats.mixes import quantization_named
from fusewright.models import architecture
from fusewright.models.state import PAGE
from tests.support.arrays import mlc_encoded

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "eos_token_id": None,
}
IDS = np.random.default_rng(0).integers(0, 250, 600).tolist()
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GAINS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def network(kind="llama", **settings):
    """In float32, with weights that float16 holds exactly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy({**SHAPE, **settings}))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(
            (parameter + 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)).half()
        )
    return model


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def save(folder, dtype=torch.float16, max_shard_size="1GB", **settings):
    network(**settings).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def is_router(name):
    return name.endswith(("mlp.gate.weight", "router.weight", "router.layer.weight"))


def in_eight_bits(weight):
    """As Q8_0 decodes it."""
    blocks = np.pad(weight, [(0, 0), (0, -weight.shape[1] % 32)]).reshape(-1, 32)
    scales = abs(blocks).max(-1, keepdims=True) / 127
    codes = np.sign(blocks) * np.floor(abs(blocks * (1 / scales)).astype("float64") + 0.5)
    return (codes * scales.astype("float16")).reshape(len(weight), -1)[:, : weight.shape[1]]


def oracle(name, quantization=None):
    """transformers in float32, holding the weights as the format decodes them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if quantization and parameter.ndim > 1 and not is_router(name):
            weight = parameter.data.numpy().reshape(-1, parameter.shape[-1])
            if "layers" not in name:
                weight[...] = in_eight_bits(weight)
            else:
                weight[...] = mlc_encoded("q4f16_0", weight.T).matrix.T
    return model


def traced(path, quantization=None, prefers_fp16=False, is_long=False):
    checkpoint = find(path)
    tracer = ModelTracer(checkpoint, quantization and quantization_named(quantization))
    return tracer, tracer.trace(architecture(checkpoint.config), prefers_fp16, is_long)


def interpreted(path, ids, quantization=None, prefers_fp16=False, is_long=False):
    """The logits by the reference interpreter, which spares a test the C compiler's seconds."""
    tracer, program = traced(path, quantization, prefers_fp16, is_long)
    steps = np.arange(len(ids), dtype=np.int32)
    pages = np.arange(-(-len(ids) // PAGE), dtype=np.int32)
    given = {"tokens": np.int32(ids), "positions": steps, "wanted": steps, "sampled": steps}
    given |= {"sequences": 0 * steps, "pages": steps // PAGE, "table": pages[None]}
    given |= {"offsets": np.int32([0, len(ids)]), "slots": np.int32([0])}

    def argument(i, parameter):
        if i in tracer.states:
            return np.zeros([len(pages), *(x.offset for x in parameter.shape[1:])], parameter.dtype)
        return (
            np.asarray(tracer.bind[i]) if i in tracer.bind else given[parameter.name.split(".")[-1]]
        )

    return fw.evaluate(program, *(argument(*x) for x in enumerate(program.parameters)))[0]


def error(path, model, **options):
    """The relative distance between the interpreter's logits and transformers'."""
    want, got = logits(model, IDS[:12]), interpreted(path, IDS[:12], **options)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def check(path, reference, target, quantization=None, more_launches=0):
    """Prefill and decode give the reference's logits, in a few launches for each layer."""
    ids, want = IDS[:40], logits(reference, IDS[:40])
    if target == "interpreted":
        assert divergence(want, interpreted(path, ids, quantization)) < 2e-4
        return
    model = fw.load_model(path, quantization=quantization, target=target, activations="float")
    for length in (1, 5, 40):
        got = model.logits(ids[:length])
        assert (got.dtype, got.shape) == (np.float32, want[:length].shape)
        assert divergence(want[:length], got) < 2e-4
    assert divergence(want[37:], decoded_logits(model, ids, 37)) < 2e-4
    assert divergence(want[[3, 21, 10]], batched_logits(model, ids, [3, 21, 10])) < 2e-4
    # The norms of heads, and a router, are a launch each.
    launches = (
        5 + more_launches + (reference.config.model_type in ("qwen3", "mixtral", "granitemoe"))
    )
    assert model.explain().launches <= launches * reference.config.num_hidden_layers + 2


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def divergence(want, got):
    """The mean KL divergence of `got` from `want`."""
    p, q = (torch.from_numpy(np.asarray(x, np.float64)).log_softmax(-1) for x in (want, got))
    return float((p.exp() * (p - q)).sum(-1).mean())


def decoded_logits(model, ids, start):
    """The logits after each token from `start` on, one decode step at a time."""
    state = Batch(model._forward.compiled, 1, len(ids))
    state.prefill(0, ids[:start])
    return np.concatenate([state.decode({0: token}) for token in ids[start:]])


def batched_logits(model, ids, places):
    """The logits after the tokens at `places`, from one decode step with a cache row for each."""
    state = Batch(model._executable, len(places), len(ids))
    for row, place in enumerate(places):
        state.prefill(row, ids[:place])
    return state.decode(dict(enumerate(ids[x] for x in places)))
