"""`explain`."""

import json
from typing import Annotated

import typer

from fusewright import progress
from fusewright.cli.common import accepted, emit, is_mlir, loaded_model, refuse, size_requests
from fusewright.cli.options import (
    Activations,
    Entry,
    Inputs,
    Json,
    MaxSeqLen,
    Output,
    Quantization,
    Size,
    Strict,
    Target,
    Threads,
)
from fusewright.driver import files, samples
from fusewright.driver.compile import compile
from fusewright.frontends.mlir.load import load_mlir


def explain(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_FILE", help="A model, or an MLIR file.")
    ],
    inputs: Inputs = None,
    size: Size = None,
    entry: Entry = None,
    strict: Strict = False,
    quantization: Quantization = None,
    target: Target = "auto",
    max_seq_len: MaxSeqLen = None,
    tokens: Annotated[int | None, typer.Option(help="Tokens in the step. Default: 1.")] = None,
    code: Annotated[bool, typer.Option("--code", help="Also show the generated code.")] = False,
    threads: Threads = None,
    activations: Activations = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Show the kernels of a program or a model's step: what each fuses, and why it ends."""
    if is_mlir(model):
        refuse("a model", quantization=quantization, max_seq_len=max_seq_len)
        program = load_mlir(model, entry=entry)
        given = accepted(program, files.read_arguments(program.parameters, inputs or []))
        sizes = samples.choose_sizes(program, given, size_requests(tokens, size))
        with progress.stage("Compiling"):
            executable = compile(
                program, target=target, strict=strict, threads=threads, activations=activations
            )
        report = executable.explain(*(samples.placeholder(x, sizes) for x in program.parameters))
    else:
        refuse("an MLIR file", inputs=inputs, size=size, entry=entry)
        report = loaded_model(
            model, quantization, target, max_seq_len, threads, activations
        ).explain(1 if tokens is None else tokens)
    listings = dict.fromkeys(f"\n\n{x.spec}\n\n{x.code}" for x in report.kernels if code)
    emit([json.dumps(report.as_dict())] if as_json else [str(report), *listings], output)
