"""The decoder that most families are: an embedding, layers of residual branches, and a head."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from fusewright.checkpoints.config import MAX_LAYERS, Settings
from fusewright.concurrency import cached_property
from fusewright.models.context import ForwardContext
from fusewright.models.layers import Activation, Attention, Mlp, RmsNorm, Rope
from fusewright.models.layers.activations import soft_capped
from fusewright.models.layers.linear import embed, head, residual
from fusewright.models.network import Network
from fusewright.tensor.core import Tensor

T = TypeVar("T")

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
INDEXED = "indexed_attention"
_OLDER_KINDS = {"mamba": LINEAR, "attention": FULL}
_OLDER_KINDS |= dict.fromkeys(["deepseek_sparse_attention", "qwen_sparse_attention"], INDEXED)


class Layer(Protocol):
    @property
    def sharded_sizes(self) -> Mapping[str, int]: ...

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor: ...


class Branch(NamedTuple):
    """What is added to the residual. The names are those of modules in a layer."""

    layer: Layer
    name: str
    norm_before: str | None
    norm_after: str | None = None


class HeadLayout(NamedTuple):
    """The modules of a multi-token head (`multi_token.py`)."""

    token_norm: str
    state_norm: str
    projection: str
    layers: Mapping[str, Sequence[Branch]]
    final_norm: str

    @staticmethod
    def after_layers(count: int, branches: Sequence[Branch]) -> HeadLayout:
        """As DeepSeek stores it, and GGUF does for every family."""
        layer = f"model.layers.{count}"
        norms = f"{layer}.enorm", f"{layer}.hnorm"
        return HeadLayout(
            *norms, f"{layer}.eh_proj", {layer: branches}, f"{layer}.shared_head.norm"
        )


class Decoder(Network):
    """Its defaults are Llama's equations. A family overrides the parts in which it differs."""

    can_split = True
    embedding, final_norm = "model.embed_tokens", "model.norm"
    embedding_gain = residual_gain = logit_divisor = 1.0
    logit_cap = 0.0
    epsilon_name, norm_offset = "rms_norm_eps", 0.0
    activation_name = "hidden_act"
    rope_may_be_partial = False
    has_settings_by_layer = False

    def __init__(self, config: Settings):
        super().__init__(config)
        if not self.has_settings_by_layer:
            config.refuse("per_layer_config", {})
        self.tied = config.flag("tie_word_embeddings")
        self.norm = RmsNorm(config.number(self.epsilon_name, 1e-6), self.norm_offset)
        self.layers = [self.branches(i) for i in range(self.layer_count)]
        for layer in (branch.layer for branches in self.layers for branch in branches):
            for name, size in layer.sharded_sizes.items():
                self.sharded_sizes[name] = math.gcd(self.sharded_sizes.get(name, 0), size)
            rope = getattr(layer, "rope", None)
            self.short_length = self.short_length or (rope and rope.short_length)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        x = embed(ctx, self.embedding, self.vocabulary, self.hidden_size, self.embedding_gain)
        for i, branches in enumerate(self.layers):
            for branch in branches:
                x = self.added(ctx, x, branch, f"model.layers.{i}")
        if ctx.has_head:
            ctx.states.append(self.norm(ctx, x, self.final_norm)[:, None], ctx.hidden_dtype)
        return self.logits(ctx, self.norm(ctx, ctx.select_for_logits(x), self.final_norm))

    def added(self, ctx: ForwardContext, x: Tensor, branch: Branch, layer: str) -> Tensor:
        """[tokens, hidden], with one more branch added."""
        h = self.norm(ctx, x, f"{layer}.{branch.norm_before}") if branch.norm_before else x
        y = branch.layer(ctx, h, f"{layer}.{branch.name}")
        if not branch.norm_after:
            ctx.uses.added(y, x, self.residual_gain)
            return residual(ctx, x, y * self.residual_gain)
        return ctx.kept(x + self.norm(ctx, ctx.ranks.all_reduce(y), f"{layer}.{branch.norm_after}"))

    def logits(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        y = head(ctx, x, "lm_head", self.vocabulary, self.embedding if self.tied else "")
        return soft_capped(y / self.logit_divisor, self.logit_cap)

    def branches(self, i: int) -> Sequence[Branch]:
        """Those of layer `i`."""
        return [
            Branch(self.attention(i), "self_attn", "input_layernorm"),
            Branch(self.mlp(i), "mlp", "post_attention_layernorm"),
        ]

    def head_layouts(self) -> Sequence[HeadLayout]:
        """The ways in which the family's checkpoints may hold a multi-token head."""
        return ()

    def attention(self, i: int) -> Layer:
        return self.plain_attention

    def mlp(self, i: int) -> Layer:
        return self.plain_mlp

    @cached_property
    def layer_count(self) -> int:
        return self.config.count("num_hidden_layers", limit=MAX_LAYERS)

    @cached_property
    def plain_attention(self) -> Attention:
        attention = Attention.read(self.config)
        return attention._replace(
            rope=Rope.read(self.config, attention.size, self.rope_may_be_partial)
        )

    @cached_property
    def plain_mlp(self) -> Mlp:
        return Mlp(self.config.count("intermediate_size"), self.activation)

    @cached_property
    def activation(self) -> Activation:
        return Activation.read(self.config, self.activation_name, "silu")

    def layer_kinds(
        self, implied: Sequence[str], supported: Sequence[str], name: str = "layer_types"
    ) -> list[str]:
        """The setting that gives each layer's kind, or else `implied`."""
        given = self.config.listed(name, str, [*implied], self.layer_count)
        kinds = [_OLDER_KINDS.get(x, x) for x in given]
        if other := next((x for x in kinds if x not in supported), None):
            raise self.config.error(name, f"holds {other[:200]!r}, which is not supported")
        return kinds

    def periodic(self, period: int, usual: str, last: str = FULL) -> list[str]:
        """Kinds of layer, in runs of `period` that each end with `last`."""
        return [usual if (i + 1) % period else last for i in range(self.layer_count)]

    def window(self, kind: str) -> int | None:
        return self.config.count("sliding_window") if kind == SLIDING else None

    def parts(self, kind: type[T]) -> list[T | None]:
        """For each layer, its first part of a kind such as `Attention` or `Router`, if any."""
        return [_first(kind, tuple(branches)) for branches in self.layers]

    def part(self, kind: type[T]) -> T | None:
        """The first of those."""
        return next(filter(None, self.parts(kind)), None)


def _first(kind: type[T], part: object) -> T | None:
    if isinstance(part, kind):
        return part
    inner = (_first(kind, x) for x in part) if isinstance(part, tuple) else ()
    return next(filter(None, inner), None)
