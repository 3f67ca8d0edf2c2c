"""The names of a language model's tensors, where it is one tower of a multimodal model."""

from __future__ import annotations

import re

OTHER_TOWERS = re.compile(
    r"^(model\.)?(mtp|visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\."
)
"""The tensors that text never reaches, with those of multi-token heads."""
_IN_TOWER = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|backbone\.)")


def plain_name(name: str) -> str:
    """The name that a tensor has in a model of text alone."""
    return _IN_TOWER.sub(lambda x: "" if x[0] == "language_model." else "model.", name)


def placed_names(name: str) -> tuple[str, ...]:
    """A plain name, and the others that checkpoints have for it."""
    inner = re.sub(r"^model\.", "model.language_model.", name)
    return name, inner, f"language_model.{name}", re.sub(r"^model\.", "backbone.", name)
