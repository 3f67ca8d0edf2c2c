"""What every quantization method offers a folder's reader."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeAlias

from fusewright.checkpoints.checkpoint import Shape, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings

Find: TypeAlias = Callable[[str, bool], StoredArray | None]
"""`(name, required)` gives a tensor, or None if it is absent and not required."""


class QuantMethod:
    """A method's reading of `quantization_config`. Making one refuses anything unsupported."""

    name: str

    def __init__(self, config: Settings):
        self.config = config

    def holds(self, name: str, tensors: Collection[str]) -> bool:
        """Whether some of these tensors are the quantized form of the tensor `name`."""
        raise NotImplementedError

    def weight(self, module: str, shape: Shape, find: Find) -> StoredWeight:
        """Collects a matrix's tensors. `module` is its name, less any `.weight`."""
        raise NotImplementedError
