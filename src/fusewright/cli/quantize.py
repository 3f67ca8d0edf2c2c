"""`fusewright quantize`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusewright.cli import flags
from fusewright.cli.streams import STDIN, checked_output, emit, given_text, input_names
from fusewright.errors import Error


def quantize(
    model: Annotated[str, Argument(help="A float model: a hub name, a folder or a GGUF file.")],
    output: Annotated[
        Path, Option("--output", "-o", help="A .gguf file, or a folder for W4A16 and W8A16.")
    ],
    type: Annotated[
        str | None, Option(help="One of llama.cpp's types, W4A16 or W8A16. Default: Q4_K_M.")
    ] = None,
    bits: Annotated[float | None, Option(help="A budget of so many bits for each weight.")] = None,
    size: Annotated[str | None, Option(help="A budget for the file, such as 92MB.")] = None,
    text: flags.Text = None,
    tokens: Annotated[int | None, Option(help="How many tokens to calibrate on.")] = None,
    seed: Annotated[int, Option(help="Picks the text that the model samples.")] = 0,
    calibrate: Annotated[bool, Option(help="Without it, weights round to the nearest.")] = True,
    rescale: Annotated[bool, Option(help="Without it, the model's LoRA adapters fit.")] = True,
    target: flags.Target = "cpu",
    threads: flags.Threads = None,
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Quantize a model with calibration, into GGUF or compressed-tensors."""
    from fusewright.quantizer.quantize import quantize_model

    if str(output) == STDIN:
        raise Error("a quantized model cannot go to stdout", hint="name a .gguf file")
    checked_output(output, input_names(model, text))
    written = quantize_model(
        model,
        output,
        type=type,
        bits=bits,
        size=size,
        text=given_text(text),
        tokens=tokens,
        seed=seed,
        calibrate=calibrate,
        rescale=rescale,
        target=target,
        threads=threads,
        revision=revision,
    )
    counts = ", ".join(f"{n} in {x}" for x, n in Counter(written.types.values()).most_common())
    summary = f"{written.path}: {written.bytes / 1e6:.1f} MB, {written.bits:.2f} bits a weight"
    record = written._asdict() | {"path": str(written.path)}
    emit([json.dumps(record) if as_json else f"{summary}; tensors: {counts}"], None)
