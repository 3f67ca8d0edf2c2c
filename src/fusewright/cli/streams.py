"""Where commands read and write: stdin for `-`, and an output that is none of their inputs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from fusewright.errors import Error, human_bytes
from fusewright.paths import require_distinct, require_expendable

STDIN = "-"
MAX_TEXT = 128 << 20


def stdin_text(errors: str = "strict") -> str:
    return _decoded("stdin", sys.stdin.buffer.read(MAX_TEXT + 1) if sys.stdin else b"", errors)


def _decoded(name: object, data: bytes, errors: str = "strict") -> str:
    if len(data) > MAX_TEXT:
        raise Error(f"{name} is over the limit of {human_bytes(MAX_TEXT)}")
    try:
        return data.decode("utf-8-sig", errors).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Error(f"{name}: line {line} is not UTF-8", hint="convert it to UTF-8") from None


def given_text(file: Path | None) -> str | Path | None:
    """The text of stdin or of a pipe, such as `<(zcat text.gz)`. A file is left to be read."""
    with suppress(OSError):
        if file and str(file) != STDIN and file.is_fifo():
            with file.open("rb") as pipe:
                return _decoded(file, pipe.read(MAX_TEXT + 1))
    return stdin_text() if str(file) == STDIN else file


def input_names(*names: str | Path | None, inputs: Iterable[str] | None = None) -> list[str]:
    """The files and models that a command reads. `inputs` may be labelled, as in `x=FILE`."""
    found = [str(x) for x in names if x is not None]
    if inputs:
        from fusewright.cli.array_files import split_label

        found += (split_label(x)[1] for x in inputs)
    if found.count(STDIN) > 1:
        raise Error("`-` is given more than once, but stdin can be read only once")
    return found


def checked_output(output: Path | None, read: Iterable[str]) -> Path | None:
    """The file to write, or None for stdout. It may be none of the files that are `read`."""
    if output is None or str(output) == STDIN:
        return None
    output = Path(os.path.expanduser(output))
    require_distinct(output, (x for x in files_read(read) if not os.path.isdir(x)))
    require_expendable(output)
    return output


def files_read(names: Iterable[str]) -> Iterator[Path]:
    for name in names:
        path = Path("/dev/stdin" if name == STDIN else os.path.expanduser(name))
        yield path
        if os.path.isdir(path) or path.suffix.lower() == ".gguf":
            from fusewright.engine.load import files_of  # A program starts sooner without it.

            yield from files_of(path)


def emit(pieces: Iterable[str], output: Path | None) -> None:
    """Streams the pieces to stdout, or writes a file. If writing fails, it prints them."""
    if output is None or _is_stdout(output):
        for piece in chain(pieces, "\n"):
            print(piece, end="", flush=True)
        return
    text = "".join(pieces) + "\n"
    try:
        _write(output, text)
    except Error as error:
        print(text, end="")
        raise Error(f"{error.problem}; the result went to stdout") from None


def _is_stdout(output: Path) -> bool:
    with suppress(OSError):
        return output.is_symlink() and os.path.samestat(output.stat(), os.fstat(1))
    return False


def _write(output: Path, text: str) -> None:
    from fusewright.files.atomic import write_text

    if os.path.isfile(output) or not os.path.exists(output):
        write_text(output, text)
        return
    try:  # A pipe or a device holds nothing that could be lost.
        output.write_text(text, "utf-8")
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None
