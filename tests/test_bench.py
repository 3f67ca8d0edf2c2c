"""The benchmarks' bookkeeping. Nothing here depends on how fast anything is."""

import json
from pathlib import Path

import checkpoints
import pytest
from support import random
from typer.testing import CliRunner

import fusewright as fw
from fusewright.bench import ceilings, profile
from fusewright.cli import app

EXAMPLES = Path(__file__).parents[1] / "examples" / "mlir"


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
    model = fw.load_model(folder, target="cpu", max_seq_len=21)
    for rows, tokens in zip(result["plans"].values(), (20, 1), strict=True):
        kernels = model.explain(tokens).kernels
        assert len(rows) < sum(x["runs"] for x in rows) == len(kernels)
        assert sum(x["runs"] * x["flops"] for x in rows) == sum(x.flops for x in kernels)
        for x in rows:
            bounds = x["bytes"] / result["read_rate"], x["flops"] / result["peaks"][x["products"]]
            assert x["bound"] == max(bounds) and 0 < x["seconds"] < 60


def test_a_profile_of_mlir_follows_its_sizes():
    def flops(size):
        (rows,) = bench(EXAMPLES / "int4_gemm_zeros.mlir", "--profile", size)["plans"].values()
        return sum(x["flops"] for x in rows)

    # Both the rows and the columns are open.
    assert flops("--size=6") == 9 * flops("--size=2")


def test_a_target_that_cannot_time_its_kernels_says_so():
    x = random((4,))
    executable = fw.compile(fw.trace(lambda x: x + 1, x), target="cuda")
    with pytest.raises(fw.Error, match="cannot time its kernels"):
        profile.of_program(executable, [x])
