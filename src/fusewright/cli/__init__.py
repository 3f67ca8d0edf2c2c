"""The `fusewright` command. Results go to stdout, and everything else to stderr."""

import gc
import sys
import warnings

import typer

from fusewright.cli import bench, build, explain, generate, run
from fusewright.errors import Error

app = typer.Typer(
    help="A tensor compiler for quantized language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    generate.generate,
    generate.chat,
    run.run,
    explain.explain,
    build.build,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(100_000)  # A start makes many objects that last, and little garbage.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="fusewright")
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
