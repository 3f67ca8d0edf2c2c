"""llama.cpp's server, since `llama-bench` takes no draft model."""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from fusewright.errors import Error

HOST, PATIENCE = "127.0.0.1", 600


@contextmanager
def llama_server(
    llama_bench: str, flags: Sequence[object]
) -> Iterator[Callable[[list[int], int], float]]:
    """Starts the one beside `llama_bench`. Gives the tokens a second of a greedy reply, by it."""
    program = Path(shutil.which(llama_bench) or llama_bench).with_name("llama-server")
    if not shutil.which(program):
        raise Error(f"this benchmark needs {program}", hint="build llama.cpp's target llama-server")
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, (program, *flags, "--host", HOST, "--port", port))]

    def rate(prompt: list[int], tokens: int) -> float:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": False}
        try:
            return float(_ask(port, "/completion", body)["timings"]["predicted_per_second"])
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise Error(f"{program} did not time a reply: {error!r}") from None

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as child,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not _is_ready(port):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read().decode(errors="replace").splitlines()[-4:]
                    raise Error("\n".join([f"{program} did not start", *said]))
                time.sleep(0.1)
            yield rate
        finally:
            child.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError, HTTPException, ValueError):
        return bool(_ask(port, "/health").get("status") == "ok")
    return False


def _ask(port: int, path: str, body: object = None) -> Any:
    with closing(HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
        data, headers = body and json.dumps(body), {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, data, headers)  # type: ignore[arg-type]
        return json.load(connection.getresponse())
