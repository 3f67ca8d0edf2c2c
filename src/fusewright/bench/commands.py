"""Running a command for what it prints."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

from fusewright.errors import Error


def output_of(command: Sequence[object], launcher: Sequence[object] = (), **variables: str) -> str:
    line, environment = [*map(str, (*launcher, *command))], {**os.environ, **variables}
    try:
        done = subprocess.run(line, capture_output=True, errors="replace", env=environment)
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = "\n".join(done.stderr.splitlines()[-4:])
        raise Error(f"{command[0]} failed with status {done.returncode}\n{said}".strip())
    return done.stdout
