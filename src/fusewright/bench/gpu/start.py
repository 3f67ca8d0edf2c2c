"""The time from a process's launch to its first token, on an empty cache and on a warm one."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from fusewright.bench.commands import output_of
from fusewright.bench.timing import Result, seconds


def start(target: str) -> Iterator[Result]:
    command = [sys.executable, "-m", __name__, target]
    imported = seconds(lambda: output_of([sys.executable, "-c", "import os, torch; os._exit(0)"]))
    with tempfile.TemporaryDirectory() as folder:
        for name in ("an empty cache", "a warm cache, reading weights aside"):
            launched = time.time()
            said = output_of(command, FUSEWRIGHT_CACHE=folder, TRITON_CACHE_DIR=folder)
            ended, reading = map(float, said.split())
            waited = ended - launched - (reading if "warm" in name else 0)
            yield Result(
                f"8B, first token on {name}", "s", waited, "importing torch", imported, True
            )


def _first_token(target: str) -> None:
    """Prints when it came, and for how many seconds weights were being copied to the GPU."""
    from fusewright.bench.gpu.shaped import Shaped
    from fusewright.driver.targets import backend_for
    from fusewright.engine.batch import Batch
    from fusewright.engine.load import DEFAULT_SEQ_LEN, executable_for
    from fusewright.models import architecture

    backend: Any = backend_for(target)
    checkpoint, copy, copying = Shaped(), backend.copy, list[float]()

    def timed_copy(array: Any) -> Any:
        before, memory = time.time(), copy(array)
        copying.append(time.time() - before)
        return memory

    backend.copy = timed_copy
    executable = executable_for(checkpoint, architecture(checkpoint.config), None, backend, None)
    reading = sum(copying)
    Batch(executable, 1, DEFAULT_SEQ_LEN).prefill(0, range(8)).best.tolist()
    print(time.time(), reading)


if __name__ == "__main__":
    _first_token(sys.argv[1])
