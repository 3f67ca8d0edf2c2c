"""What the engine needs of a network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.gguf_dialect import GgufDialect, GgufForm
from fusewright.models.context import ForwardContext
from fusewright.tensor.core import Tensor


class Network:
    """A network reads its settings when it is made, and its weights only when it is traced."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    """The values that transformers assumes where config.json is silent."""
    GGUF: ClassVar[Mapping[str, GgufDialect]] = {}
    """By `general.architecture`, how GGUF files spell it. A subclass does not inherit these."""
    WRAPPERS: ClassVar[tuple[str, ...]] = ()
    """The multimodal model types whose `text_config` is this network's, unless it names another."""
    wrappers_are_tied = False
    """What their `tie_word_embeddings` defaults to."""

    can_split = False
    """Whether each branch goes `up`, comes `down` and is added with `residual`, as ranks need."""
    short_length: int | None = None
    """If `max_seq_len` may be more than this, it has other equations, as with LongRoPE."""

    def __init__(self, config: Settings):
        self.config = config
        self.vocabulary = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self.max_positions = config.count("max_position_embeddings", 2048)
        self.sharded_sizes: dict[str, int] = {}
        """By setting, the sizes that tensor parallelism divides among the ranks."""
        config.refuse("is_causal", True)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        """The forward pass. Gives [n, vocabulary], the logits at `ctx.logit_indices`."""
        raise NotImplementedError

    def gguf_form(self) -> GgufForm | None:
        """How it is written as GGUF, if it can be."""
        return None
