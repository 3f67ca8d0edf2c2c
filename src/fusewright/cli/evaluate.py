"""`fusewright eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fusewright.cli import flags
from fusewright.cli.streams import checked_output, emit, given_text, input_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fusewright.quantizer.compare import Cost


def evaluate(
    models: Annotated[list[str], Argument(help="Hub names, folders or GGUF files.")],
    against: Annotated[str, Option(help="The float model that they were made from.")],
    text: flags.Text = None,
    tokens: Annotated[int, Option(help="How many tokens of the text to use.")] = 4096,
    quantization: Annotated[
        list[str] | None, Option(help="Quantize the models as they load. Repeatable.")
    ] = None,
    activations: Annotated[str | None, Option(help="float, int8 or fp8. Default: float.")] = None,
    kv_cache: Annotated[
        str | None, Option(help="Quantize the KV cache: int8, fp8 or int4.")
    ] = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    plot: Annotated[
        Path | None, Option(help="Draw KL against size, as .svg, .png or .pdf.")
    ] = None,
    output: flags.Output = None,
    as_json: flags.Json = False,
) -> None:
    """Measure KL divergence, perplexity and top-token agreement against the float model."""
    from fusewright.files import plots
    from fusewright.quantizer.compare import compare_models

    read = input_names(*models, against, text)
    output = checked_output(output, read + input_names(plot))
    if plot:
        plots.require_drawable(plot := checked_output(plot, read) or plot)
    costs = compare_models(
        models,
        against,
        text=given_text(text),
        tokens=tokens,
        quantization=quantization or None,
        activations=activations,
        kv_cache=kv_cache,
        target=target,
        threads=threads,
    )
    emit([json.dumps([x._asdict() for x in costs]) if as_json else _table(costs)], output)
    if plot:
        plots.save(_figure(costs[:-1]), plot)


def _table(costs: "list[Cost]") -> str:
    rows = [("model", "MB", "KL", "perplexity", "same top token")]
    for x in costs:
        kl = "" if x is costs[-1] else f"{x.kl:#.3g} ± {x.kl_error:#.2g}"
        same = "" if x is costs[-1] else f"{x.agreement:.1%}"
        rows.append((x.model, f"{x.bytes / 1e6:.1f}", kl, f"{x.perplexity:.3f}", same))
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, rest, others)]) for name, *rest in rows)
    return "\n".join([*map(str.rstrip, lines), f"over {costs[-1].tokens:,} tokens"])


def _figure(costs: "list[Cost]") -> "Figure":
    from matplotlib.figure import Figure

    axes = (figure := Figure((7, 4.5), layout="constrained")).subplots()
    for x in costs:
        place = x.bytes / 1e6, max(x.kl, 1e-7)
        axes.errorbar(*place, yerr=x.kl_error, fmt="o", capsize=3)
        label = Path(x.model).name.removesuffix(".gguf")
        axes.annotate(label, place, (6, 3), textcoords="offset points", parse_math=False)
    axes.set(xlabel="Size, MB", ylabel="KL divergence from the float model", yscale="log")
    axes.margins(0.2, 0.1)
    axes.grid(which="both", alpha=0.3)
    return figure
