"""The arguments and flags that commands share."""

from pathlib import Path
from typing import Annotated

import typer

ModelName = Annotated[
    str, typer.Argument(help="A Hugging Face hub name, a folder, a GGUF file or a built folder.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
Quantization = Annotated[str | None, typer.Option(help="A type for float weights, such as Q4_K_M.")]
Target = Annotated[
    str, typer.Option(help="auto, cpu, cuda, rocm, opencl or adreno; cuda:N or opencl:NAME.")
]
MaxSeqLen = Annotated[int | None, typer.Option(help="The most tokens in prompt and continuation.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: one for each core.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")]
Entry = Annotated[str | None, typer.Option(help="The MLIR function to use, if several are public.")]
Strict = Annotated[bool, typer.Option("--strict", help="Make a FusionWarning an error.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(help="Numbers, .npy, .npz, .safetensors or -, in order or as NAME=INPUT."),
]
Size = Annotated[
    list[str] | None,
    typer.Option(help="N for all dynamic sizes, x.1=N for one, x=1x8x64 for a shape. Repeatable."),
]
Text = Annotated[
    Path | None, typer.Option(help="A text file, or - for stdin. Default: the model samples one.")
]
Json = Annotated[bool, typer.Option("--json", help="Give the result as JSON.")]
MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate.")]
Invariant = Annotated[
    bool, typer.Option("--invariant", help="Same bits in any batch. On a CPU that always holds.")
]
Activations = Annotated[
    str | None, typer.Option(help="float, int8 or fp8. Quantized models on a CPU default to int8.")
]
