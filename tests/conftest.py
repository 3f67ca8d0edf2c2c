import os
from zlib import crc32

import pytest
import torch

from fusewright.engine import loop
from tests import ROOT
from tests.support import stages
from tests.support.arrays import CHOSEN_TARGETS

# The helpers that tests start as processes import this package too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))

stages.switch_on()
# Drafts' lengths follow the steps' times. With this clock, a test gets the same steps in each run.
loop.perf_counter = lambda: 0.0

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import interpreting

    interpreting.speed_up()


def pytest_collection_modifyitems(config, items):
    is_named = any("::" in x for x in config.args)
    if not (HAS_GPU or is_named or os.environ.get("FUSEWRIGHT_LONG")):
        long = tuple((ROOT / "tests/long.txt").read_text().splitlines()[1:])
        config.hook.pytest_deselected(items=[x for x in items if x.name.startswith(long)])
        items[:] = [x for x in items if not x.name.startswith(long)]
    for item in items:
        is_slow = item.get_closest_marker("slow_to_interpret")
        if is_slow and item.callspec.params["target"] == "cuda" and crc32(item.name.encode()) % 2:
            item.add_marker(pytest.mark.gpu)
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ.setdefault("FUSEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=CHOSEN_TARGETS or ["cpu", "cuda"])
def target(request):
    """Without a GPU, "cuda" runs in Triton's interpreter."""
    return request.param


@pytest.fixture
def generate_for(monkeypatch):
    """Takes a function from the GPU that runs kernels to the one that Triton generates for."""
    from fusewright.backends.cuda.compiler import CudaCompiler
    from fusewright.backends.triton.compiler import TritonCompiler, generate

    def switch(other):
        for kind in (TritonCompiler, CudaCompiler):
            monkeypatch.setattr(kind, "generate", lambda self, x: generate(x, other(self.gpu)))

    return switch


@pytest.fixture
def cuda_cpp(monkeypatch):
    """Without a GPU, target "cuda" goes through our own run time, and its C++ runs on the host."""
    from tests.support import cuda_driver, host_cuda

    if not HAS_GPU:
        host_cuda.install(monkeypatch)
    yield
    if not HAS_GPU:
        cuda_driver.forget()


@pytest.fixture
def inference():
    """With nothing left from torch's earlier compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
