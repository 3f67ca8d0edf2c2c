"""The benchmarks' bookkeeping. Nothing here depends on how fast anything is."""

import json
import mmap
import sys

import pytest
import torch
from typer.testing import CliRunner

import fusewright as fw
from fusewright.bench import calls, ceilings, profile, speculation
from fusewright.bench.llama_cpp import processes, random_file, shapes
from fusewright.cli import app
from tests import ROOT
from tests.support import checkpoints, engines
from tests.support.arrays import random

EXAMPLES = ROOT / "examples" / "mlir"


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(profile, "SECONDS", 0)
    monkeypatch.setattr(ceilings, "UNCACHED_BYTES", 4 << 20)
    monkeypatch.setattr(ceilings, "ARITHMETIC_TASKS", 2)


def bench(*args):
    line = ["bench", "--target=cpu", "--json", *map(str, args)]
    return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)


def test_a_profile_accounts_for_every_launch_of_a_model(tmp_path):
    folder = checkpoints.save(tmp_path)
    result = bench(folder, "--profile", "--tokens=20")
    model = fw.load_model(folder, target="cpu", max_seq_len=32)
    for rows, tokens in zip(result["plans"].values(), (20, 1), strict=True):
        kernels = model.explain(tokens).kernels
        assert len(rows) < sum(x["runs"] for x in rows) == len(kernels)
        pairs = sum(range(1, 21)) if tokens == 20 else 21  # Those that a causal mask leaves.
        done = (
            x.flops * pairs // (tokens * 32) if x.kind == "attention" else x.flops for x in kernels
        )
        assert sum(x["runs"] * x["flops"] for x in rows) == sum(done)
        for x in rows:
            bounds = x["bytes"] / result["read_rate"], x["flops"] / result["peaks"][x["products"]]
            assert x["bound"] == max(bounds) and 0 < x["seconds"] < 60


def test_a_profile_of_mlir_follows_its_sizes():
    def flops(size):
        (rows,) = bench(EXAMPLES / "int4_gemm_zeros.mlir", "--profile", size)["plans"].values()
        return sum(x["flops"] for x in rows)

    # Both the rows and the columns are open.
    assert flops("--size=6") == 9 * flops("--size=2")


def test_the_benchmark_of_calls_would_show_a_leak(monkeypatch):
    kept, call = [], fw.Executable.__call__

    def leaking(*args):
        kept.append(pages := mmap.mmap(-1, 4 << 20))
        pages.write(bytes(len(pages)))
        return call(*args)

    monkeypatch.setattr(fw.Executable, "__call__", leaking)
    monkeypatch.setattr(calls, "WARM_UP", 2)
    monkeypatch.setattr(calls, "CALLS", 10)
    fixed, changing = bench("--only=calls", "--target=cpu:portable")["results"]
    assert all(x["ours"] - x["peer"] > 30 for x in (fixed, changing))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only Triton's interpreter cannot")
def test_a_target_that_cannot_time_its_kernels_says_so():
    x = random((4,))
    executable = fw.compile(fw.trace(lambda x: x + 1, x), target="cuda")
    with pytest.raises(fw.Error, match="cannot time its kernels"):
        profile.of_program(executable, [x])


@pytest.fixture
def random_gguf(tmp_path, monkeypatch):
    layer = shapes._norms(64, "attn ffn") | shapes._attention(64, 4, 2, 16) | shapes._mlp(64, 96)
    small = shapes.ModelShape("llama", 2000, False, shapes._keys(64, 96, 4, 2, 16), [layer] * 2)
    monkeypatch.setitem(shapes.SHAPES, "small", small)
    random_file.write(path := tmp_path / "random.gguf", "small")
    return path


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path


def test_the_comparison_gives_both_sides_the_same_work(random_gguf, tmp_path, monkeypatch):
    said = """echo '{"avg_ts": 5}'; echo '{"avg_ts": 7}'"""
    peer = script(tmp_path / "peer", f'echo "$@" >> {tmp_path}/calls; {said}')
    steps = engines.watch_steps(monkeypatch)
    result = bench(random_gguf, "--llama-bench", peer, "--rounds=1", "--threads=2")
    assert [x["peer"] for x in result["results"] if x["peer_name"] == "llama.cpp"] == [7, 7]
    # Each part warms up first. A prompt of one word follows the mark that starts a text.
    assert [length for ((_, length),) in steps] == [512, 512, 2, 1, 2, *[1] * 127]
    first, second = (tmp_path / "calls").read_text().splitlines()
    assert f"-m {random_gguf} -t 2 " in first and "-p 512 -n 0" in first and "-p 0 -n 128" in second


OPENVINO = """
import sys, types
class LLMPipeline:
    def __init__(self, file, device, INFERENCE_NUM_THREADS):
        assert sys.modules["openvino_telemetry"] is None
        assert file.endswith("random.gguf"), "an unknown type"
        self.log = open(file + ".calls", "a", buffering=1)
        print(device, INFERENCE_NUM_THREADS, file=self.log)
    def generate(self, ids, max_new_tokens, ignore_eos, do_sample):
        print(ids.size, max_new_tokens, file=self.log)
        return types.SimpleNamespace(tokens=[[0] * max_new_tokens])
"""


def test_openvino_is_a_peer_where_it_is_installed(random_gguf, tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text("def Tensor(x): return x")
    (tmp_path / "openvino_genai.py").write_text(OPENVINO)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    peer = script(tmp_path / "peer", """echo '{"avg_ts": 5}'""")
    flags = "--rounds=1", "--threads=2", "--only=prefill,decode,rows"
    results = bench(random_gguf, "--llama-bench", peer, *flags)["results"]
    peers = ["llama.cpp", "OpenVINO"]
    want = [*peers, "int8 peak", *peers, "read rate", *["one row"] * 3]
    assert [x["peer_name"] for x in results] == want
    calls = (tmp_path / "random.gguf.calls").read_text().splitlines()
    assert calls == ["CPU 2", "512 1", "512 1", "CPU 2", "1 2", "1 128"]
    with pytest.warns(UserWarning, match="left out: AssertionError: an unknown type"):
        assert processes.OpenVino("other.gguf", 1).rate(8, 0) == 0


def test_a_draft_is_timed_beside_llama_server(random_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "TOKENS", 20)
    monkeypatch.setattr(speculation, "prompt_ids", lambda *_: [7, 8, 9] * 3)
    peer = script(tmp_path / "llama-bench", "")
    (tmp_path / "server.py").write_text(LLAMA_SERVER)
    given = random_gguf, "--llama-bench", peer, "--rounds=1", f"--draft={random_gguf}"
    with pytest.raises(fw.Error, match=r"this benchmark needs .*llama-server"):
        bench(*given, "--only=draft")
    script(tmp_path / "llama-server", f'exec {sys.executable} {tmp_path}/server.py "$@"')
    results = bench(*given, "--only=draft,lookup")["results"]
    assert [x["peer"] for x in results[:4]] == [30, 150] * 2
    assert [x["peer_name"] for x in results[4:]] == ["plain decoding"] * 4


LLAMA_SERVER = """
import http.server, json, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, answer={"status": "ok"}):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps(answer).encode())

    def do_POST(self):
        tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n_predict"]
        self.do_GET({"timings": {"predicted_per_second": tokens + 10 * ("-md" in sys.argv)}})

http.server.HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""


def test_random_weights_keep_activations_in_range(random_gguf):
    logits = fw.load_model(random_gguf, target="cpu").logits(range(50))
    assert 0.5 < logits.std() < 2
    with pytest.raises(fw.Error, match="exists already"):
        random_file.write(random_gguf, "small")


@pytest.mark.parametrize(
    ("body", "problem"),
    [(None, "not a program"), ("echo broken >&2; exit 3", "status 3\nbroken"), ("echo", "did not")],
)
def test_a_peer_that_fails_is_reported(body, problem, tmp_path):
    peer = script(tmp_path / "peer", body) if body else tmp_path / "absent"
    with pytest.raises(fw.Error, match=problem):
        processes.LlamaBench(str(peer), "model.gguf", 1).rate(1, 0)


def test_a_launch_measures_the_child_alone():
    def peak(size):
        return processes.launch([sys.executable, "-c", f"print(len(b'x' * {size}))"]).peak_bytes

    assert peak(0) < 50e6 < 100e6 < peak(100_000_000) < 150e6
