"""The settings that every network has, RoPE's frequencies among them."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from fusewright.checkpoints.config import LARGEST_HEAD, LARGEST_NUMBER, MOST_LAYERS, Settings
from fusewright.ir.dtypes import Array
from fusewright.ir.index import LARGEST_SIZE
from fusewright.models.step import Step
from fusewright.tensor.core import Tensor

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")


class Transformer:
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    """What transformers assumes of a config.json that does not say."""

    def __init__(self, config: Settings):
        self.vocabulary = config.count("vocab_size")
        self.width, self.hidden = config.count("hidden_size"), config.count("intermediate_size")
        self.layers = config.count("num_hidden_layers", most=MOST_LAYERS)
        self.heads = config.count("num_attention_heads")
        self.head_size = config.count("head_dim", self.width // self.heads, most=LARGEST_HEAD)
        self.divisible = {"num_attention_heads": self.heads, "intermediate_size": self.hidden}
        """The settings that count what ranks share."""
        self.longest = config.count("max_position_embeddings", 2048)
        self.tied = config.flag("tie_word_embeddings")
        config.refuse("is_causal", True)
        with np.errstate(all="ignore"):
            self.frequencies = _frequencies(config, self.head_size)
        if not (abs(self.frequencies) < LARGEST_NUMBER / LARGEST_SIZE).all():
            raise config.error("rope_theta", "and RoPE's scaling give angles that are not finite")

    def __call__(self, step: Step) -> Tensor:
        """The logits of the wanted tokens."""
        raise NotImplementedError


def _frequencies(config: Settings, head_size: int) -> Array:
    theta = config.number("rope_theta", config.number("rotary_emb_base", 10000))
    share = config.number("partial_rotary_factor", config.number("rotary_pct", 1))
    sections = [config.section(name) for name in _ROPE_SECTIONS]
    for rope in sections:
        theta, share = rope.number("rope_theta", theta), rope.number("partial_rotary_factor", share)
    turned = int(head_size * share + 1e-6)
    if turned % 2 or not 0 < turned <= head_size:
        problem = f"must leave RoPE an even number of values, but leaves {turned}"
        raise config.error("head_dim", problem)
    if theta <= 0:
        raise config.error("rope_theta", "must be above 0")
    frequencies = theta ** -(np.arange(0, turned, 2) / turned)
    frequencies /= config.listed("rope_divisors", float, [1.0] * (turned // 2), turned // 2)
    kinds = ["default", "linear", "llama3"]
    for rope in sections:
        kind = rope.choice("rope_type", kinds, rope.choice("type", kinds, "default"))
        if kind != "default":
            return _stretched(frequencies, rope, kind)
    return np.asarray(frequencies)


def _stretched(frequencies: Array, rope: Settings, kind: str) -> Array:
    """Llama 3 leaves alone what turns many times in the length that it was first trained on."""
    slowed = frequencies / (rope.number("factor") or 1)
    if kind == "linear":
        return slowed
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    kept = np.clip((turns - few) / max(many - few, 1e-30), 0, 1)
    return np.asarray(kept * frequencies + (1 - kept) * slowed)
