"""Llama."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.ir.dtypes import F32, DType
from fusewright.models.config import Settings
from fusewright.tensor.arrange import arange, concat, materialize, repeat, split
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import cos, rsqrt, silu, sin, where
from fusewright.tensor.reductions import matmul, softmax

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Llama:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    longest: int
    epsilon: float
    theta: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Settings) -> Llama:
        config.choice("hidden_act", ["silu", "swish"], "silu")
        config.refuse("partial_rotary_factor", 1)
        theta = config.number("rope_theta", 10000)
        for rope in map(config.section, ("rope_scaling", "rope_parameters")):
            rope.choice("rope_type", ["default"], rope.choice("type", ["default"], "default"))
            rope.refuse("partial_rotary_factor", 1)
            theta = rope.number("rope_theta", theta)
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        key_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", width // heads)
        if heads % key_heads:
            raise config.error("num_key_value_heads", "must divide num_attention_heads")
        if head_size % 2:
            raise config.error("head_dim", f"must be even, but is {head_size}")
        return cls(
            vocabulary=config.count("vocab_size"),
            width=width,
            hidden=config.count("intermediate_size"),
            layers=config.count("num_hidden_layers"),
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            longest=config.count("max_position_embeddings", 2048),
            epsilon=config.number("rms_norm_eps", 1e-6),
            theta=theta,
            tied=config.flag("tie_word_embeddings"),
            attention_bias=config.flag("attention_bias"),
            mlp_bias=config.flag("mlp_bias"),
        )

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """What the checkpoint must hold. A matrix is [outputs, inputs]."""
        width, queries, keys = (
            self.width,
            *(n * self.head_size for n in (self.heads, self.key_heads)),
        )
        linears = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (self.hidden, width),
            "mlp.up_proj": (self.hidden, width),
            "mlp.down_proj": (width, self.hidden),
        }
        for name in [EMBEDDING] if self.tied else [EMBEDDING, HEAD]:
            yield f"{name}.weight", (self.vocabulary, width)
        yield "model.norm.weight", (width,)
        for layer in (f"model.layers.{i}" for i in range(self.layers)):
            yield f"{layer}.input_layernorm.weight", (width,)
            yield f"{layer}.post_attention_layernorm.weight", (width,)
            for name, shape in linears.items():
                yield f"{layer}.{name}.weight", shape
                if self.mlp_bias if name.startswith("mlp") else self.attention_bias:
                    yield f"{layer}.{name}.bias", shape[:1]

    def forward(
        self,
        weights: Mapping[str, Tensor],
        inputs: DType,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        cache: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of the `wanted` rows, and each layer's keys and values with these added.

        Matmuls take their inputs as `inputs`. All else is f32, the residual stream above all.
        """

        def linear(x: Tensor, name: str) -> Tensor:
            y = matmul(x.astype(inputs), weights[f"{name}.weight"].T, dtype=F32)
            return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y

        def norm(x: Tensor, name: str) -> Tensor:
            scale = rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)
            return x * scale * weights[f"{name}.weight"]

        def heads(x: Tensor) -> Tensor:
            return x.reshape(x.shape[0], x.shape[1] // self.head_size, self.head_size).swapaxes(
                0, 1
            )

        def rotate(x: Tensor) -> Tensor:
            a, b = split(x, 2, axis=-1)
            return concat([a * cosine - b * sine, b * cosine + a * sine], axis=-1)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = (repeat(x, self.heads // self.key_heads, axis=0) for x in (k, v))
            scores = matmul(q.astype(k.dtype), k.mT, dtype=F32) / math.sqrt(self.head_size)
            visible = arange(k.shape[1]) <= positions[:, None]
            mixed = matmul(softmax(where(visible, scores, -math.inf)).astype(v.dtype), v, dtype=F32)
            return mixed.swapaxes(0, 1).reshape(q.shape[1], self.heads * self.head_size)

        exponents = np.arange(0, self.head_size, 2) / self.head_size
        angles = positions[:, None].astype(F32) * (self.theta**-exponents).astype(F32)
        # In memory, these make every layer's kernels the same.
        cosine, sine = materialize(cos(angles)), materialize(sin(angles))
        x = materialize(weights[f"{EMBEDDING}.weight"][tokens].astype(F32))
        filled = []
        for i in range(self.layers):
            layer = f"model.layers.{i}"
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (heads(linear(h, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
            keys = cache[2 * i].at[:, positions].set(rotate(k))
            values = cache[2 * i + 1].at[:, positions].set(v)
            filled += [keys, values]
            x = x + linear(attend(rotate(q), keys, values), f"{layer}.self_attn.o_proj")
            h = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
            x = x + linear(silu(gate) * up, f"{layer}.mlp.down_proj")
        return linear(norm(x[wanted], "model.norm"), EMBEDDING if self.tied else HEAD), filled
