"""The `fusewright` command. Results go to stdout, and everything else to stderr.

Each command imports the compiler only once it runs, so that `--help` is quick.
"""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

from fusewright import __version__
from fusewright.cli import (
    bench,
    build,
    cache,
    doctor,
    evaluate,
    explain,
    generate,
    quantize,
    run,
    serve,
)
from fusewright.cli.interrupt import interruptible
from fusewright.errors import Error
from fusewright.shortage import require_room_to_start, shortage_reported


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] == ["--version"]:
            typer.echo(f"fusewright {__version__}")
            ctx.exit()
        # To parse even this much, typer would import its validators.
        if args[1:] == ["--help"] and (command := self.commands.get(args[0])):
            typer.echo(command.get_help(typer.Context(command, ctx, args[0])))
            ctx.exit()
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="A tensor compiler for quantized language models.",
    epilog="fusewright --version gives the version.",
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate.generate,
    "chat": generate.chat,
    "serve": serve.serve,
    "quantize": quantize.quantize,
    "eval": evaluate.evaluate,
    "run": run.run,
    "explain": explain.explain,
    "build": build.build,
    "bench": bench.bench,
    "doctor": doctor.doctor,
    "cache": cache.cache,
}
for name, command in _COMMANDS.items():
    app.command(name, short_help=command.__doc__)(command)


def main() -> None:
    # Only a benchmark's peers use BLAS. Its threads reserve memory, and spin if they get none.
    if "bench" not in sys.argv[1:2]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # A start makes many objects that last, and little garbage.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        require_room_to_start()
        with shortage_reported(), interruptible():
            app(prog_name="fusewright")
    except Error as error:
        sys.exit(f"error: {error}")
