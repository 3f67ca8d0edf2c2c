"""The system's C compiler, and the instruction sets that it is asked for."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import NamedTuple, TypeVar

from fusewright import cache
from fusewright.concurrency import atomic
from fusewright.errors import Error
from fusewright.shortage import out_of_memory, shows_shortage

T = TypeVar("T")

HERE = Path(__file__).parent

# Contraction makes the fused multiply-adds; NumPy's integers wrap; buffers change type.
FLAGS = "-O2 -std=gnu11 -shared -fPIC -w -ffp-contract=fast -fwrapv -fno-strict-aliasing"
FLAGS += " -fno-math-errno -Wno-psabi"
# Newer gcc would split the FMAs of some loops and not of others, which changes a sum's bits.
FLAGS += " --param=avoid-fma-max-bits=0"


class Isa(NamedTuple):
    name: str
    lanes: int
    flags: str
    registers: int = 16

    @property
    def is_arm(self) -> bool:
        return any(self.name == each.name for each in ARM_ISAS)

    @property
    def multiplies_byte_pairs(self) -> bool:
        """Whether it is x86 without VNNI, whose byte products are summed in 16 bits."""
        return "-mavx2" in self.flags and "vnni" not in self.flags


_AVX2 = "-mavx2 -mfma -mf16c"
ISAS = (
    Isa("avx512", 16, f"{_AVX2} -mavx512f -mavx512vl -mavx512bw -mavx512dq", 32),
    Isa("avx2", 8, _AVX2),
    Isa("portable", 4, ""),
)
# gcc's early scheduling spills registers, and outlined atomics need its library.
_ARM = "-fno-schedule-insns -mno-outline-atomics"
ARM_ISAS = (
    Isa("dotprod", 4, f"-march=armv8.2-a+dotprod {_ARM}", 32),
    Isa("neon", 4, f"-march=armv8-a {_ARM}", 32),
)
"""Best first. They get the same source and the same layouts, so one library can hold both."""


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else (["cc"], ["gcc"], ["clang"]):
        if found := shutil.which(command[0]):
            return [found, *command[1:]]
    problem = f"CC names {chosen[0]!r}, which is not a program" if chosen else "found no C compiler"
    raise Error(problem, hint="install gcc or clang (apt install gcc), or point CC at one")


class Failed(Error, OSError):
    """The disk may be the cause, so the cache tries its spare folder."""


def compiled(
    kind: str,
    command: Sequence[str],
    inputs: Mapping[str, bytes],
    suffix: str,
    read: Callable[[Path], T],
    failure: str,
    hint: str | None = None,
) -> T:
    """A compiler's output, by way of the cache. The command names its inputs, and "-" is stdin."""

    def write(path: Path) -> None:
        for name, data in {"-": b"", **inputs}.items():
            path.with_name(name).write_bytes(data)
        line = [str(path.with_name(x)) if x in inputs and x != "-" else x for x in command]
        status, said = _run([*line, "-o", str(path)], path.with_name("-"))
        if status == -signal.SIGINT:
            raise Error(f"{command[0]} was interrupted")
        if status == -signal.SIGKILL or (status and shows_shortage(said)):
            raise out_of_memory(f"{command[0]} ended with status {status}")
        if status:
            lines = f"{command[0]} {failure}, with status {status}", *said.splitlines()[:8]
            raise Failed("\n".join(lines), hint=hint)

    installed = os.stat(command[0])
    identity = platform.machine(), installed.st_size, installed.st_mtime_ns
    return cache.entry(kind, (identity, command, inputs), suffix, write, read)


def _run(line: list[str], stdin: Path) -> tuple[int, str]:
    # The compiler's own temporary files then go with the others, even if it is killed.
    variables = {**os.environ, "TMPDIR": str(stdin.parent)}
    # A child that is forked meanwhile must get no end of a pipe that we wait to see closed.
    with stdin.open("rb") as file, atomic:
        process = Popen(line, stdin=file, stdout=PIPE, stderr=STDOUT, env=variables)
    try:
        said = process.communicate()[0].decode(errors="replace")
    finally:
        process.terminate()
    return process.returncode, said


def load(source: str, flags: str = "") -> ctypes.CDLL:
    """Compiles C source to a shared library, and loads it."""
    options = *FLAGS.split(), *flags.split(), f"-I{HERE}", "-xc", "-", "-lm", "-pthread"
    hint = "CC must name gcc or clang, with the C library's headers, and the disk must have room"
    inputs = {"-": source.encode()}
    return compiled("cpu", [*compiler(), *options], inputs, ".so", _opened, "failed", hint)


def _opened(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise OSError(str(error).replace(str(path), "a library cannot be loaded")) from None


def function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
