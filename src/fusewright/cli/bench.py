"""`fusewright bench`."""

import json
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusewright.cli import common, flags
from fusewright.cli.streams import STDIN, checked_output, emit, input_names, stdin_text
from fusewright.errors import Error, quoted

if TYPE_CHECKING:
    from fusewright.bench.load.levels import Workload

CLIENTS, MAX_CLIENTS, TOKENS = "1,2,4,8,16", 1024, 128
BENCHMARKS = (
    "matmul, model, threads, lookup, formats, attention, delta-net, adapters, kv-cache, calls, "
    "torch-layer or torch-model; on a CPU also ragged, sort, w8a8 or codebooks; "
    "on a GPU also shapes, serving, "
    "experts, start, cublas, marlin, machete, w4a8, humming, decode, decode-1b, decode-0.6b, "
    "invariant, invariant-1b, vllm-marlin or vllm-machete; on OpenCL, block or invariant-1b. "
    "With --llama-bench: prefill, decode, cached, batch, rows, crowded, idle, start, "
    "memory, lookup or draft. "
    "Join with commas."
)


def bench(
    model: Annotated[
        str | None,
        typer.Argument(
            help="Default: SmolLM2-135M on a CPU. --profile also takes an MLIR file, "
            "and --url the name of a served model."
        ),
    ] = None,
    only: Annotated[str | None, typer.Option(help=BENCHMARKS)] = None,
    define: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            allow_dash=True,
            help="A Python file that defines more formats to time.",
        ),
    ] = None,
    llama_bench: Annotated[
        str | None, typer.Option(help="llama.cpp's llama-bench, to compare with on a GGUF file.")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="A smaller model's GGUF file, for the part draft.")
    ] = None,
    url: Annotated[
        list[str] | None,
        typer.Option(help="A server of OpenAI's protocol to load. Several take turns."),
    ] = None,
    clients: Annotated[
        str | None, typer.Option(help=f"How many clients load it at a time. Default: {CLIENTS}.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"Tokens in each of their replies. Default: {TOKENS}.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="The key that they send.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the load's figures into this SVG, PNG or PDF file.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds with --llama-bench or --url.")] = 3,
    write_random: Annotated[
        bool,
        typer.Option(
            "--write-random",
            help="Only write MODEL, as a GGUF file with random weights in Q4_0.",
        ),
    ] = False,
    like: Annotated[
        str | None,
        typer.Option(help="Its shape: llama-3-8b (the default), qwen3.5-0.8b or gemma-3-1b."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel against its roofline.")
    ] = False,
    tokens: Annotated[
        int | None, typer.Option(help=f"Tokens in a prompt. Default: 512, or {TOKENS} with --url.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Sequences in a profile's decode step.")] = None,
    size: flags.Size = None,
    entry: flags.Entry = None,
    quantization: Annotated[
        str | None, typer.Option(help="Default: q4f16_0, but none for a model that is profiled.")
    ] = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    activations: flags.Activations = None,
    output: flags.Output = None,
    as_json: flags.Json = False,
    revision: flags.Revision = None,
) -> None:
    """Time kernels against other libraries or their roofline, or put a server under load."""
    if not llama_bench:
        common.only_for("--llama-bench", draft=draft)
    if url:
        common.only_for(
            "a model that runs here, and not for --url",
            **{"only": only, "define": define, "llama_bench": llama_bench, "profile": profile},
            **{
                "write_random": write_random,
                "like": like,
                "batch": batch,
                "size": size,
                "entry": entry,
            },
            **{"quantization": quantization, "target": target != "auto", "threads": threads},
            **{"activations": activations, "revision": revision},
        )
        from fusewright.bench.load.levels import Workload

        if tokens is not None and tokens < 1:
            raise Error(f"--tokens must be at least 1, but got {tokens}")
        lengths = tokens or TOKENS, max_tokens or TOKENS
        workload = Workload(_counts(clients or CLIENTS), rounds, *lengths)
        return _load(url, model, api_key, workload, plot, checked_output(output, ()), as_json)
    common.only_for("--url", clients=clients, max_tokens=max_tokens, api_key=api_key, plot=plot)
    from fusewright.bench import profile as profiles
    from fusewright.bench import random_inputs, suite
    from fusewright.bench.llama_cpp import random_file
    from fusewright.engine.load import model_for

    if write_random:
        if not model:
            raise Error("--write-random needs the name of the file to write")
        random_file.write(Path(model), like or "llama-3-8b")
        return
    common.only_for("--write-random", like=like)
    output = checked_output(output, input_names(model, define, llama_bench, draft))
    if str(define) == STDIN:
        exec(stdin_text(), {"__name__": "<stdin>"})
    elif define:
        runpy.run_path(str(define))
    results: suite.Results | profiles.Profile
    if not profile:
        common.only_for(
            "--profile", tokens=tokens, batch=batch, size=size, entry=entry, revision=revision
        )
    if profile and (only or llama_bench):
        raise Error("--profile goes with neither --only nor --llama-bench")
    if llama_bench:
        common.only_for(
            "a float checkpoint, which llama.cpp does not read", quantization=quantization
        )
        options = only, rounds, target, threads, activations, draft
        results = suite.beside_llama_cpp(model, llama_bench, *options)
    elif not profile:
        common.only_for("--profile and --llama-bench", activations=activations)
        results = suite.run(model, only, quantization, target, threads)
    elif model and common.is_mlir(model):
        common.only_for("a model", quantization=quantization, batch=batch, revision=revision)
        program = common.open_program(model, entry)
        sizes = random_inputs.choose_sizes(program, {}, common.size_requests(tokens, size))
        executable = common.compile_program(
            program, target=target, threads=threads, activations=activations
        )
        results = profiles.of_program(executable, common.complete_arguments(program, {}, sizes))
    else:
        common.only_for("an MLIR file", size=size, entry=entry)
        quantization = quantization or (None if model else suite.DEFAULT_FORMAT)
        name = model or suite.DEFAULT_MODEL
        given = {"quantization": quantization, "activations": activations, "revision": revision}
        loaded = model_for(None, name, target, threads, False, **given)
        results = profiles.of_model(loaded, tokens, 1 if batch is None else batch)
    emit([json.dumps(results.as_dict()) if as_json else str(results)], output)


def _counts(clients: str) -> list[int]:
    words = [x.strip() for x in clients.split(",")]
    if not all(x.isdecimal() and len(x) < 9 and 1 <= int(x) <= MAX_CLIENTS for x in words):
        problem = f"--clients must be numbers from 1 to {MAX_CLIENTS}, joined with commas"
        raise Error(f"{problem}, but got {quoted(clients)}")
    return [*dict.fromkeys(map(int, words))]


def _load(
    urls: list[str],
    model: str | None,
    key: str | None,
    workload: "Workload",
    picture: Path | None,
    output: Path | None,
    as_json: bool,
) -> None:
    from fusewright.bench.load import levels, plot
    from fusewright.bench.load.client import Client
    from fusewright.files import plots

    if picture:
        plots.require_drawable(picture)
        picture = checked_output(picture, input_names(output))
    load = levels.run([Client(x, model, key) for x in dict.fromkeys(urls)], workload)
    emit([json.dumps(load.as_dict()) if as_json else str(load)], output)
    if picture:
        plots.save(plot.drawn(load), picture)
