"""A user's network, as the manual writes it."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.targets import backend_for
from fusewright.models import ARCHITECTURES
from tests.project.test_docs import examples
from tests.support import checkpoints, one_step
from tests.support.checkpoints import IDS, edit, interpreted, logits, oracle

[EXAMPLE] = examples("families", "python")


def register(old="", new=""):
    exec(EXAMPLE.partition("print(")[0].replace(old, new), {})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "my_model", None)
    reference = oracle(checkpoints.save(tmp_path, num_hidden_layers=1))
    edit(tmp_path / "config.json", model_type="my_model")
    register()
    return tmp_path, logits(reference, IDS[:9])


def test_the_example_is_short_and_right(folder):
    assert len(EXAMPLE.splitlines()) < 40
    assert one_step.distance(interpreted(folder[0], IDS[:9]), folder[1]) < 1e-3


def test_a_changed_network_is_never_served_from_the_cache(folder):
    def identity(*change):
        register(*change)
        return one_step.source(folder[0]).identity(backend_for("cpu"))

    changes = [
        (),
        ('number("rms_norm_eps")', 'number("x", 0.5)'),
        ("plain.size)", "plain.size // 2)"),
    ]
    assert identity() == identity()
    assert len({repr(identity(*x)) for x in changes}) == 3


def test_it_is_split_only_if_it_says_that_it_can_be(folder):
    with pytest.raises(fw.Error, match="not written for tensor parallelism"):
        one_step.stages(folder[0], 2)
    register("    def __init__", "    can_split = True\n\n    def __init__")
    got = one_step.logits(one_step.stages(folder[0], 2), IDS[:9])[0]
    np.testing.assert_allclose(got, folder[1], atol=5e-3)


def test_mistakes_are_named(folder):
    register("ctx.select_for_logits(x)", "x")
    with pytest.raises(fw.Error, match=r"MyModel must return float32 logits of the shape \[wanted"):
        fw.load_model(folder[0], target="cpu")
    with pytest.raises(fw.Error, match=r"must be a subclass of fw\.Network"):
        fw.register_model("my_model", lambda config: None)
    with pytest.raises(fw.Error, match="model_type must be"):
        fw.register_model(None, fw.Network)
