"""What a quantizer needs from a container that it writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from fusewright.checkpoints.checkpoint import Checkpoint, StoredArray
from fusewright.formats.define import Format
from fusewright.ir.dtypes import Array


class Output(Protocol):
    """A model that is about to be written. `formats` names the tensors that get a block format."""

    checkpoint: Checkpoint
    """The float model as the output will hold it. A trace of its network binds arrays whose names
    are keys of `tensors`. Where experts are stored one by one, a stack's `members` have them."""
    tensors: Mapping[str, StoredArray]
    """Every tensor of the output, before quantizing. A matrix is [..., outputs, inputs]."""

    def may_quantize(self, name: str) -> bool:
        """Whether the container's readers take this tensor in a block format."""

    def size(self, formats: Mapping[str, Format]) -> int:
        """The exact number of bytes that `write` gives."""

    def write(
        self, path: Path, formats: Mapping[str, Format], read: Callable[[str], Array]
    ) -> None:
        """Calls `read` once for each tensor, and holds one at a time.

        `read` gives uint8 blocks, as [..., outputs, bytes], for a name in `formats`. For any other
        it gives the values, which are cast to the type that the container wants.
        """
