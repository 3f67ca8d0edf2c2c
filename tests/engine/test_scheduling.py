"""Requests share steps and pages, and each gets the reply that it gets alone."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.backends.cpu.backend import CpuBackend
from fusewright.driver.executable import runner_of
from fusewright.engine.paging.cache import PrefixCache
from fusewright.engine.paging.pool import Size
from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.scheduler import Scheduler
from fusewright.models.state import PAGE
from tests.support import engines, tiny
from tests.support.checkpoints import ON_GPU
from tests.support.engines import WINDOW, fresh, watch_steps
from tests.support.mixing import ids, mix, one_sequence


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fresh(engines.compiled("plain", tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="module", params=["cpu", ON_GPU])
def anywhere(request, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("anywhere"), tiny.talker(tiny.byte_level()))
    return tiny.load(folder, max_seq_len=400, target=request.param, invariant=True)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return fresh(engines.compiled("hybrid", tmp_path_factory.getbasetemp()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_any_mix_gives_each_reply_as_it_is_alone(kind, runs_ahead, seed, request, monkeypatch):
    model, preempted, preempt = request.getfixturevalue(kind), [], Scheduler._preempt_youngest
    monkeypatch.setattr(Scheduler, "_preempt_youngest", lambda x: preempted.append(1) or preempt(x))
    if runs_ahead:
        engines.run_ahead(monkeypatch)
    monkeypatch.setattr(CpuBackend, "prefill_chunk", 64)
    crowded = fresh(model, one_sequence(fresh(model)) * [4, 6, 24][seed] // 4)
    assert mix(crowded, fresh(model), seed, 25, np.testing.assert_array_equal)
    assert preempted or seed


@pytest.mark.parametrize("target", ["cpu", ON_GPU])
def test_windows_and_recurrent_states_match_torch(target, hybrid, tmp_path):
    model = fresh(hybrid) if target == "cpu" else engines.load_hybrid(tmp_path, target)
    net, prompts = engines.hybrid_network(), [ids(0, 150), ids(0, 150)[:130] + ids(1, 9), ids(2, 3)]
    for _ in range(2):
        replies = model.generate(prompts, max_tokens=70, logprobs=0)
        for prompt, reply in zip(prompts, replies, strict=True):
            want = net(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 :]
            want = want.log_softmax(-1)[range(70), reply.token_ids]
            np.testing.assert_allclose([x.logprob for x in reply.logprobs], want, atol=2e-3)
    # A recurrent state resumes only from a snapshot, at the end of a block.
    assert [x.cached_tokens for x in replies][2] == 0


@pytest.mark.gpu
def test_any_mix_on_a_gpu(tmp_path):
    folder = tiny.save(tmp_path, tiny.talker(tiny.byte_level(), num_hidden_layers=2))
    model = fw.load_model(folder, target="cuda", max_seq_len=400, invariant=True)
    crowded = fresh(model, one_sequence(model) * 3 // 2)
    assert mix(crowded, model, 0, 40, np.testing.assert_array_equal) > 200


def test_a_window_holds_only_its_pages(hybrid):
    model, held = fresh(hybrid), []
    stream = model.stream(ids(0, 5), max_tokens=390, speculate=False)
    for _ in stream:
        held.append({x.name: x.pool.held for x in model._engine.scheduler.cache.kinds})
    assert max(x[f"window{WINDOW}"] for x in held) == 3
    assert max(x["recurrent"] for x in held) == 2
    assert max(x["kv"] for x in held) == 13
    # One more page stays cached, with the prompt's window.
    assert model._engine.scheduler.cache.kinds[-1].pool.count <= 3 + 1


@pytest.mark.parametrize("kinds", [["kv", "window40"], ["window40"]])
def test_a_window_stays_cached_where_later_prompts_part(kinds):
    scheduler = Scheduler(
        PrefixCache(dict.fromkeys(kinds, Size(200, 200, 200)), PAGE, 64), 64, 8, True
    )

    def cached(prompt):
        scheduler.waiting.append(sequence := Sequence([*prompt], 200))
        while len(sequence.tokens) < len(prompt) + 200:
            sequence.tokens += [5] * scheduler.plan().spans[sequence].wanted
        scheduler.remove(sequence)
        return sequence.cached

    # As when a template leaves the reasoning out of the last turn's reply.
    assert [cached(ids(0, 300)), cached(ids(0, 297) + ids(1, 50))] == [0, 297]
    if "kv" in kinds:  # The second request shows where the system prompt ends.
        assert [cached(ids(2, 300) + ids(i, 200)) for i in range(3, 7)] == [0, 0, 300, 300]


def test_a_recurrent_model_resumes_a_conversation(hybrid):
    model = fresh(hybrid)
    first = model.generate(ids(0, 100), max_tokens=50)
    assert model.generate(ids(0, 100) + first.token_ids + [9], max_tokens=1).cached_tokens == 128


def test_users_who_take_turns_prefill_only_their_new_tokens(plain, monkeypatch):
    model, steps = fresh(plain), watch_steps(monkeypatch)
    talks = [[{"role": "user", "content": name * 45}] for name in "xy"]
    for turn in range(3):
        for talk in talks:
            before = model.count_tokens(talk[:-2]) - len("a:") if turn else 0
            steps.clear()
            reply = model.chat(talk, max_tokens=20)
            assert reply.cached_tokens >= before and (before > 50 or not turn)
            assert steps[0] == [(reply.cached_tokens, reply.prompt_tokens - reply.cached_tokens)]
            talk += [reply.message, {"role": "user", "content": "And?"}]


def test_requests_that_arrive_together_hold_their_common_start_once(plain, monkeypatch):
    model, steps = fresh(plain, "4MB"), watch_steps(monkeypatch)
    replies = model.generate([[*ids(0, 8 * PAGE), 10 + i] for i in range(64)], max_tokens=5)
    assert [x.cached_tokens for x in replies] == [0] + [8 * PAGE] * 63
    assert model.usage().allocated_bytes == (8 + 64) * model._forward.page_bytes["kv"]
    assert [*map(len, steps)] == [64] * 5


def test_a_salt_keeps_prefixes_apart(plain):
    model = fresh(plain)
    salts = None, None, "a", "", "a", "b", None
    cached = [model.generate(ids(0, 50), max_tokens=1, cache_salt=x).cached_tokens for x in salts]
    assert cached == [0, 49, 0, 0, 49, 0, 49]


def test_a_long_prompt_does_not_stall_a_stream(anywhere, monkeypatch):
    model, steps = fresh(anywhere), watch_steps(monkeypatch)
    stream = model.stream(ids(0, 5), max_tokens=100)
    next(stream), next(stream)
    steps.clear()
    model.generate(ids(1, 390), max_tokens=1)
    most = 132 if model._forward.runs_ahead else 12
    prompts = [x for x in steps if len(x) == 2 or not model._forward.runs_ahead]
    assert sum(x[1][1] for x in prompts) == 390
    assert all(x[0][1] == 1 and x[1][1] <= most for x in prompts)


def test_a_prompt_gets_fewer_tokens_where_their_attention_costs_more(plain, monkeypatch):
    model, steps = fresh(plain), watch_steps(monkeypatch)
    model._engine.pace.parity = 100
    stream = model.stream(ids(0, 5), max_tokens=300)
    next(stream), next(stream)
    prompt = ids(1, 390)
    assert model.generate(prompt, max_tokens=3) == plain.generate(prompt, max_tokens=3)
    spans = dict(x[1] for x in steps if len(x) == 2)
    assert (spans[0], spans[264], spans[300], spans[303]) == (12, 3, 3, 2)


@pytest.mark.parametrize("is_alike", [False, True])
def test_beside_a_stream_a_long_prompt_lets_another_pass_unless_they_are_alike(is_alike):
    pace = SimpleNamespace(allowance=lambda _: 16, cost=lambda _: 1)
    scheduler = Scheduler(PrefixCache({"kv": Size(99, 99, 99)}, PAGE, 64), 64, 8, True, pace)
    stream, long = Sequence([5], 999, is_streamed=True), Sequence(ids(0, 600), 1)
    short = Sequence(ids(0, 600)[:500] + ids(1, 9) if is_alike else ids(1, 40), 1)
    for arrivals in [stream], [long, short], *[[]] * 99:
        scheduler.waiting += arrivals
        for sequence, span in scheduler.plan().spans.items():
            sequence.tokens += [5] * span.wanted
        if short.computed >= short.prompt_length:
            break
    assert short.cached >= 480 if is_alike else long.computed < 100


def test_the_tokens_that_decode_count_towards_a_chunk():
    scheduler = Scheduler(PrefixCache({"kv": Size(99, 99, 99)}, PAGE, 64), 64, 8, True)
    for arrivals in [Sequence([5 + i], 9) for i in range(3)], [Sequence(ids(0, 200), 1)]:
        scheduler.waiting += arrivals
        for sequence, span in (spans := scheduler.plan().spans).items():
            sequence.tokens += [5] * span.wanted
    assert [len(x.tokens) for x in spans.values()] == [1, 1, 1, 61]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_paused_sequence_holds_nothing_and_resumes_exactly(anywhere, monkeypatch, runs_ahead):
    want = anywhere.generate(ids(0, 50), max_tokens=40, temperature=1, seed=1, presence_penalty=1)
    if runs_ahead:
        engines.run_ahead(monkeypatch)
    model = fresh(anywhere)
    stream = model.stream(ids(0, 50), max_tokens=40, temperature=1, seed=1, presence_penalty=1)
    for _ in range(3):
        next(stream)
        stream._job.sequence.is_paused = True
        model._engine.wait(lambda: model._engine.is_idle)
        assert model.usage()[:3] == (0, 0, 0)
        stream._job.sequence.is_paused = False
    assert [*stream] and stream.reply == want


def test_a_closed_or_dropped_stream_frees_its_pages_at_once(plain):
    model = fresh(plain)
    closed, dropped = (model.stream(ids(i, 50)) for i in range(2))
    next(closed), next(dropped)
    assert model.usage().running == 2
    closed.close()
    assert model.usage()[:3] == (1, 0, 2 * model._forward.page_bytes["kv"])
    del dropped
    assert model.usage()[:3] == (0, 0, 0)
    assert closed.reply is None and not [*closed]


def test_nothing_is_left_of_old_requests(plain):
    model = fresh(plain, one_sequence(plain) * 2)
    model.generate([ids(i, 1 + i % 70) for i in range(1000)], max_tokens=2)
    (pool,) = (x.pool for x in model._engine.scheduler.cache.kinds)
    assert pool.count == pool.limit == 27
    assert len(pool._children) <= len(pool.contents) <= pool.limit
    assert model.usage().allocated_bytes <= one_sequence(plain) * 2
    assert not model._engine._jobs


def test_by_default_old_prompts_fill_less_than_running_ones_may(anywhere, monkeypatch):
    monkeypatch.setattr("fusewright.engine.paging.budget.KEPT_TOKENS", 0)
    model, page = fresh(anywhere), anywhere._forward.page_bytes["kv"]
    for i in range(20):
        model.generate(ids(i, 200), max_tokens=1)
    assert model.usage().allocated_bytes == 2 * 13 * page
    model.generate([ids(i, 390) for i in range(7)], max_tokens=10)
    assert model.usage().allocated_bytes > 6 * 13 * page
    # The burst's memory goes back once calls no longer need it, and what is left is still right.
    for i in range(8):
        model.generate([7 + i], max_tokens=1)
    assert model.usage().allocated_bytes == 2 * 13 * page
    assert model._engine.forward.capacities == {"kv": 2 * 13}
    prompts = [ids(i, 390) for i in range(7)]
    again = model.generate(prompts, max_tokens=10)
    assert again == anywhere.generate(prompts, max_tokens=10)
    assert any(x.cached_tokens for x in again)


def test_a_pool_that_cannot_grow_makes_requests_wait(plain, monkeypatch):
    prompts = [ids(i, 200) for i in range(8)]
    want, reserve = plain.generate(prompts, max_tokens=40), CpuBackend.reserve

    def scarce(self, shape, dtype):
        if shape[0] > 30:
            raise MemoryError
        return reserve(self, shape, dtype)

    monkeypatch.setattr(CpuBackend, "reserve", scarce)
    assert fresh(plain).generate(prompts, max_tokens=40) == want


def test_the_budget_sets_the_longest_sequence(plain):
    folder, page = plain._checkpoint.path, plain._forward.page_bytes["kv"]
    assert tiny.load(folder, cache_memory=5 * page).max_seq_len == 4 * PAGE
    assert tiny.load(folder, cache_memory="2 MiB").usage().budget_bytes == 2 << 20
    with pytest.raises(fw.Error, match=r"cache_memory is 80\.0 KiB, but a sequence of 200 tokens"):
        tiny.load(folder, cache_memory=5 * page, max_seq_len=200)
    for odd in "lots", -1, True, 1.5, "1e9":
        with pytest.raises(fw.Error, match="cache_memory must be a number of bytes or a size"):
            tiny.load(folder, cache_memory=odd)


def test_no_launch_of_a_model_checks_an_index(plain):
    """To report a bad one, a GPU's call would have to wait."""
    assert not any(x.checks_indices for x in runner_of(plain._executable).compiled.kernels)
