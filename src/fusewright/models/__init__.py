"""Networks as their equations: a file for each family, made from the layers that they share."""

from __future__ import annotations

from fusewright.checkpoints.config import TEXT, Settings
from fusewright.checkpoints.gguf_dialect import DIALECTS
from fusewright.errors import Error, quoted
from fusewright.models.families import BUILT_IN
from fusewright.models.network import Network

ARCHITECTURES: dict[str, type[Network]] = {}
_TEXT_TYPES: dict[str, str] = {}
"""For a multimodal model type, that of its language model, unless `text_config` names another."""
_NULL_IS_NONE = frozenset(
    """
    sliding_window attention_chunk_size attn_logit_softcapping final_logit_softcapping head_dim
    num_key_value_heads q_lora_rank n_group topk_group n_shared_experts first_k_dense_replace
    norm_topk_prob block_ffn_dim_multiplier hidden_size_per_layer_input
    """.split()
)
"""For these settings, null says that there is no such thing. For others it means the default."""


def register_model(model_type: str, network: type[Network]) -> None:
    """Makes `load_model` use `network` for the checkpoints whose config has this `model_type`.

    `network` is a subclass of `fw.Network`. It takes the place of any other for that type.
    """
    if not isinstance(model_type, str) or not model_type.strip():
        raise Error(f"model_type must be the name in config.json, but got {quoted(model_type)}")
    if not (isinstance(network, type) and issubclass(network, Network)):
        raise Error(f"the network must be a subclass of fw.Network, but got {quoted(network)}")
    ARCHITECTURES[name := model_type.strip().lower()] = network
    DIALECTS.update({x: (name, dialect) for x, dialect in vars(network).get("GGUF", {}).items()})
    _TEXT_TYPES.update(dict.fromkeys(vars(network).get("WRAPPERS", ()), name))


def has_architecture(config: Settings) -> bool:
    """Whether a family or a registered network has the checkpoint's `model_type`."""
    return _model_type(_language_model(config)) in ARCHITECTURES


def architecture(config: Settings) -> Network:
    """The network for a checkpoint's `model_type`, with its settings read and checked."""
    config = _language_model(config)
    kind = ARCHITECTURES[config.choice("model_type", sorted(ARCHITECTURES))]
    nulls = {x for x in kind.DEFAULTS.keys() - _NULL_IS_NONE if not config.has(x)}
    return kind(
        config.with_defaults(kind.DEFAULTS).with_values({x: kind.DEFAULTS[x] for x in nulls})
    )


def is_built_in(network: Network) -> bool:
    return type(network) in BUILT_IN.values()


def _model_type(config: Settings) -> str:
    return str(config.values.get("model_type")).strip().lower()


def _language_model(config: Settings) -> Settings:
    """The settings of a multimodal model's text tower."""
    if (wrapper := _model_type(config)) not in _TEXT_TYPES or wrapper in ARCHITECTURES:
        return config
    text = config.section(TEXT) if config.has(TEXT) else config
    kind = _TEXT_TYPES[wrapper] if _model_type(text) in ("none", wrapper) else _model_type(text)
    is_tied = ARCHITECTURES[_TEXT_TYPES[wrapper]].wrappers_are_tied
    is_tied = config.flag("tie_word_embeddings", is_tied) or text.flag("tie_word_embeddings")
    return text.with_values({"model_type": kind, "tie_word_embeddings": is_tied})


for _name, _network in BUILT_IN.items():
    register_model(_name, _network)
