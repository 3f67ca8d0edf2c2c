"""What a caller asks of a quantized model: a type, a number of bits or a size."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.gguf import shards
from fusewright.engine.paging.budget import checked_bytes
from fusewright.errors import Error, quoted, unknown
from fusewright.formats.define import Format
from fusewright.formats.mixes import MIXES, mix_named
from fusewright.quantizer.budget import choices, nbytes
from fusewright.writers.compressed_tensors import KINDS

USUAL_TYPE = "Q4_K_M"


class Goal(NamedTuple):
    """Exactly one is set."""

    type: str | None = None
    bits: float | None = None
    size: int | None = None

    @staticmethod
    def checked(output: Path, type: object, bits: object, size: object) -> Goal:
        given = {"type": type, "bits": bits, "size": size}
        if len(names := [name for name, x in given.items() if x is not None]) > 1:
            raise Error(f"{' and '.join(names)} are both given", hint="choose one of them")
        if size is not None:
            goal = Goal(size=checked_bytes("size", size))
        elif bits is None:
            goal = Goal(_checked_type(USUAL_TYPE if type is None else type))
        elif isinstance(bits, Real) and not isinstance(bits, bool) and 0 < float(bits) <= 32:
            goal = Goal(bits=float(bits))
        else:
            raise Error(f"bits must be a number above 0 and up to 32, but got {quoted(bits)}")
        is_gguf = output.suffix.lower() == ".gguf"
        if goal.is_gguf and not is_gguf:
            hint = f"for a folder of compressed-tensors, choose the type {' or '.join(KINDS)}"
            raise Error(f"the name of a GGUF file must end in .gguf, but it is {output}", hint=hint)
        if is_gguf and not goal.is_gguf:
            problem = f"{goal.type} is a type of compressed-tensors, which is a folder"
            raise Error(f"cannot write {output}: {problem}", hint="name a new folder")
        if shards(output) != [output]:
            problem = "it is written as one file, but that is the name of a shard"
            raise Error(f"cannot write {output}: {problem}", hint="leave the numbers out")
        return goal

    @property
    def is_gguf(self) -> bool:
        return self.type not in KINDS

    def spare(
        self, shapes: Mapping[str, Shape], size_with: Callable[[Mapping[str, Format]], int]
    ) -> int:
        """The bytes that a budget allows beyond the smallest formats of these matrices."""
        smallest = {name: choices(shape)[0] for name, shape in shapes.items()}
        data = sum(nbytes(shapes[name], x) for name, x in smallest.items())
        least, count = size_with(smallest), sum(map(math.prod, shapes.values()))
        spare = (self.size or 0) - least if self.bits is None else int(self.bits * count / 8) - data
        if spare < 0:
            asked = f"{self.size:,} bytes" if self.bits is None else f"{self.bits:g} bits a weight"
            needs = f"{least:,} bytes, at {math.ceil(800 * data / count) / 100:g} bits a weight"
            hint = f"allow at least {math.ceil(least / 1e5) / 10:.1f}MB"
            raise Error(f"the model cannot fit {asked}: its smallest file has {needs}", hint=hint)
        return spare


def _checked_type(name: object) -> str:
    if mix := mix_named(name):
        return mix.name
    if not isinstance(name, str) or name.strip().upper() not in KINDS:
        raise unknown("type", name, [*MIXES, *KINDS])
    return name.strip().upper()
