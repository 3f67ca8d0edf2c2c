"""The `fusewright` command. Results go to stdout, and everything else to stderr."""

import gc
import io
import json
import os
import runpy
import sys
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, tee
from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright import progress
from fusewright.driver import files, samples
from fusewright.driver.compile import compile
from fusewright.engine.load import Options, load_model
from fusewright.engine.model import MAX_REPLY, MAX_TOKENS, Model
from fusewright.errors import Error, human_bytes
from fusewright.frontends.mlir.load import load_mlir
from fusewright.ir.graph import Program
from fusewright.ir.signature import format_type

app = typer.Typer(
    help="A tensor compiler for quantized language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ModelName = Annotated[
    str, typer.Argument(help="A Hugging Face hub name, a folder, a GGUF file or a built folder.")
]
Quantization = Annotated[str | None, typer.Option(help="For float weights: q4f16_0, Q8_0...")]
Target = Annotated[
    str, typer.Option(help="auto, cpu, cuda, rocm, opencl or adreno; cuda:N or opencl:NAME.")
]
MaxSeqLen = Annotated[int | None, typer.Option(help="The most tokens in prompt and continuation.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: one for each core.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")]
Entry = Annotated[str | None, typer.Option(help="The function, if several are public.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail where the promise would break.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="Numbers and .npy, .npz or .safetensors files, in order or as NAME=INPUT."),
]
Size = Annotated[
    list[str] | None,
    typer.Option(help="N for every open size, x.1=N for one, or x=1x8x64 for a shape. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Give the result as JSON.")]
MaxTokens = Annotated[int, typer.Option(help="The most tokens to add.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Sample among so many tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample within this probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text. Repeatable.")]
Activations = Annotated[
    str | None, typer.Option(help="int8 or float. Quantized models on a CPU default to int8.")
]
BUILD_TARGETS = (
    "cpu, linux-aarch64, opencl, adreno, android-cpu, android-dylib, or rocm:gfx942 and the like."
)
BENCHMARKS = (
    "matmul, model, formats or attention; on a GPU also shapes, experts or start; on OpenCL, "
    "block. Beside llama.cpp: prefill, decode, cached, batch, crowded, idle, start or memory. "
    "Join with commas."
)


@app.command()
def generate(
    model: ModelName,
    prompts: Annotated[
        list[str], typer.Argument(help="The text to continue. Several are one batch.")
    ],
    quantization: Quantization = None,
    target: Target = "auto",
    max_seq_len: MaxSeqLen = None,
    max_tokens: MaxTokens = MAX_TOKENS,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    threads: Threads = None,
    activations: Activations = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Stream the continuation of a prompt."""
    loaded = _load(model, quantization, target, max_seq_len, threads, activations)
    options = _sampling(max_tokens, temperature, top_k, top_p, seed, stop)
    if len(prompts) > 1:
        texts = loaded.generate(prompts, **options)
        _emit([json.dumps({"texts": texts}) if as_json else "\n\n".join(texts)], output)
        return
    pieces = loaded.stream(prompts[0], **options)
    _emit([json.dumps({"text": "".join(pieces)})] if as_json else pieces, output)


@app.command()
def chat(
    model: ModelName,
    system: Annotated[str | None, typer.Option(help="A first message that sets the scene.")] = None,
    quantization: Quantization = None,
    target: Target = "auto",
    max_seq_len: MaxSeqLen = None,
    max_tokens: MaxTokens = MAX_REPLY,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    threads: Threads = None,
    activations: Activations = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Keep the messages here, as JSON.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Reply to each line of stdin, as one conversation. End it with Ctrl-D."""
    loaded = _load(model, quantization, target, max_seq_len, threads, activations)
    options = _sampling(max_tokens, temperature, top_k, top_p, seed, stop)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines():
        messages.append({"role": "user", "content": line})
        pieces, kept = tee(loaded.stream_chat(messages, **options))
        _emit([json.dumps({"text": "".join(pieces)})] if as_json else pieces, None)
        messages.append({"role": "assistant", "content": "".join(kept)})
        if output:
            _emit([json.dumps(messages, ensure_ascii=False, indent=1)], output)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Stray bytes get the model's own error.
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _load(model: str, *options: Any) -> Model:
    names = "quantization", "target", "max_seq_len", "threads", "activations"
    return load_model(model, **dict(zip(names, options, strict=False)))


def _sampling(*options: Any) -> dict[str, Any]:
    names = "max_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    return dict(zip(names, options, strict=True))


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="A file of linalg MLIR.")],
    inputs: Inputs = None,
    size: Size = None,
    random: Annotated[bool, typer.Option("--random", help="Make up the inputs not given.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs.")] = 0,
    entry: Entry = None,
    target: Target = "auto",
    strict: Strict = False,
    threads: Threads = None,
    activations: Activations = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npy, .npz or .safetensors file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run an MLIR program. Given no inputs, it gets random ones."""
    program = load_mlir(file, entry=entry)
    if output and not as_json:
        files.check_destination(output, len(program.results))
    given = files.read_arguments(program.parameters, inputs or [])
    missing = [x.name for x in program.parameters if x.name not in given and x.size is None]
    if missing and inputs and not random:
        raise Error(f"no input is given for {', '.join(missing)}", hint="add them, or --random")
    sizes = samples.choose_sizes(program, _accepted(program, given), size or [])
    with progress.stage("Compiling"):
        executable = compile(
            program, target=target, strict=strict, threads=threads, activations=activations
        )
    args = [
        given[x.name] if x.name in given else samples.random_argument(program, i, sizes, seed)
        for i, x in enumerate(program.parameters)
    ]
    returned = executable(*args)
    results = {
        f"result{i}": x for i, x in enumerate(returned if program.returns_tuple else [returned])
    }
    if as_json:
        _emit([json.dumps({name: files.as_json(x) for name, x in results.items()})], output)
    elif output:
        files.write_results(output, results)
    else:
        _emit(
            ["\n".join(f"{n}: {format_type(x.shape, x.dtype)}\n{x}" for n, x in results.items())],
            None,
        )


def _accepted(program: Program, given: dict[str, Any]) -> dict[str, Any]:
    return {x.name: x.accept(given[x.name]) for x in program.parameters if x.name in given}


@app.command()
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
    if _is_mlir(model):
        _refuse("a model", quantization=quantization, max_seq_len=max_seq_len)
        program = load_mlir(model, entry=entry)
        given = _accepted(program, files.read_arguments(program.parameters, inputs or []))
        sizes = samples.choose_sizes(program, given, _size_requests(tokens, size))
        with progress.stage("Compiling"):
            executable = compile(
                program, target=target, strict=strict, threads=threads, activations=activations
            )
        report = executable.explain(*(samples.placeholder(x, sizes) for x in program.parameters))
    else:
        _refuse("an MLIR file", inputs=inputs, size=size, entry=entry)
        report = _load(model, quantization, target, max_seq_len, threads, activations).explain(
            1 if tokens is None else tokens
        )
    listings = dict.fromkeys(f"\n\n{x.spec}\n\n{x.code}" for x in report.kernels if code)
    _emit([json.dumps(report.as_dict())] if as_json else [str(report), *listings], output)


@app.command()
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

    folder = output.expanduser()
    if _is_mlir(model):
        _refuse("a model", quantization=quantization, max_seq_len=max_seq_len)
        program = load_mlir(model, entry=entry)
        bound = files.read_arguments(program.parameters, bind or [])
        about = build_program(program, folder, target, bound, strict, activations)
    else:
        _refuse("an MLIR file", bind=bind, entry=entry)
        about = build_model(
            model, folder, target, Options.checked(quantization, max_seq_len, activations)
        )
    lines = (f"{human_bytes(size):>10}  {folder / name}" for name, size in about["files"].items())
    _emit([json.dumps(about) if as_json else "\n".join(lines)], None)


def _is_mlir(name: str) -> bool:
    lowered = name.lower()
    return lowered.endswith(".mlir") or (os.path.isfile(name) and not lowered.endswith(".gguf"))


@app.command()
def bench(
    model: Annotated[
        str | None,
        typer.Argument(help="Default: SmolLM2-135M on a CPU. --profile also takes an MLIR file."),
    ] = None,
    only: Annotated[str | None, typer.Option(help=BENCHMARKS)] = None,
    define: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Python that defines more formats to time."),
    ] = None,
    llama_bench: Annotated[
        str | None, typer.Option(help="llama.cpp's llama-bench, to compare with on a GGUF file.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns beside llama.cpp.")] = 3,
    write_random: Annotated[
        bool,
        typer.Option(
            "--write-random", help="Only write the GGUF file: Llama-3-8B's shape, in random Q4_0."
        ),
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel, beside its bound.")
    ] = False,
    tokens: Annotated[int | None, typer.Option(help="A profile's prompt. Default: 512.")] = None,
    batch: Annotated[int | None, typer.Option(help="Sequences in a profile's decode step.")] = None,
    size: Size = None,
    entry: Entry = None,
    quantization: Annotated[
        str | None, typer.Option(help="Default: q4f16_0, but none for a model that is profiled.")
    ] = None,
    target: Target = "auto",
    threads: Threads = None,
    activations: Activations = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Time generated kernels beside their peers, in turn, or each beside its bound."""
    from fusewright.bench import profile as profiles
    from fusewright.bench import suite
    from fusewright.bench.llama_cpp import random_file

    if write_random:
        if not model:
            raise Error("--write-random needs the name of the file to write")
        random_file.write(Path(model))
        return
    if define:
        runpy.run_path(str(define))
    results: suite.Results | profiles.Profile
    if not profile:
        _refuse("--profile", tokens=tokens, batch=batch, size=size, entry=entry)
    if profile and (only or llama_bench):
        raise Error("--profile goes with neither --only nor --llama-bench")
    if llama_bench:
        _refuse("a float checkpoint, which llama.cpp does not read", quantization=quantization)
        options = only, rounds, target, threads, activations
        results = suite.beside_llama_cpp(model, llama_bench, *options)
    elif not profile:
        _refuse("--profile and --llama-bench", activations=activations)
        results = suite.run(model, only, quantization, target, threads)
    elif model and _is_mlir(model):
        _refuse("a model", quantization=quantization, batch=batch)
        program = load_mlir(model, entry=entry)
        sizes = samples.choose_sizes(program, {}, _size_requests(tokens, size))
        with progress.stage("Compiling"):
            executable = compile(program, target=target, threads=threads, activations=activations)
        count = len(program.parameters)
        args = [samples.random_argument(program, i, sizes, 0) for i in range(count)]
        results = profiles.of_program(executable, args)
    else:
        _refuse("an MLIR file", size=size, entry=entry)
        quantization = quantization or (None if model else suite.DEFAULT_FORMAT)
        name = model or suite.DEFAULT_MODEL
        loaded = _load(name, quantization, target, None, threads, activations)
        results = profiles.of_model(loaded, tokens, 1 if batch is None else batch)
    _emit([json.dumps(results.as_dict()) if as_json else str(results)], output)


def _size_requests(tokens: int | None, size: list[str] | None) -> list[str]:
    return [*([] if tokens is None else [str(tokens)]), *(size or [])]


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise Error(f"`{name.replace('_', '-')}` is only for {kind}")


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
    gc.set_threshold(100_000)  # A start makes many objects that last, and little garbage.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="fusewright")
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
