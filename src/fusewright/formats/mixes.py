"""llama.cpp's types of file, such as Q4_K_M, which give some matrices more bits than the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from fusewright.errors import Error, unknown
from fusewright.formats.define import BUILT_IN, REGISTRY, Format, format_named

_KINDS = {
    "v": r"\b(attn_(v|qkv|qkv_gate|kv_b)|(v|qkv|kv_b)_proj|query_key_value|in_proj_qkv)\.",
    "k": r"\b(attn_k|k_proj)\.",
    "output": r"\b(attn_output|o_proj|(self_attn\.out_proj|attention\.dense))\.",
    "down": r"\b(ffn_down\w*|down_proj|w2|output_linear|dense_4h_to_h)\b",
}
"""The matrices that a mix treats specially, under GGUF's names and transformers'."""
_LAYER = re.compile(r"\b(?:blk|layers|h)\.(\d+)\.")
_FOR_OTHER_WIDTHS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1"}
_FOR_OTHER_WIDTHS |= {"Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
"""What takes a type's place if its blocks of 256 do not divide a matrix's inputs."""


class Outline(NamedTuple):
    """What a mix needs to know of a model."""

    layers: int
    experts: int
    heads_per_kv_head: int
    is_calibrated: bool = False


class Mix(NamedTuple):
    name: str
    base: str
    upgrades: Mapping[str, str] = {}
    """By kind of matrix, rules such as "often:Q6_K". The first whose condition holds counts."""

    def formats(self, width: int) -> list[Format]:
        """Those that most weights may get, in a model of this hidden size."""
        own, other = _with_other_widths(self.base)
        return [own, other] if width % (own.values_per_block or 1) else [own]

    def format_for(self, name: str, inputs: int, is_head: bool, model: Outline) -> Format | None:
        """None if no block divides the inputs. An embedding that is tied counts as the head."""
        for_head = "Q8_0" if self.base == "Q8_0" else "Q6_K"
        chosen = for_head if is_head else self._for_layers(name, model)
        formats = _with_other_widths(chosen)
        return next((x for x in formats if not inputs % (x.values_per_block or 1)), None)

    def _for_layers(self, name: str, model: Outline) -> str:
        kind = next((kind for kind, x in _KINDS.items() if re.search(x, name)), "")
        i, count = int(found[1]) if (found := _LAYER.search(name)) else 0, model.layers
        if model.experts == 8 and kind in ("k", "v"):  # They are small beside the experts.
            return "Q8_0"
        if model.experts == 8 and kind == "output" and self.name in _WIDER_BESIDE_EXPERTS:
            return "Q5_K"
        holds = {
            "always": True,
            "often": i < count // 8 or i >= 7 * count // 8 or (i - count // 8) % 3 == 2,
            "first_2": i < 2,
            "first_4": i < 4,
            "first_8th": i < count // 8,
            "first_16th": i < count // 16,
            "uncalibrated_8th": i < count // 8 and not model.is_calibrated,
            "with_gqa": model.heads_per_kv_head >= 4,
        }
        rules = (x.split(":") for x in self.upgrades.get(kind, "").split())
        return next((chosen for condition, chosen in rules if holds[condition]), self.base)


def _with_other_widths(name: str) -> list[Format]:
    return [format_named(x) for x in (name, _FOR_OTHER_WIDTHS.get(name, name))]


_WIDER_BESIDE_EXPERTS = "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS".split()
_NONLINEAR = {"v": "with_gqa:Q5_K", "down": "uncalibrated_8th:Q5_K"}
_UPGRADES = {
    "Q2_K": {"v": "with_gqa:Q4_K always:Q3_K", "output": "always:Q3_K", "down": "always:Q3_K"},
    "Q3_K_S": {},
    "Q3_K_M": {
        "v": "first_2:Q5_K always:Q4_K",
        "output": "always:Q4_K",
        "down": "first_16th:Q5_K always:Q4_K",
    },
    "Q3_K_L": dict.fromkeys(["v", "output", "down"], "always:Q5_K"),
    "IQ4_XS": _NONLINEAR,
    "IQ4_NL": _NONLINEAR,
    "Q4_0": {},
    "Q4_1": {},
    "Q4_K_S": {"v": "first_4:Q5_K", "down": "first_8th:Q5_K"},
    "Q4_K_M": dict.fromkeys(["v", "down"], "often:Q6_K"),
    "Q5_0": {},
    "Q5_1": {},
    "Q5_K_S": {},
    "Q5_K_M": dict.fromkeys(["v", "down"], "often:Q6_K"),
    "Q6_K": {},
    "Q8_0": {},
}
MIXES = {x: Mix(x, re.sub("_[SML]$", "", x), upgrades) for x, upgrades in _UPGRADES.items()}
MIXES |= {x: MIXES[f"{x}_M"] for x in ("Q3_K", "Q4_K", "Q5_K")}


Quantization: TypeAlias = Format | Mix


def quantization_named(name: str | Format) -> Quantization:
    """For a model that is quantized as it loads. Q4_0 and Q8_0 are formats, as is a user's own."""
    mix = mix_named(name)
    is_own = mix and REGISTRY.get(mix.name.lower()) is not BUILT_IN.get(mix.name.lower())
    if mix and mix.name not in ("Q4_0", "Q8_0") and not is_own:
        return mix
    try:
        return format_named(name)
    except Error:
        raise unknown("format", name, dict.fromkeys([*REGISTRY, *map(str.lower, MIXES)])) from None


def mix_named(name: object) -> Mix | None:
    return MIXES.get(name.strip().upper().replace("-", "_")) if isinstance(name, str) else None
