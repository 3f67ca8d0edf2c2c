"""`build`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fusewright.cli.common import emit, is_mlir, refuse
from fusewright.cli.options import Activations, Entry, Json, MaxSeqLen, Quantization, Strict
from fusewright.errors import human_bytes

BUILD_TARGETS = (
    "cpu, linux-aarch64, opencl, adreno, android-cpu, android-dylib, or rocm:gfx942 and the like."
)


def build(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_FILE", help="A model, or an MLIR file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    target: Annotated[str, typer.Option(help=BUILD_TARGETS)] = "cpu",
    quantization: Quantization = None,
    max_seq_len: MaxSeqLen = None,
    activations: Activations = None,
    entry: Entry = None,
    bind: Annotated[
        list[str] | None,
        typer.Option(help="An input to fix and repack, as `run` takes it. Repeatable."),
    ] = None,
    strict: Strict = False,
    as_json: Json = False,
) -> None:
    """Write a library, a C header and packed weights, which run with no Python."""
    from fusewright.deploy.build import build_model, build_program
    from fusewright.driver import files
    from fusewright.engine.recipe import Options
    from fusewright.frontends.mlir.load import load_mlir

    folder = output.expanduser()
    if is_mlir(model):
        refuse("a model", quantization=quantization, max_seq_len=max_seq_len)
        program = load_mlir(model, entry=entry)
        bound = files.read_arguments(program.parameters, bind or [])
        about = build_program(program, folder, target, bound, strict, activations)
    else:
        refuse("an MLIR file", bind=bind, entry=entry)
        about = build_model(
            model, folder, target, Options.checked(quantization, max_seq_len, activations)
        )
    lines = (f"{human_bytes(size):>10}  {folder / name}" for name, size in about["files"].items())
    emit([json.dumps(about) if as_json else "\n".join(lines)], None)
