"""Real server processes on loopback. Run as a script, this file is one whose steps can be upset."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

PATIENCE = 240
NAME = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

        def port():
            assert process.poll() is None, self.log
            return re.search(r"Serving .* at http://.*:(\d+)/v1", self.log)

        self.port = int(until(port)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def client(self, key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def start(self, path, body=None, **headers):
        """Sends a request, and gives its connection. A dict gets the model's name."""
        data = json.dumps({"model": NAME} | body) if isinstance(body, dict) else body
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        return finished(self.start(path, body, **headers))

    def raw(self, data):
        """A socket that has sent these bytes, and has little room for an answer."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def metric(self, name, **headers):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics", **headers)[1])
        name = name if name.startswith("process") else f"fusewright_{name}"
        return sum(x.value for each in families for x in each.samples if x.name == name)

    @contextmanager
    def steps(self, manner):
        """Makes each step "slow", "held" until the block ends, "broken", or "broken once"."""
        (file := self._folder / manner).touch()
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def finished(connection):
    """The status, and the body as JSON if it is that."""
    try:
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text
    finally:
        connection.close()


def posted(path, body, length=None):
    data = json.dumps({"model": NAME} | body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


def placement():
    """Options for `load_model`: a GPU if there is one, with replies that no batch changes."""
    import torch

    return {"target": "cuda" if torch.cuda.is_available() else "cpu", "invariant": True}


@contextmanager
def running(model, *flags, launcher=(), **variables):
    """With "--threads" among the flags, it is the plain command, with the target of its choice."""
    program = ["-m", "fusewright"] if "--threads" in flags else [__file__]
    placed = [f"--target={placement()['target']}", "--invariant", "--threads=1"]
    usual = [] if "--threads" in flags else placed
    line = [*launcher, *program, "serve", model, "--port=0", f"--name={NAME}", *usual, *flags]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        env = os.environ | variables | {"STEPS": folder}
        process = subprocess.Popen(
            [sys.executable, *map(str, line)], stdout=log, stderr=log, env=env
        )
        try:
            yield Server(process, Path(folder))
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def main():
    from fusewright import cli
    from fusewright.backends.cpu.backend import CpuBackend
    from fusewright.backends.interface import Fetch
    from fusewright.engine import loop
    from fusewright.engine.forward import Forward

    folder, run = Path(os.environ["STEPS"]), Forward.run

    def upset(self, spans):
        tokens = max(x.wanted if x.is_decoding else 1 for x in spans)  # So a draft gains nothing.
        time.sleep(0.02 * tokens * (folder / "slow").exists())
        until(lambda: not (folder / "held").exists())
        if (folder / "broken").exists() or (folder / "broken once").exists():
            (folder / "broken once").unlink(missing_ok=True)
            raise RuntimeError("the device is lost")
        return run(self, spans)

    Forward.run = upset
    loop.MAX_SEQUENCES = loop.MAX_ON_HOST  # So that one request can fill a GPU's step too.
    if os.environ.get("RUNS_AHEAD"):
        CpuBackend.fetch = lambda _, x: Fetch(x.copy().tolist, int)
        CpuBackend.finish = lambda _: None
    cli.main()


if __name__ == "__main__":
    main()
