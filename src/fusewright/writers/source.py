"""The float model that is written: its network, and the weights that the network asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.checkpoints.checkpoint import Checkpoint, StoredWeight
from fusewright.checkpoints.gguf import Gguf
from fusewright.checkpoints.huggingface import HuggingFaceFolder
from fusewright.checkpoints.lookup import Lookup
from fusewright.engine.tracing import ModelTracer
from fusewright.errors import Error, quoted
from fusewright.models import architecture, has_architecture
from fusewright.models.network import Network
from fusewright.tensor.core import Tensor


def network_of(source: Checkpoint) -> Network:
    """Refuses a model that cannot be quantized into any container."""
    if not isinstance(source, Gguf | HuggingFaceFolder):
        hint = "quantize the Hugging Face folder that it was made from"
        raise Error(f"{source.path} is an MLC folder, which cannot be written again", hint=hint)
    if source.is_quantized:
        hint = "name the model in floats: a Hugging Face folder, or an F16, BF16 or F32 GGUF file"
        raise Error(f"{source.path} is quantized already", hint=hint)
    if not has_architecture(source.config):
        kind = quoted(source.config.values.get("model_type"))
        hint = "only fusewright's own families can be written; others are quantized as they load"
        raise source.config.error("model_type", f"is {kind}, which has no family", hint)
    return architecture(source.config)


class Asked(NamedTuple):
    weight: StoredWeight
    role: str = ""
    is_exact: bool = False


class Joint(NamedTuple):
    """A module that may hold others, as `Lookup.join` describes it."""

    parts: Sequence[str]
    groups: int


class Inventory(ModelTracer):
    """Traces a network to learn of its weights. No value is read but to compare tied matrices."""

    def __init__(self, checkpoint: Checkpoint, network: Network):
        super().__init__(checkpoint, None)
        self.asked: dict[str, Asked] = {}
        """By the name that the network uses, in its order."""
        self.joints: dict[str, Joint] = {}
        self._stored = _Watching(checkpoint, self.asked, self.joints)
        self.trace(network, False)

    def _is_narrow(self, width: int) -> bool:
        return False  # A narrow KV cache would need bounds, for which weights are read.

    def _weight(self, name: str, *shape: int, role: str, is_exact: bool) -> Tensor:
        if not name.endswith("]"):  # A column, whose matrix is listed.
            self.asked.setdefault(name, Asked(self._stored.weight(name, shape), role, is_exact))
        return super()._weight(name, *shape, role=role, is_exact=is_exact)


class _Watching(Lookup):
    def __init__(self, checkpoint: Checkpoint, asked: dict[str, Asked], joints: dict[str, Joint]):
        super().__init__(checkpoint)
        self._asked, self._joints = asked, joints

    def join(self, whole: str, parts: Mapping[str, int], groups: int = 1) -> None:
        self._joints[whole] = Joint([*parts], groups)
        super().join(whole, parts, groups)

    def split(self, whole: str, parts: Mapping[str, int], groups: int = 1) -> None:
        self._joints[whole] = Joint([*parts], groups)
        super().split(whole, parts, groups)

    def columns(self, name: str, sections: Sequence[int], count: int) -> list[str]:
        self._asked[name] = Asked(self.weight(name, (sum(sections), count)), is_exact=True)
        return super().columns(name, sections, count)
