"""Tiny models of each family that can be written, and ways to write an `Output`."""

import string
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.writers.compressed_tensors import CompressedTensorsOutput
from tests.support import checkpoints, families
from tests.support.checkpoints import EXPERTS, GAINS, LLAMA_3
from tests.support.families import FULL, LINEAR, NEMOTRON
from tests.support.one_step import distance

PLAIN = {
    "llama-3": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {}),
    "granite": ("granite", GAINS),
    "granite-moe": ("granitemoe", GAINS | EXPERTS),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"layers_block_type": [LINEAR, "mlp", FULL]}),
    "neox": ("gpt_neox", {"tie_word_embeddings": True}),
}
"""The families that have no config in `families`."""
CHANGES = {
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": [FULL] * 4},
    "llama-4": {
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "layer_types": ["chunked_attention"] * 3 + [FULL],
        "moe_layers": [1, 3],
    },
    "nemotron-3": {"layers_block_type": [LINEAR, "moe", FULL, "moe"]},
}
"""llama.cpp leaves RoPE out of every fourth layer, and has no plain MLPs among experts."""
REFUSED = {
    "qwen3-moe-dense-layer": "mlp_only_layers",
    "gemma-3-scaled": "self_attn.scale is 0.0625, but would be 0.25",
    "gpt-oss-clamped": "activation.limit is 0.3, but would be 7",
    "llama-4-chunked": "self_attn.window is 12, but would be 8192",
    "deepseek-v3-no-query-latent": "rope.is_interleaved is False",
    "lfm2-biased": "conv.bias is True",
    "nemotron-3-latent": "has both plain MLPs and experts",
    **dict.fromkeys(["qwen4-moe", "deepseek-v4-short-groups"], "not converted"),
}
"""With what the error says."""
WRITTEN = [*PLAIN, *(x for x in families.FAMILIES if x not in (*REFUSED, "qwen4", "deepseek-v4"))]


def network(name, **changes):
    if name in PLAIN:
        kind, settings = PLAIN[name]
        return checkpoints.network(kind, vocab_size=64, **settings | changes)
    return families.network(name, **CHANGES.get(name, {}) | changes)


def save(folder, model, **options):
    """With a tokenizer that fits 64 ids, and leaves some for padding."""
    model.save_pretrained(folder, **options)
    letters = [*string.ascii_letters, "Ġ", "Ċ", "he", "Ġt"]
    merges = [("h", "e"), ("Ġ", "t")]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(letters)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write(output, path, format=None):
    """Rounds to nearest, and checks the size. Gives each quantized matrix as it decodes."""
    size = format and format.values_per_block
    chosen = (x for x in output.tensors if format and output.may_quantize(x))
    formats = {x: format for x in chosen if output.tensors[x].shape[-1] % size == 0}
    decoded, asked = {}, []

    @cache
    def program(shape, dtype):
        return fw.trace(both, fw.spec(shape, dtype))

    def both(values):
        parts = format.encode(values.mT)
        return *parts, format.decode(parts).mT

    def read(name):
        asked.append(name)
        values = np.asarray(output.tensors[name])
        if name in formats:
            values, decoded[name] = fw.evaluate(program(values.shape, values.dtype), values)
        return values

    output.write(path, formats, read)
    assert asked == [*output.tensors]
    files = [x for x in (path, *path.rglob("*")) if x.is_file()]
    assert sum(x.stat().st_size for x in files) == output.size(formats)
    return decoded


def compressed(folder, model, kind="W4A16"):
    """Saves the model as `floats` in the folder, and writes it as `packed`."""
    output = CompressedTensorsOutput(find(save(folder / "floats", model)), kind, True)
    return output, write(output, folder / "packed", output.format)


def packing_errors(folder, model, output, decoded):
    """How far transformers and fusewright are, on `packed`, from the floats that it stands for."""
    output.write(folder / "decoded", {}, lambda x: decoded.get(x, np.asarray(output.tensors[x])))
    (folder / "decoded/config.json").write_bytes((folder / "floats/config.json").read_bytes())
    ids = families.IDS[:12]
    want, got = (
        logits(type(model).from_pretrained(folder / x), ids) for x in ("decoded", "packed")
    )
    return distance(got, want), distance(checkpoints.interpreted(folder / "packed", ids), want)


def logits(model, ids):
    with torch.no_grad():
        return families.logits(model, ids)
