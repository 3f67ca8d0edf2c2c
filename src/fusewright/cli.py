"""The `fusewright` command. Results go to stdout, and everything else to stderr."""

import json
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from fusewright.engine.load import load_model
from fusewright.engine.model import MAX_TOKENS
from fusewright.errors import Error

app = typer.Typer(
    help="A tensor compiler for quantized language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ModelName = Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")]
Quantization = Annotated[str | None, typer.Option(help="q4f16_0. Default: as in the checkpoint.")]
Target = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
MaxSeqLen = Annotated[int | None, typer.Option(help="The most tokens in prompt and continuation.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: one for each core.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")]
Json = Annotated[bool, typer.Option("--json", help="Give the result as JSON.")]


@app.command()
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    quantization: Quantization = None,
    target: Target = "auto",
    max_seq_len: MaxSeqLen = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = MAX_TOKENS,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among so many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample within this probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. Repeatable.")
    ] = None,
    threads: Threads = None,
    activations: Annotated[str | None, typer.Option(help="float.")] = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Stream the continuation of a prompt."""
    loaded = load_model(
        model,
        quantization=quantization,
        target=target,
        max_seq_len=max_seq_len,
        threads=threads,
        activations=activations,
    )
    pieces = loaded.stream(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
    )
    _emit([json.dumps({"text": "".join(pieces)})] if as_json else pieces, output)


@app.command()
def explain(
    model: ModelName,
    quantization: Quantization = None,
    target: Target = "auto",
    max_seq_len: MaxSeqLen = None,
    tokens: Annotated[int, typer.Option(help="Tokens in the step. 1 is a decode step.")] = 1,
    code: Annotated[bool, typer.Option("--code", help="Also show the generated code.")] = False,
    threads: Threads = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Show the kernels of one step: what each fuses, and why it ends where it does."""
    report = load_model(
        model, quantization=quantization, target=target, max_seq_len=max_seq_len, threads=threads
    ).explain(tokens)
    listings = dict.fromkeys(f"\n\n{x.spec}\n\n{x.code}" for x in report.kernels if code)
    _emit([json.dumps(report.as_dict())] if as_json else [str(report), *listings], output)


@app.command()
def bench(
    model: Annotated[str | None, typer.Argument(help="Default: SmolLM2-135M on a CPU.")] = None,
    only: Annotated[str | None, typer.Option(help="matmul or model.")] = None,
    quantization: Annotated[str, typer.Option(help="The model's format.")] = "q4f16_0",
    target: Target = "auto",
    threads: Threads = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Time generated kernels beside their peers, in turn."""
    from fusewright.bench.suite import run

    results = run(model, only, quantization, target, threads)
    _emit([json.dumps(results.as_dict()) if as_json else str(results)], output)


def _emit(pieces: Iterable[str], output: Path | None) -> None:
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


def main() -> None:
    try:
        app(prog_name="fusewright")
    except Error as error:
        sys.exit(f"error: {error}")
