"""The GGUF keys and tensors of some published models, for files with random weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.checkpoints.checkpoint import Shape


class ModelShape(NamedTuple):
    architecture: str
    vocabulary: int
    is_tied: bool
    keys: Mapping[str, Any]
    """Below the architecture's name."""
    layers: Sequence[Mapping[str, Shape]]


def _keys(width: int, hidden: int, heads: int, kv_heads: int, size: int) -> dict[str, Any]:
    return {
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }


def _attention(width: int, heads: int, kv_heads: int, size: int) -> dict[str, Shape]:
    keys = dict.fromkeys(["attn_k.weight", "attn_v.weight"], (kv_heads * size, width))
    return keys | {
        "attn_q.weight": (heads * size, width),
        "attn_output.weight": (width, heads * size),
    }


def _mlp(width: int, hidden: int) -> dict[str, Shape]:
    inputs = dict.fromkeys(["ffn_gate.weight", "ffn_up.weight"], (hidden, width))
    return inputs | {"ffn_down.weight": (width, hidden)}


def _norms(size: int, names: str) -> dict[str, Shape]:
    return {f"{name}_norm.weight": (size,) for name in names.split()}


def _llama() -> ModelShape:
    layer = _norms(4096, "attn ffn") | _attention(4096, 32, 8, 128) | _mlp(4096, 14336)
    return ModelShape("llama", 128256, False, _keys(4096, 14336, 32, 8, 128), [layer] * 32)


def _gemma() -> ModelShape:
    layer = _norms(1152, "attn post_attention ffn post_ffw") | _norms(256, "attn_q attn_k")
    layer |= _attention(1152, 4, 1, 256) | _mlp(1152, 6912)
    keys = _keys(1152, 6912, 4, 1, 256) | {"attention.sliding_window": 512}
    return ModelShape("gemma3", 262144, True, keys, [layer] * 26)


def _qwen() -> ModelShape:
    common = _norms(1024, "attn post_attention") | _mlp(1024, 3584)
    full = common | _attention(1024, 8, 2, 256) | _norms(256, "attn_q attn_k")
    full["attn_q.weight"] = 4096, 1024  # With its gate.
    linear = common | {
        "attn_qkv.weight": (6144, 1024),
        "attn_gate.weight": (2048, 1024),
        **dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight"], (16, 1024)),
        "ssm_conv1d.weight": (6144, 4),
        **dict.fromkeys(["ssm_a", "ssm_dt.bias"], (16,)),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (1024, 2048),
    }
    keys = _keys(1024, 3584, 8, 2, 256) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
    }
    return ModelShape("qwen35", 248320, True, keys, [linear, linear, linear, full] * 6)


SHAPES = {"llama-3-8b": _llama(), "gemma-3-1b": _gemma(), "qwen3.5-0.8b": _qwen()}
