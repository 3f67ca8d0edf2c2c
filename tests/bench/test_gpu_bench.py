"""The GPU's profile and benchmarks: their bookkeeping on stand-ins, and a run on a real card."""

import json
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.backends.cuda import backend as cuda_backend
from fusewright.backends.cuda.runtime import device, timer
from fusewright.backends.cuda.runtime.launch import Cubin
from fusewright.backends.interface import Kernel
from fusewright.backends.triton import target as finder
from fusewright.bench import cuda_ceilings, profile, suite
from fusewright.bench.gpu import peer_kernels, peers, random_llama, steps, vllm_engine
from fusewright.driver.executable import runner_of
from fusewright.ir.index import ONE
from tests.conftest import HAS_GPU
from tests.support import cuda_driver
from tests.support.arrays import random

STAMP_NS, KERNEL_NS, CEILING_NS = 900, 4000, 1_000_000
TYPES = "f32", "f16", "bf16", "tf32", "int8", "fp8"
on_a_stand_in = pytest.mark.skipif(HAS_GPU, reason="a real driver has been started")


class IdleBackend(cuda_backend.CudaBackend):
    """It compiles nothing, and its kernels only take time."""

    def generate(self, spec):
        return Kernel.of(spec, "", ONE)

    def anticipate(self, specs):
        pass

    prepare = anticipate

    def cubin(self, kernel, unaligned, wide):
        return Cubin(type("Code", (), {"dtypes": kernel.dtypes}), "kernel", 128, 0, True)


class ClockedDriver(cuda_driver.Driver):
    """A stamp takes `STAMP_NS`, and a program's kernel `KERNEL_NS` times its number from 1."""

    def __init__(self):
        super().__init__(run=self._run)
        self.now = 10**18

    def _run(self, launch):
        if launch.function.symbol == b"stamp":
            self.now += STAMP_NS
            cuda_driver.bytes_at(launch.arguments[0], 8).view(np.int64)[0] = self.now
        elif launch.function.symbol == b"ceiling":
            self.now += CEILING_NS
        else:
            number = launch.arguments[len(launch.function.code.dtypes) + 3]
            self.now += KERNEL_NS * (number + 1)

    def doDeviceGetName(self, length, number):
        return b"Stand-in\0".ljust(length)

    def doDeviceGetAttribute(self, name, number):
        return 1 << 16 if "L2" in name else super().doDeviceGetAttribute(name, number)


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(finder, "is_interpreting", lambda: False)
    monkeypatch.setattr(cuda_backend, "CudaBackend", IdleBackend)
    monkeypatch.setattr(cuda_ceilings, "LEAST_UNCACHED_BYTES", 1 << 20)
    monkeypatch.setattr(profile, "SECONDS", 0)
    yield ClockedDriver().install(monkeypatch)
    cuda_driver.forget()


def chain(x, launches, **options):
    def function(x):
        for _ in range(launches - 1):
            x = fw.materialize(x * 0.5)[::-1]
        return x + 1

    return fw.compile(fw.trace(function, x), target="cuda", **options)


@on_a_stand_in
@pytest.mark.parametrize("launches", [1, 3])
def test_a_profile_leaves_out_what_its_stamps_cost(driver, launches):
    x = random((8,))
    report, timings = profile.of_launches(chain(x, launches), [x])
    assert timings.seconds == pytest.approx([KERNEL_NS * 1e-9 * (i + 1) for i in range(launches)])
    assert timings.read_rate == pytest.approx(cuda_ceilings.READ_BYTES / CEILING_NS * 1e9)
    assert "cuda:0, Stand-in: reads" in str(profile.summary(report, timings))
    assert all(x.pdl for x in driver.launches if x.function.symbol == b"stamp")
    assert len(driver.called("cuGraphExecDestroy")) == len(driver.called("cuGraphInstantiate"))


@on_a_stand_in
def test_an_empty_grid_is_not_launched(driver):
    card = device.device_numbered(0)
    with card.context.current():
        card.launcher.launch([(card.function(timer.stamp_kernel(90)), 0, (), (0,))], [], 0)
    assert not driver.launches


@on_a_stand_in
def test_a_copy_waits_only_for_memory_that_may_be_pinned(driver):
    backend, own = cuda_backend.CudaBackend(0), np.arange(8)
    for array, waits in ((own, 0), (own[2:], 0), (np.frombuffer(bytes(8), np.uint8), 1)):
        driver.calls.clear()
        backend.copy(array)
        assert len(driver.called("cuStreamSynchronize")) == waits


@pytest.mark.skipif(not find_spec("triton"), reason="Triton brings ptxas")
@pytest.mark.parametrize("capability", [75, 80, 89, 90])
def test_the_ptx_assembles_and_counts_its_operations(capability, tmp_path):
    ptxas = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    loops = [cuda_ceilings.multiply_kernel(x, capability) for x in TYPES]
    for kernel, operations in loops:
        ptx = kernel.code.decode()
        tiles = [np.prod([*map(int, x)]) for x in re.findall(r"\.m(\d+)n(\d+)k(\d+)", ptx)]
        each_thread = sum(tiles) / (128 if "wgmma" in ptx else 32) + ptx.count("fma.rn")
        assert operations == 2 * each_thread * kernel.threads
    others = timer.stamp_kernel(capability), cuda_ceilings.read_kernel()
    for kernel in {*others, *(kernel for kernel, _ in loops)}:
        (source := tmp_path / "kernel.ptx").write_bytes(kernel.code)
        name = f"sm_{capability}{'a' * (capability == 90)}"
        command = [ptxas, f"-arch={name}", source, "-o", tmp_path / "kernel.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


@on_a_stand_in
@pytest.mark.parametrize(
    ("part", "missing"), [("matmul", "torch"), ("marlin", "torch"), ("vllm-marlin", "vLLM")]
)
def test_a_missing_peer_is_named(driver, monkeypatch, part, missing):
    for module in (suite, vllm_engine):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    with pytest.raises(fw.Error, match=f"{missing}, which is not installed\nhint: pip install"):
        suite.run(None, part, None, "cuda", None)


def test_the_suite_lists_the_parts_that_need_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    assert tuple(suite._parts_in_torch("cuda")) == suite.IN_TORCH


@pytest.fixture
def matmuls_on_the_cpu(monkeypatch):
    small = {"DEVICE": "cpu", "SHAPES": [(128, 64), (256, 64)], "ROWS": (1,), "ROTATED_BYTES": 1}
    for name, value in small.items():
        monkeypatch.setattr(peers, name, value)
    monkeypatch.setattr(peers, "graph_timer", lambda calls: lambda: 1.0)


@pytest.mark.parametrize(("group", "format"), [(32, "q4f16_0"), (128, "gptq")])
def test_a_peer_is_left_out_where_it_is_wrong(matmuls_on_the_cpu, monkeypatch, group, format):
    def prepare(codes, scales):
        return peer_kernels.cublas(codes + (len(codes) == 128), scales)

    monkeypatch.setitem(peers.PEERS, "it", peers.Peer("It", prepare, lambda: None, group))
    with pytest.warns(UserWarning, match=r"It is left out at \(128, 64\).*is wrong"):
        (result,) = peers.beside("cpu", "it")
    assert (result.name, result.peer_name) == (f"256 x 64 {format}, 1 row", "It")
    monkeypatch.setattr(peers, "SHAPES", [(128, 64)])
    with pytest.warns(UserWarning), pytest.raises(fw.Error, match="failed at every shape"):
        list(peers.beside("cpu", "it"))


def test_a_library_that_is_not_vllms_is_refused(monkeypatch):
    monkeypatch.setenv(peer_kernels.LIBRARY_VARIABLE, __file__)
    with pytest.raises(fw.Error, match="cannot load vLLM's kernels"):
        peer_kernels.vllm_ops.__wrapped__()


def test_a_step_reads_the_published_number_of_weights():
    weights = {x: steps.step_bytes(x)[0] / steps.BYTES_PER_WEIGHT for x in random_llama.SHAPES}
    assert weights == pytest.approx({"8B": 7.505e9, "1B": 1.236e9, "0.6B": 0.596e9}, rel=1e-3)
    assert steps.step_bytes("8B")[1] == 512 * (128 << 10)


FAKE_VLLM = """
    import json, os, time
    from types import SimpleNamespace as Bag

    SamplingParams = Bag

    class LLM:
        def __init__(self, model, **options):
            config = json.load(open(f"{model}/config.json"))
            assert config["quantization_config"]["bits"] == 4 and os.environ["VLLM_NO_USAGE_STATS"]
            print("Using MarlinLinearKernel for GPTQ")
            self.now = 0
            time.perf_counter = lambda: self.now

        def collective_rpc(self, name):
            return [1000]

        def generate(self, prompts, params, use_tqdm):
            self.now += 7 + params.max_tokens / 100
            return [Bag(outputs=[Bag(token_ids=[0] * params.max_tokens)]) for _ in prompts]
"""


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    return lambda source: (tmp_path / "vllm.py").write_text(textwrap.dedent(source))


def test_decode_is_checked_and_timed_beside_vllm(install_vllm, monkeypatch):
    install_vllm(FAKE_VLLM)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256}
    monkeypatch.setitem(random_llama.SHAPES, "8B", random_llama.SHAPES["0.6B"] | small)
    brief = {"IDS": range(256), "CACHED": 160, "STEPS": 2, "SEQUENCES": (1, 2), "BESIDE_VLLM": [2]}
    brief |= {"PREFILL": vllm_engine.Load(1, 20, 1), "SERVED": vllm_engine.Load(2, 3, 4)}
    for name, value in brief.items():
        monkeypatch.setattr(steps, name, value)
    monkeypatch.setattr(steps, "_read_rate", lambda target: 3 * sum(steps.step_bytes("8B")))
    one, two = steps.decode("cpu", "8B")
    assert one.peer == 3 and two.peer == pytest.approx(1e6 / one.ours)
    rate, prefill, served, _ = steps.beside_vllm("cpu", "marlin")
    assert (rate.ours, rate.peer) == pytest.approx((2e6 / two.ours, 200))
    assert (prefill.peer, served.peer) == pytest.approx((20 / 7.01, 8 / 7.04))
    with pytest.raises(fw.Error, match="did not choose Machete"):
        list(steps.beside_vllm("cpu", "machete"))


def test_vllms_failure_is_quoted(install_vllm):
    install_vllm("print('ValueError: no room'); print('more\\n' * 50); raise SystemExit(3)")
    with pytest.raises(fw.Error, match="status 3\nValueError: no room"):
        vllm_engine.measure("marlin", {}, 512, [1])


@pytest.mark.gpu
def test_the_ceilings_run_on_a_gpu():
    card = device.device_numbered(0)
    rates = {x: cuda_ceilings.peak(card, x)() for x in TYPES}
    rates |= {
        "memory": cuda_ceilings.read_rate(card)(),
        "L2": cuda_ceilings.read_rate(card, 1 << 24)(),
    }
    print(json.dumps({name: round(rate / 1e12, 2) for name, rate in rates.items()}))
    assert all(0 < x < 1e17 for x in rates.values())


@pytest.mark.gpu
def test_a_profile_runs_on_a_gpu():
    x = random((1 << 20,))
    executable = chain(x, 3)
    print(found := profile.of_program(executable, [x]))
    (rows,) = found.plans.values()
    assert sum(x.runs for x in rows) == len(runner_of(executable).timer(x)()) == 3
    assert all(0 < x.seconds < 60 and x.bound_by == "memory" for x in rows)
