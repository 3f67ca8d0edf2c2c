import pytest

from tests.support import servers, tiny
from tests.support.chat_templates import TEMPLATES


@pytest.fixture(scope="session")
def net():
    return tiny.talker(tiny.byte_level())


@pytest.fixture(scope="session")
def folder(tmp_path_factory, net):
    """A model that writes letters for ever."""
    return tiny.save(tmp_path_factory.mktemp("served"), net, chat_template=TEMPLATES["qwen json"])


@pytest.fixture(scope="session")
def model(folder):
    return tiny.load(folder, **servers.placement())


@pytest.fixture(scope="module")
def server(folder):
    with servers.running(folder) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
