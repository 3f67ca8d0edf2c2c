"""The system's C compiler, and the instruction sets that it is asked for."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from fusewright import cache
from fusewright.errors import Error

HERE = Path(__file__).parent

# Contraction makes the fused multiply-adds; NumPy's integers wrap; buffers change type.
FLAGS = "-O2 -std=gnu11 -shared -fPIC -w -ffp-contract=fast -fwrapv -fno-strict-aliasing"
FLAGS += " -fno-math-errno -Wno-psabi"


class Isa(NamedTuple):
    name: str
    lanes: int
    flags: str
    registers: int = 16

    @property
    def is_arm(self) -> bool:
        return any(self.name == each.name for each in ARM_ISAS)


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


def build(source: str, flags: str = "") -> Path:
    """A shared library, from the cache if it is there."""
    program, *given = compiler()
    options = [*given, *FLAGS.split(), *flags.split()]

    def write(path: Path) -> None:
        command = [program, *options, f"-I{HERE}", "-xc", "-", "-o", str(path), "-lm", "-pthread"]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            said = "\n".join(done.stderr.splitlines()[:8])
            hint = "CC must name gcc or clang, with the C library's headers installed"
            raise Error(
                f"{program} failed with status {done.returncode}\n{said}".strip(), hint=hint
            )

    installed = os.stat(program)
    identity = platform.machine(), program, installed.st_size, installed.st_mtime_ns
    return cache.entry("cpu", (identity, options, source), ".so", write)


def load(source: str, flags: str = "") -> ctypes.CDLL:
    path = build(source, flags)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        hint = "delete that file, or set FUSEWRIGHT_CACHE to a folder that may hold programs"
        raise Error(f"cannot load a kernel library: {error}", hint=hint) from None


def function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
