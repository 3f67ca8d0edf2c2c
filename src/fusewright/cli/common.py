"""What commands do alike with their arguments and their results."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.errors import Error

if TYPE_CHECKING:
    from fusewright.engine.model import Model
    from fusewright.ir.graph import Program
    from fusewright.ir.signature import Sizes


def loaded_model(model: str, *options: Any) -> Model:
    from fusewright.engine.load import load_model

    names = "quantization", "target", "max_seq_len", "threads", "activations", "tensor_parallel"
    return load_model(model, **dict(zip(names, options, strict=False)))


def accepted(program: Program, given: dict[str, Any]) -> dict[str, Any]:
    return {x.name: x.accept(given[x.name]) for x in program.parameters if x.name in given}


def completed(program: Program, given: dict[str, Any], sizes: Sizes, seed: int = 0) -> list[Any]:
    """The arguments, with random ones for those not given."""
    from fusewright.driver.samples import random_argument

    return [
        given[x.name] if x.name in given else random_argument(program, i, sizes, seed)
        for i, x in enumerate(program.parameters)
    ]


def is_mlir(name: str) -> bool:
    lowered = name.lower()
    return lowered.endswith(".mlir") or (os.path.isfile(name) and not lowered.endswith(".gguf"))


def size_requests(tokens: int | None, size: list[str] | None) -> list[str]:
    return [*([] if tokens is None else [str(tokens)]), *(size or [])]


def refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise Error(f"`{name.replace('_', '-')}` is only for {kind}")


def emit(pieces: Iterable[str], output: Path | None) -> None:
    if output is None:
        for piece in chain(pieces, "\n"):
            print(piece, end="", flush=True)
        return
    text = "".join(pieces) + "\n"
    try:
        output.write_text(text, "utf-8")
    except OSError as error:
        print(text, end="")
        raise Error(f"cannot write {output}: {error.strerror}; the result went to stdout") from None
