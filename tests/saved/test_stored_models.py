"""The models that each format version stored, on today's engine and through their own libraries.

They are for x86-64 Linux, and take 16 tokens of the letters a to h. Their saved logits are those of
transformers and PEFT. Format 2's has a layer of full attention, one with a window, and an adapter.
"""

import numpy as np
import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from tests import ROOT
from tests.support import engines
from tests.support.arrays import assert_close
from tests.support.c_interface import Library
from tests.support.folders import rewritten

LETTERS, SAVED_IDS = "abcdefgh", [3, 1, 4, 1, 5]
PROMPTS = [SAVED_IDS, [0], [3, 1, 4, 2], [7, 7, 6, 0, 1], [6], [2, 5, 5, 0, 7, 3, 3, 1, 6]]


@pytest.fixture(params=sorted((ROOT / "tests/stored").glob("*/model")), ids=lambda x: x.parts[-2])
def stored(request):
    return request.param


def greedy(stored, prompt, count):
    """By the folder's own library, which shares no code with the engine."""
    with Library(stored).load(threads=1) as library:
        ids = [library.prefill(prompt, 8)[0]]
        while len(ids) < min(count, 16 - len(prompt)):
            ids.append(library.prefill(ids[-1:], 8)[0])
    return ids


def test_logits_and_reports(stored):
    model, want = fw.load_model(stored, threads=1), np.load(stored.parent / "logits.npy")
    for length in (5, 1, 3):
        assert_close(model.logits(SAVED_IDS[:length]), want[:length], 2e-3)
    with Library(stored).load() as library:
        assert_close(library.prefill(SAVED_IDS, 8)[1], want[-1], 2e-3)
    for tokens in (1, 16):
        assert "attention" in [x.kind for x in model.explain(tokens).kernels]


@pytest.mark.parametrize("share", [1, 3])
def test_prompts_alone_and_in_a_batch(stored, share):
    """A third of the usual budget holds two of them at a time."""
    budget = fw.load_model(stored).usage().budget_bytes // share
    model = fw.load_model(stored, threads=1, cache_memory=budget)
    want = [greedy(stored, x, 16) for x in PROMPTS]
    assert [[*x.token_ids] for x in model.generate(PROMPTS, max_tokens=16)] == want
    assert [[*model.generate(x, max_tokens=16).token_ids] for x in PROMPTS] == want
    assert model.usage().held_bytes == 0


def test_a_folder_drafts_for_another(stored, monkeypatch):
    engines.guess_freely(monkeypatch)
    replies = fw.load_model(stored, threads=1, draft=stored).generate(PROMPTS, max_tokens=16)
    assert [[*x.token_ids] for x in replies] == [greedy(stored, x, 16) for x in PROMPTS]
    assert sum(x.accepted_tokens for x in replies) > 30
    with pytest.raises(fw.Error, match="was built without a multi-token head"):
        fw.load_model(stored, draft="mtp")


def test_streams_that_take_turns(stored):
    model = fw.load_model(stored, threads=1)
    streams = [model.stream(x, max_tokens=7) for x in PROMPTS]
    pieces = zip(*zip(*streams, strict=True), strict=True)
    want = [[LETTERS[i] for i in greedy(stored, x, 7)] for x in PROMPTS]
    assert ["".join(x).split() for x in pieces] == want


def test_a_prefix_is_reused(stored):
    model = fw.load_model(stored, threads=1)
    model.generate([PROMPTS[-1], SAVED_IDS], max_tokens=1)
    prompts = [[*PROMPTS[-1][:6], 0, 2], [*PROMPTS[-1], 4], [*SAVED_IDS[:3], 7]]
    replies = model.generate(prompts, max_tokens=5)
    assert [[*x.token_ids] for x in replies] == [greedy(stored, x, 5) for x in prompts]
    assert replies[0].cached_tokens == 6 and replies[2].cached_tokens == 3


def test_an_adapter():
    stored = ROOT / "tests/stored/2/model"
    want = np.load(stored.parent / "adapted.npy")
    assert_close(fw.load_model(stored).logits(SAVED_IDS, adapter="tuned"), want, 2e-3)
    with Library(stored).load() as library:
        library.call("use_adapter", b"tuned")
        assert_close(library.prefill(SAVED_IDS, 8)[1], want[-1], 2e-3)


def test_a_chat(stored, tmp_path):
    template = ["{% for m in messages %}h {{ m.content }} {% endfor %}g", {}, []]
    copy = rewritten(stored, tmp_path / "copy", int(stored.parent.name), chat=template)
    model, messages = fw.load_model(copy, threads=1), [{"role": "user", "content": "d b"}]
    want = [LETTERS[i] for i in greedy(stored, [7, 3, 1, 6], 6)]
    assert model.chat(messages, max_tokens=6).split() == want
    assert "".join(model.stream_chat(messages, max_tokens=6)).split() == want


def test_the_command_picks_one_of_a_folders_adapters():
    stored = ROOT / "tests/stored/2/model"
    model, line = fw.load_model(stored), ["generate", str(stored), "h d b", "--max-tokens=9"]
    want = [model.generate("h d b", max_tokens=9, adapter=x) + "\n" for x in (None, "tuned")]
    got = [CliRunner().invoke(app, line + flag).stdout for flag in ([], ["--adapter=tuned"])]
    assert got == want and want[0] != want[1]
