"""Multi-token heads give transformers' logits, and change no reply."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.driver.executable import runner_of
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.engine.speculation.heads import head_of
from fusewright.engine.tracing import ModelTracer
from fusewright.models.state import PAGE
from tests.support import engines, families
from tests.support.checkpoints import ON_GPU
from tests.support.heads import HEADS, Head
from tests.support.one_step import distance


@pytest.mark.parametrize("name", HEADS)
def test_each_familys_head_matches_transformers_layers(name, tmp_path):
    head, ids = Head(name, tmp_path), families.IDS[:9]
    source = ModelSource.of(head.folder, LoadOptions())
    program = (tracer := ModelTracer(source.checkpoint, None)).trace(head_of(source), False)
    kept = np.zeros((1, 1, PAGE, 32), np.float32)
    kept[0, 0, :9], steps = head.hidden(ids), np.arange(8)
    given = {"tokens": ids[1:], "positions": steps, "wanted": steps, "sampled": [0], "table": [[0]]}

    def argument(i, parameter):
        if i in tracer.states:
            return np.zeros([1, *(x.offset for x in parameter.shape[1:])], parameter.dtype)
        if i in tracer.bind or parameter.name == "kept":
            return np.asarray(tracer.bind.get(i, kept))
        return np.int32(given.get(parameter.name.split(".")[-1], 0 * steps))

    got = fw.evaluate(program, *(argument(*x) for x in enumerate(program.parameters)))[0]
    assert distance(got, head.logits(ids)) < 1e-4


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
def test_a_head_guesses_for_a_recurrent_model_and_shares_its_ends(target, tmp_path, monkeypatch):
    engines.guess_freely(monkeypatch)
    head = Head("qwen3.5", tmp_path)
    model = fw.load_model(head.folder, draft="mtp", target=target, invariant=True, max_seq_len=99)
    reply, errors = head.errors(model, monkeypatch)
    assert reply.drafted_tokens > reply.accepted_tokens > 5 and max(errors) < 5e-3
    own = runner_of(model._engine.speculator.drafter._forward.compiled).weights
    shared = [x for x in own if any(x is y for y in runner_of(model._executable).weights)]
    assert sum(x.nbytes for x in shared) >= 2 * 64 * 32 * 2


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    folder = families.save(tmp_path, families.network("glm-4.5"))
    with pytest.raises(fw.Error, match="was saved without a multi-token head"):
        fw.load_model(folder, draft="mtp")
