import os

import pytest
import torch
from support import CHOSEN_TARGETS

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    prepared, call = set(), interpreter.InterpretedFunction.__call__

    def call_sooner(self, *args, **kwargs):
        """Triton patches its language again for every call, which is most of the time it takes."""
        if self.fn.__module__ in prepared:
            return self.rewrite()(*args, **kwargs)
        prepared.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_sooner
    # It would test each integer operation for overflow, in most of its time, and drop the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )


def pytest_collection_modifyitems(items):
    for item in items:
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
    """Takes a function from the GPU that runs kernels to the one that they are generated for."""
    from fusewright.backends.triton.compiler import TritonCompiler, generate

    return lambda other: monkeypatch.setattr(
        TritonCompiler, "generate", lambda self, spec: generate(spec, other(self.gpu))
    )


@pytest.fixture
def inference():
    """With nothing left from torch's earlier compiles."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
