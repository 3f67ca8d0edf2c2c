"""Small Llama checkpoints with random weights, and transformers as their oracle."""

import numpy as np
import torch
import transformers
from support import encoded, unpacked
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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


def save(folder, dtype=torch.float16, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**SHAPE, **settings}))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def oracle(name, quantization=None):
    """transformers in float32, holding the weights as the format decodes them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        if quantization and parameter.ndim == 2:
            weight = parameter.data.numpy()
            weight[...] = unpacked(*encoded(weight.T))[: weight.shape[1]].T
    return model


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def divergence(want, got):
    """The mean KL divergence of `got` from `want`."""
    p, q = (torch.from_numpy(np.asarray(x, np.float64)).log_softmax(-1) for x in (want, got))
    return float((p.exp() * (p - q)).sum(-1).mean())


def decoded_logits(model, ids, start):
    """The logits after each token from `start` on, one decode step at a time."""
    with model._lane() as state:
        state.prefill(0, ids[:start])
        return np.array([state.decode({0: token}).logits[0].tolist() for token in ids[start:]])
