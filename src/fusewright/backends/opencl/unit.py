"""From kernels to a program that a driver can build, with nothing to include."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

BUILD_OPTIONS = "-cl-std=CL1.2 -w"


def translation_unit(sources: Sequence[str], end: str = "") -> str:
    """A file in which the kernels are called `kernel0`, `kernel1` and so on."""
    prelude = Path(__file__).with_name("prelude.h").read_text(encoding="utf-8")
    named = (source.replace("void kernel(", f"void kernel{i}{end}(") for i, source in enumerate(sources))
    return "\n".join([prelude, *named])
