import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ.setdefault("FUSEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    """Without a GPU, "cuda" runs in Triton's interpreter."""
    return request.param
