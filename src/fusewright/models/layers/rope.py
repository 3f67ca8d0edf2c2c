"""Rotary position embeddings (RoPE), and the ways of stretching them to longer contexts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fusewright.checkpoints.config import MAX_NUMBER, ORIGINAL_LENGTH, Settings
from fusewright.ir.dtypes import F32, Array
from fusewright.ir.index import LARGEST_SIZE
from fusewright.models.context import ForwardContext
from fusewright.tensor.arrange import concat, materialize, split
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import cos, sin

_UNSCALED = ["default", "mrope", "dynamic"]
"""For text, multimodal RoPE's three positions are one. Dynamic scaling starts only past
max_position_embeddings, where no sequence here may go."""
_KINDS = [*_UNSCALED, "linear", "llama3", "yarn", "longrope", "proportional"]


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array
    """The angle per position, for each pair of values."""
    gain: float = 1
    """It multiplies the rotated values."""
    is_interleaved: bool = False
    """Whether neighbours pair up. Otherwise value i pairs with value i + len(frequencies)."""
    long_frequencies: Array | None = None
    """LongRoPE takes these if sequences may be longer than `short_length`."""
    short_length: int | None = None
    settings: Settings | None = None
    """Its section of the config, with `rope_theta` and the original length filled in."""

    @staticmethod
    def read(
        config: Settings, size: int, may_be_partial: bool = True, own: Settings | None = None
    ) -> Rope:
        """For heads of `size`. `own` is its section, if that is not the usual one."""
        rope = rope_section(config) if own is None else own
        theta = rope.number("rope_theta", config.number("rope_theta", 10000))
        with np.errstate(all="ignore"):
            found = _scaled(config, rope, size, may_be_partial, theta)
        for each in found.frequencies, found.long_frequencies:
            if each is not None and not (abs(each) < MAX_NUMBER / LARGEST_SIZE).all():
                problem = "and RoPE's scaling give angles that are not finite"
                raise config.error("rope_theta", problem)
        lengths = (x.values.get(ORIGINAL_LENGTH) for x in (config, rope))
        original = next(filter(None, lengths), config.count("max_position_embeddings", 2048))
        filled = rope.with_values({"rope_theta": theta, ORIGINAL_LENGTH: original})
        return replace(found, settings=filled)

    def interleaved(self, is_interleaved: bool = True) -> Rope:
        return replace(self, is_interleaved=is_interleaved)

    def __call__(self, ctx: ForwardContext, x: Tensor, lag: int = 0) -> Tensor:
        """Rotates the first values of each head in [tokens, heads, size]. Others pass unchanged.

        The result has all first members of pairs, and then all second ones. That order is the
        same for queries and keys, so their products do not see it. With a `lag`, each token is
        taken to stand so many positions earlier.
        """
        cosine, sine = self.tables(ctx, lag)
        half = len(self.frequencies)
        a, b, rest = split(x, [half, 2 * half], axis=-1)
        if self.is_interleaved:
            a, b = x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]
        y = concat([a * cosine - b * sine, b * cosine + a * sine, rest], axis=-1)
        return ctx.ranges.derive(y, lambda bound: bound * max(self.gain, 1), x)

    def tables(self, ctx: ForwardContext, lag: int = 0) -> tuple[Tensor, Tensor]:
        """The cosines and the sines, as [tokens, 1, pairs]."""
        return ctx.shared((self, lag), lambda: self._tables(ctx, ctx.positions - lag))

    def _tables(self, ctx: ForwardContext, positions: Tensor) -> tuple[Tensor, Tensor]:
        long = self.long_frequencies
        frequencies = long if ctx.is_long and long is not None else self.frequencies
        angles = positions[..., None, None].astype(F32) * frequencies.astype(F32)
        return materialize(cos(angles) * self.gain), materialize(sin(angles) * self.gain)


def rope_section(config: Settings) -> Settings:
    """As in transformers, `rope_scaling` wins over `rope_parameters`, and they are not merged."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    rope = older if older.values else newer
    for name, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.error(name[:200], "is not supported: all layers must have the same RoPE")
    for name, default in ("rope_theta", 10000), ("partial_rotary_factor", 1):
        if newer.number(name, value := rope.number(name, config.number(name, default))) != value:
            problem = f"takes the place of rope_parameters, and has another {name}"
            raise config.error("rope_scaling", problem, "move its entries into rope_parameters")
    return rope


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 0.1 * strength * math.log(factor) + 1 if factor > 1 else 1


def kind_of(rope: Settings) -> str:
    return rope.choice("rope_type" if rope.has("rope_type") else "type", _KINDS, "default")


def _scaled(
    config: Settings, rope: Settings, size: int, may_be_partial: bool, theta: float
) -> Rope:
    kind = kind_of(rope)
    part = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    rotated = size if kind == "proportional" else int(size * part + 1e-6)
    if rotated % 2 or not 0 < rotated <= size:
        problem = f"must leave RoPE an even number of values, but leaves {rotated}"
        raise config.error("head_dim", problem)
    if rotated != size and not may_be_partial:
        raise config.error("partial_rotary_factor", "is not supported")
    if theta <= 0:
        raise config.error("rope_theta", "must be above 0")
    pairs = np.arange(rotated // 2)
    plain = theta ** -(2 * pairs / rotated) / config.numbers("rope_divisors", len(pairs), 1)
    if kind in _UNSCALED:
        return Rope(plain)
    if kind == "linear":
        return Rope(plain / (rope.number("factor") or 1))
    if kind == "proportional":  # The slowest pairs stand still, and the others keep their speeds.
        return Rope(plain * (pairs < part * size // 2) / (rope.number("factor", 1) or 1))
    longest = config.count("max_position_embeddings", 2048)
    original = config.count(ORIGINAL_LENGTH, rope.count(ORIGINAL_LENGTH, longest))
    if kind == "llama3":
        return Rope(_llama3(plain, rope, original))
    factor = rope.number("factor", longest / original) or 1
    if kind == "yarn":
        if "factor" not in rope.values:
            raise rope.error("factor", "is missing")
        return _yarn(plain, rope, factor, original, theta)
    short, long = (plain / rope.numbers(f"{x}_factor", len(pairs)) for x in ("short", "long"))
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return Rope(short, rope.number("attention_factor", gain), False, long, original)


def _llama3(frequencies: Array, rope: Settings, original_length: int) -> Array:
    """Llama 3's scaling, which slows only the pairs that turn few times in the original context.

    A pair that turns more than `high_freq_factor` times is kept, one that turns fewer than
    `low_freq_factor` times is slowed by `factor`, and those between are blended.
    """
    slowed = frequencies / (rope.number("factor") or 1)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * original_length / (2 * math.pi)
    kept = np.clip((turns - few) / max(many - few, 1e-30), 0, 1)
    return np.asarray(kept * frequencies + (1 - kept) * slowed)


def _yarn(plain: Array, rope: Settings, factor: float, original_length: int, theta: float) -> Rope:
    """YaRN blends as Llama 3 does, but linearly in a pair's number, and it sharpens the scores.

    With 64 pairs, a base of 10,000 and 4,096 positions, pair 20 turns `beta_fast` = 32 times and
    pair 46 `beta_slow` = 1 time. Those before 20 are kept, and those after 46 are slowed.
    """
    turns = np.array([rope.number("beta_fast", 0) or 32, rope.number("beta_slow", 0) or 1])
    low, high = len(plain) * np.log(original_length / (2 * math.pi * turns)) / np.log(theta)
    if rope.flag("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    own, overall = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    gain = yarn_gain(factor)
    if own and overall:
        gain = yarn_gain(factor, own) / yarn_gain(factor, overall)
    return Rope(plain * (1 - slowed + slowed / factor), rope.number("attention_factor", gain))
