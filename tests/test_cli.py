"""The command, in a process of its own."""

import json
import os
import subprocess
import sys

import checkpoints
import pytest

import fusewright as fw


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("model"))


def command(*args, flags=(), **variables):
    variables = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0", **variables}
    line = [sys.executable, *flags, "-m", "fusewright", *map(str, args)]
    return subprocess.run(line, capture_output=True, env={**os.environ, **variables})


def test_generate_prints_only_the_text_and_never_imports_torch(folder, tmp_path):
    want = fw.load_model(folder, quantization="q4f16_0", target="cpu").generate("Hi", max_tokens=9)
    args = (
        "generate",
        folder,
        "Hi",
        "--quantization",
        "q4f16_0",
        "--max-tokens",
        9,
        "--target",
        "cpu",
    )
    for is_cold in (True, False):
        done = command(*args, flags=["-X", "importtime"], FUSEWRIGHT_CACHE=str(tmp_path))
        assert (done.returncode, done.stdout.decode()) == (0, want + "\n")
        assert (b"Compiling" in done.stderr) == is_cold
        assert not any(line.endswith(b" torch") for line in done.stderr.splitlines())
    command(*args, "--json", "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == {"text": want}


def test_explain(folder):
    table = command("explain", folder, "--target", "cpu", "--code").stdout.decode()
    assert all(x in table for x in ("13 launches", "attention", "llama.py:", "void kernel("))
    report = json.loads(
        command("explain", folder, "--target", "cpu", "--tokens", 99, "--json").stdout
    )
    assert report["launches"] == len(report["kernels"])
    assert "matmul, many rows" in {kernel["kind"] for kernel in report["kernels"]}


@pytest.mark.parametrize(
    ("args", "variables", "message"),
    [
        (["nobody/nothing", "x"], {}, "check the name"),
        (["./no/such/folder", "x"], {}, "there is no folder"),
        ([None, "x", "--quantization", "q4f16"], {}, "did you mean 'q4f16_0'"),
        ([None, "x", "--target", "cude"], {}, "did you mean 'cuda'"),
        ([None, "x", "--target", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "found no NVIDIA GPU"),
        ([None, "x"], {"PATH": "", "CC": ""}, "found no C compiler"),
        ([None, "x"], {"CC": "false"}, "CC must name gcc or clang"),
        ([None, "x"], {"FUSEWRIGHT_CACHE": "/dev/null/cache"}, "set FUSEWRIGHT_CACHE"),
        ([None, ""], {}, "the prompt is empty"),
        ([None, "too long", "--max-seq-len", 4], {}, "8 tokens, but max_seq_len is 4"),
    ],
)
def test_errors_are_short(folder, args, variables, message):
    done = command("generate", "--target", "cpu", args[0] or folder, *args[1:], **variables)
    said = done.stderr.decode().partition("error: ")[2]
    assert (done.returncode, done.stdout) == (1, b"")
    assert message in said
    assert len(said.splitlines()) <= 2
    assert b"Traceback" not in done.stderr
