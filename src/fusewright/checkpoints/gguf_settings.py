"""From a GGUF file's keys to the settings that its model has in transformers."""

from __future__ import annotations

from typing import Any

from fusewright.checkpoints.config import MAX_HEAD_SIZE, ORIGINAL_LENGTH, Settings
from fusewright.checkpoints.gguf_dialect import KEYS, GgufDialect, GgufHeader

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        attention.clamp_kqv attention.max_alibi_bias attention.sliding_window
        attention.shared_kv_layers attention.temperature_scale attention.indexer.top_k
        attention.rope_pattern attn_logit_softcapping final_logit_softcapping
        router_logit_softcapping expert_shared_count expert_shared_feed_forward_length
        expert_gating_func swiglu_clamp_exp swiglu_clamp_shexp
        rope.scaling.yarn_log_multiplier rope.scaling.alpha
        """.split(),
        (0,),
    ),
    "attention.causal": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
}
"""Keys that change results. Unless a family reads one, it must have one of these values."""
_BIASED = {"attention_bias": "attn_(q|k|v|qkv|output)", "mlp_bias": "ffn_(gate|up|down)"}
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}


def transformers_config(own: GgufHeader, model_type: str, dialect: GgufDialect) -> Settings:
    keys = KEYS | dict(dialect.keys)
    own.read |= {*keys.values()}
    values = {name: own.values[key] for name, key in keys.items() if key in own.values}
    heads = own.count("attention.head_count")
    size = own.count("attention.key_length", own.count("embedding_length") // heads, MAX_HEAD_SIZE)
    own.number(keys["rms_norm_eps"])
    # Where layers differ, these are lists. A shape that differs from the first is refused later.
    if isinstance(values.get("num_key_value_heads"), list):
        has_keys = any(own.layers_with("attn_k"))
        values["num_key_value_heads"] = own.outputs("attn_k") // size if has_keys else heads
    if isinstance(values.get("intermediate_size"), list):
        has_mlp = any(own.layers_with("ffn_up"))
        values["intermediate_size"] = own.outputs("ffn_up") if has_mlp else None
    values |= {name: own.has_tensor(rf"{roles}\.bias") for name, roles in _BIASED.items()}
    values |= {
        "model_type": model_type,
        "num_hidden_layers": own.layers,
        "head_dim": size,
        "num_key_value_heads": values.get("num_key_value_heads", heads),
        "vocab_size": (*own.shapes["token_embd.weight"], 0)[0],
        "tie_word_embeddings": "output.weight" not in own.shapes,
        "rope_theta": own.number("rope.freq_base", 10000),
        "partial_rotary_factor": (rotated := own.count("rope.dimension_count", size)) / size,
        "rope_scaling": (scaling := _rope_scaling(own)),
        ORIGINAL_LENGTH: scaling[ORIGINAL_LENGTH],
    }
    if "rope_freqs.weight" in own.shapes:
        values["rope_divisors"] = own.vector("rope_freqs.weight", min(rotated, size) // 2)
    values |= dialect.settings(own, values)
    for key, neutral in (_NEUTRAL | {"attention.value_length": (size,)}).items():
        if key not in own.read and own.values.get(key) not in (None, *neutral):
            raise own.error(key, "is not supported")
    keys |= dict.fromkeys(["rope_theta", "rotary_emb_base"], "rope.freq_base")
    keys |= dict.fromkeys(["partial_rotary_factor", "rotary_pct"], "rope.dimension_count")
    names = {name: own.prefix + key for name, key in keys.items()}
    return Settings(values, own.path, names=names | {"rope_divisors": "rope_freqs.weight"})


def _rope_scaling(own: GgufHeader) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear."""
    kind = own.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 1)) or 1
    original = own.count("rope.scaling.original_context_length", own.count("context_length", 2048))
    found: dict[str, Any] = {"rope_type": "default", ORIGINAL_LENGTH: original}
    if "rope_factors_long.weight" in own.shapes or kind == "longrope":
        pairs = own.count("rope.dimension_count", limit=MAX_HEAD_SIZE) // 2
        found |= {
            f"{x}_factor": own.vector(f"rope_factors_{x}.weight", pairs) for x in ("long", "short")
        }
        gain = own.number("rope.scaling.attn_factor", 1)
        return found | {"rope_type": "longrope", "attention_factor": gain}
    if kind == "yarn":
        given = {x: f"rope.scaling.yarn_{key}" for x, key in _YARN.items()}
        found |= {x: own.number(key) for x, key in given.items() if own.has(key)}
        found["truncate"] = own.flag("rope.scaling.yarn_truncate", True)
    return found if kind == "none" else found | {"rope_type": kind, "factor": factor}
