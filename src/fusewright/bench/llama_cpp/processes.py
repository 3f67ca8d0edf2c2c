"""Commands that are measured in processes of their own."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fusewright.bench.commands import output_of
from fusewright.errors import Error


class Launched(NamedTuple):
    first_output: float
    peak_bytes: float


def launch(command: Sequence[object], **variables: str) -> Launched:
    launcher = [sys.executable, "-I", Path(__file__).with_name("launcher.py")]
    return Launched(*map(float, output_of(command, launcher, **variables).split()))


@contextmanager
def busy_process() -> Iterator[None]:
    """Keeps one core busy. The child also ends if this process is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with subprocess.Popen([sys.executable, "-c", spin]) as child:
        try:
            yield
        finally:
            child.kill()


class OpenVino:
    """OpenVINO GenAI, which reads only some architectures and types of GGUF."""

    def __init__(self, file: str, threads: int):
        script = Path(__file__).with_name("openvino_rate.py")
        self._command = [sys.executable, "-P", script, file, threads]
        self._is_usable = find_spec("openvino_genai") is not None

    def rate(self, prompt: int, tokens: int) -> float:
        """Tokens a second. It is 0 if OpenVINO is not installed, or has failed on this file."""
        if self._is_usable:
            try:
                return float(output_of([*self._command, prompt, tokens]).rsplit(maxsplit=1)[-1])
            except (Error, ValueError, IndexError) as error:
                self._is_usable, cause = False, str(error).strip().rpartition("\n")[2]
                warnings.warn(f"OpenVINO GenAI is left out: {cause}", stacklevel=1)
        return 0


class LlamaBench:
    def __init__(self, program: str, file: str, threads: int):
        if not (found := shutil.which(program)):
            raise Error(f"`llama-bench` names {program!r}, which is not a program")
        # With no layer on a GPU, any build of it runs on the CPU.
        self._command = [found, "-m", file, "-t", threads, "-ngl", 0, "-r", 1, "-o", "jsonl"]

    def command(self, prompt: int, tokens: int, *flags: object) -> list[object]:
        return [*self._command, "-p", prompt, "-n", tokens, *flags]

    def rate(self, prompt: int, tokens: int, *flags: object) -> float:
        """Tokens a second, with flash attention or without, whichever is faster."""
        lines = output_of(self.command(prompt, tokens, "-fa", "0,1", *flags)).splitlines()
        try:
            return max(float(json.loads(line)["avg_ts"]) for line in lines)
        except (ValueError, LookupError, TypeError):
            raise Error(f"{self._command[0]} did not print llama-bench's results") from None
