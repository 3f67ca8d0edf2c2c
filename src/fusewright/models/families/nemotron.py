"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.checkpoints.config import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm, GgufHeader
from fusewright.concurrency import cached_property
from fusewright.models.context import ForwardContext
from fusewright.models.decoder import FULL, LINEAR, Branch, Decoder, HeadLayout, Layer
from fusewright.models.families.deepseek import gguf_router, gguf_router_keys
from fusewright.models.families.granite import (
    GGUF_MAMBA,
    GGUF_UNDO,
    gguf_kv_heads,
    gguf_mamba,
    gguf_mamba_changes,
)
from fusewright.models.layers import (
    Activation,
    Attention,
    Experts,
    Mamba2,
    MixtureOfExperts,
    Mlp,
    Router,
    linear,
)
from fusewright.models.layers.convolution import MAX_TAPS
from fusewright.models.layers.linear import partial_sum
from fusewright.models.layers.mamba import step_limits
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import sigmoid

_LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
_SHARED_WIDTH = "moe_shared_expert_intermediate_size"
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _gguf_settings(header: GgufHeader, found: dict[str, Any]) -> dict[str, Any]:
    marks = {"M": "ssm_in", "*": "attn_output", "E": "ffn_gate_inp"}
    has = {letter: header.layers_with(tensor) for letter, tensor in marks.items()}
    letters = (next((x for x in has if has[x][i]), "-") for i in range(header.layers))
    return gguf_router(header) | {
        "hybrid_override_pattern": "".join(letters),
        "mamba_head_dim": header.ssm_head_size,
        "use_conv_bias": header.has_tensor(r"ssm_conv1d\.bias"),
    }


_GGUF = GgufDialect(
    keys={
        **dict.fromkeys(["rms_norm_eps", "layer_norm_epsilon"], "attention.layer_norm_epsilon"),
        "mamba_num_heads": "ssm.time_step_rank",
        "n_groups": "ssm.group_count",
        "ssm_state_size": "ssm.state_size",
        "conv_kernel": "ssm.conv_kernel",
        "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "moe_latent_size": "moe_latent_size",
    },
    tensors={
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "norm": "attn_norm",
        **{f"mixer.{name}": own for name, own in GGUF_MAMBA.items()},
        **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
        "mixer.qkv_proj": "attn_qkv",
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        **{f"mixer.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
        **{f"mixer.experts.{x}_proj": f"ffn_{x}_exps" for x in ("up", "down")},
        **{f"mixer.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("up", "down")},
    },
    settings=_gguf_settings,
    undo=GGUF_UNDO,
    permutes_heads=True,
)


class _LatentExperts(NamedTuple):
    """Routed experts that work at a smaller width, between two linear layers."""

    mixture: MixtureOfExperts
    size: int

    @property
    def sharded_sizes(self) -> dict[str, int]:
        return self.mixture.sharded_sizes

    def __call__(self, ctx: ForwardContext, x: Tensor, name: str) -> Tensor:
        router, experts, shared, *_ = self.mixture
        assert shared
        narrow = linear(ctx, x, f"{name}.fc1_latent_proj", self.size, shared.bias)
        routed = experts(ctx, narrow, f"{name}.experts", *router(ctx, x, name))
        y = linear(ctx, routed, module := f"{name}.fc2_latent_proj", x.shape[-1])
        y = partial_sum(ctx, y, ctx.weight(f"{module}.bias", x.shape[-1]) if shared.bias else None)
        return y + shared(ctx, x, f"{name}.shared_experts")


class NemotronH(Decoder):
    """It has no position embedding, and its MLPs have no gate."""

    DEFAULTS = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "hybrid_override_pattern": "ME*-",
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }
    GGUF = dict.fromkeys(["nemotron_h", "nemotron_h_moe"], _GGUF)
    embedding, final_norm = "model.embeddings", "model.norm_f"
    epsilon_name, activation_name = "layer_norm_epsilon", "mlp_hidden_act"

    def __init__(self, config: Settings):
        older = {new: old for old, new in _OLDER_NAMES.items() if config.has(old)}
        super().__init__(config.renamed(older))

    @cached_property
    def layer_count(self) -> int:
        name = self._kinds_name
        if not 0 < (count := len(self.config.listed(name, str, self._pattern))) <= MAX_LAYERS:
            raise self.config.error(name, f"must have from 1 to {MAX_LAYERS} layers")
        return count

    @property
    def _kinds_name(self) -> str:
        return "layer_types" if self.config.has("layer_types") else "layers_block_type"

    @property
    def _pattern(self) -> list[str]:
        return [_LETTERS.get(x, x) for x in str(self.config.values["hybrid_override_pattern"])]

    def head_layouts(self) -> Sequence[HeadLayout]:
        if not self.config.optional_count("num_nextn_predict_layers"):
            return ()
        first, last = "mtp.layers.0", "mtp.layers.1"
        mixers = {first: self._attention(), last: self._experts()}
        layers = {name: [Branch(x, "mixer", "norm")] for name, x in mixers.items()}
        norms = f"{first}.enorm", f"{first}.hnorm"
        return [HeadLayout(*norms, f"{first}.eh_proj", layers, f"{last}.final_layernorm")]

    def branches(self, i: int) -> Sequence[Branch]:
        makers = {
            LINEAR: self._mamba,
            FULL: self._attention,
            "moe": self._experts,
            "mlp": self._mlp,
        }
        kind = self.layer_kinds(self._pattern, [*makers], self._kinds_name)[i]
        return [Branch(makers[kind](), "mixer", "norm")]

    def _attention(self) -> Layer:
        return Attention.read(self.config)._replace(bias=False, output_bias=False)

    def _mlp(self, width: str = "intermediate_size") -> Mlp:
        return Mlp(
            self.config.count(width), self.activation, self.config.flag("mlp_bias"), ("up_proj",)
        )

    def _experts(self) -> Layer:
        config, bias = self.config, "gate.e_score_correction_bias"
        router = Router.read(config, scoring=sigmoid, choice_bias=bias).grouped(config)
        experts = Experts(
            router.experts, config.count("moe_intermediate_size"), self.activation, ("up",)
        )
        mixture = MixtureOfExperts(router, experts, self._mlp(_SHARED_WIDTH))
        size = config.optional_count("moe_latent_size")
        return _LatentExperts(mixture, size) if size else mixture

    def _mamba(self) -> Mamba2:
        config = self.config
        heads, groups = config.count("mamba_num_heads", 128), config.count("n_groups", 8)
        if heads % groups:
            raise config.error("n_groups", "must divide mamba_num_heads")
        return Mamba2(
            *(heads, config.count("mamba_head_dim", 64, MAX_HEAD_SIZE), groups),
            state_size=config.count("ssm_state_size", 128, MAX_HEAD_SIZE),
            taps=config.count("conv_kernel", 4, MAX_TAPS),
            epsilon=self.norm.epsilon,
            activation=Activation.read(config, "mamba_hidden_act", "silu"),
            bias=config.flag("use_bias"),
            convolution_bias=config.flag("use_conv_bias", True),
            step_limits=step_limits(config, "time_step_limit"),
        )

    def gguf_form(self) -> GgufForm:
        """llama.cpp tells the kinds of layer by which have no KV heads and no MLP."""
        mamba, router = self._mamba(), self.part(Router)
        each = [*zip(self.parts(Experts), self.parts(Mlp), strict=True)]
        if router and any(mlp and not experts for experts, mlp in each):
            problem = "has both plain MLPs and experts, unlike in llama.cpp"
            raise self.config.error(self._kinds_name, problem)
        keys: dict[str, Any] = {
            **gguf_mamba(mamba),
            **gguf_kv_heads(self),
            "feed_forward_length": [x.width if x else y.width if y else 0 for x, y in each],
            "rope.scaling.finetuned": False,
        }
        if router:
            keys |= gguf_router_keys(router) | {
                "expert_shared_count": 1,
                "expert_shared_feed_forward_length": self.config.count(_SHARED_WIDTH),
                "moe_latent_size": self.config.optional_count("moe_latent_size") or None,
            }
        architecture = "nemotron_h_moe" if router else "nemotron_h"
        return GgufForm(architecture, keys, changes=gguf_mamba_changes(mamba))
