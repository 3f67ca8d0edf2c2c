"""With lookup or a draft model, a reply is exactly the one that it is without."""

import random
from itertools import product

import numpy as np
import pytest

import fusewright as fw
from fusewright.engine.forward import Forward, Prediction
from fusewright.engine.paging.cache import PrefixCache
from fusewright.engine.paging.pool import Size
from fusewright.engine.paging.sequence import Sequence
from fusewright.engine.scheduler import Scheduler
from fusewright.engine.speculation.costs import Costs, Offer
from fusewright.engine.speculation.lookup import MAX_MATCH, MIN_MATCH, Lookup, longest_match
from tests.support import engines, tiny
from tests.support.drafts import Blurred, check_mix, pair, same_replies
from tests.support.engines import fresh, watch_steps
from tests.support.mixing import ids, mix, one_sequence

LETTER = tiny.byte_level().token_to_id
SAMPLED = {"temperature": 0.8, "seed": 3}
OPTIONS = {
    "greedy": {},
    "seeded": {**SAMPLED, "top_k": 9, "top_p": 0.9, "min_p": 0.02},
    "samples": {**SAMPLED, "n": 3},
    "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1},
    "bias": {**SAMPLED, "logit_bias": {LETTER("e"): 3, LETTER("k"): -np.inf}},
    "regex": {"regex": "[a-x]{50}z[a-w]{9}"},
    "grammar": {**SAMPLED, "grammar": 'start: /[a-y]{30}/ "!" /[a-y]{20}/'},
    "schema": {"json_schema": {"type": "string", "maxLength": 60}},
    "to the context's end": {"max_tokens": 999},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return pair("plain", tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return pair("hybrid", tmp_path_factory.getbasetemp())


@pytest.fixture
def freely(monkeypatch):
    engines.guess_freely(monkeypatch)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_no_option_changes_with_a_draft(kind, name, request, freely):
    model, draft = request.getfixturevalue(kind)
    prompts = [ids(0, 300), ids(1, 5)]
    drafted, accepted = same_replies(fresh(model, draft=draft), prompts, **OPTIONS[name])
    assert drafted > accepted > 5


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_reply_may_end_anywhere_in_a_draft_and_leaves_a_right_cache(kind, request, freely):
    model, draft = request.getfixturevalue(kind)
    whole = model.generate(prompt := ids(0, 20), max_tokens=30, speculate=False)
    for cut, end in product(range(8, 16), ("stop", "max_tokens")):
        both = fresh(model, draft=draft), fresh(model, draft="none")
        option = whole[cut - 3 : cut] if end == "stop" else cut
        got, want = (x.generate(prompt, **{end: option}) for x in both)
        assert (got, got.token_ids, got.finish_reason) == (want, want.token_ids, want.finish_reason)
        longer = [*prompt, *got.token_ids, 9]
        got, want = (x.generate(longer, max_tokens=1, logprobs=3) for x in both)
        assert (got.logprobs, got.cached_tokens) == (want.logprobs, want.cached_tokens)


def test_a_block_that_a_draft_carries_out_of_its_window_is_cached():
    cache = PrefixCache({"window3": Size(9, 9, 9)}, 4, 16)
    scheduler, sequence = Scheduler(cache, 16, 1, invariant=True), Sequence([1, 2], 99)
    scheduler.waiting.append(sequence)
    scheduler.plan()
    sequence.tokens += [3]
    sequence.tokens += scheduler.plan({sequence: [4, 5, 6, 7, 8]}).drafts[sequence]
    cache.settle(sequence, sequence.length)
    sequence.tokens += [9]
    scheduler.plan()
    cache.admit(following := Sequence([1, 2, 0], 1), None)
    assert following.cached == 2


@pytest.mark.parametrize(
    ("kind", "source", "runs_ahead"),
    [*product(["plain", "hybrid"], ["lookup", "model"], [False]), ("hybrid", "model", True)],
)
def test_any_mix_with_drafts(kind, source, runs_ahead, request, monkeypatch, freely):
    """The campaign has the other cases, which are slow."""
    model, draft = request.getfixturevalue(kind)
    check_mix(model, draft if source == "model" else source, runs_ahead, monkeypatch)


def test_a_device_verifies_in_its_recordings(plain, monkeypatch, freely):
    engines.run_ahead(monkeypatch)
    calls, arguments = [], Forward.arguments
    monkeypatch.setattr(Forward, "arguments", lambda *x: calls.append(x[1]) or arguments(*x))
    model = fresh(plain[0], draft=plain[1])
    for options in {}, OPTIONS["penalties"], {"regex": "[a-x]{20}z[a-w]{9}"}:
        assert same_replies(model, [ids(0, 9), ids(1, 5)], max_tokens=30, **options)[1] > 10
    assert not any(x.is_decoding for spans in calls for x in spans)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_drafts_on_a_gpu(kind, tmp_path, freely):
    model, draft = pair(kind, tmp_path, target="cuda", invariant=True)
    prompts = [ids(0, 300), ids(1, 5)]
    counts = [same_replies(fresh(model, draft=draft), prompts, **x) for x in OPTIONS.values()]
    drafted, accepted = zip(*counts, strict=True)
    assert all(drafted) and sum(accepted) > 10  # A draft knows nothing of a constraint.
    for source in "lookup", draft:
        crowded = fresh(model, one_sequence(model) * 3 // 2, source)
        assert mix(crowded, model, 0, 30, np.testing.assert_array_equal)


@pytest.mark.gpu
def test_drafts_on_a_gpu_with_its_usual_kernels(tmp_path, freely):
    """Each token is the best one, but for rounding."""
    model, draft = pair("plain", tmp_path, target="cuda")
    assert not model.generate(ids(0, 9) * 5, max_tokens=70).drafted_tokens
    for reply in fresh(model, draft=draft).generate([ids(0, 9)] * 3, max_tokens=70):
        logits = model.logits(ids(0, 9) + reply.token_ids)[8:-1]
        assert (logits.max(-1) - logits[range(70), reply.token_ids]).max() < 0.02
        assert reply.accepted_tokens > 10


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5}, OPTIONS["bias"]])
def test_a_model_that_drafts_for_itself_is_always_right(hybrid, options, freely, monkeypatch):
    """So it draws the same random numbers, even with no seed, and its own states are right."""
    monkeypatch.setattr("fusewright.engine.speculation.lookup.MIN_MATCH", 999)
    model = fresh(hybrid[0], draft=hybrid[0])
    reply = model.generate(ids(0, 50), max_tokens=150, ignore_eos=True, **options)
    assert reply.drafted_tokens == reply.accepted_tokens > 100


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_guess_that_overflows_fails_no_reply(kind, request, monkeypatch, freely):
    (model, draft), run = request.getfixturevalue(kind), Forward.run

    def poisoned(self, spans):
        logits, best = run(self, spans)
        is_late = any(x.wanted > 1 and x.start > 40 for x in spans)
        return Prediction(logits * np.float32("nan" if is_late else 1), best)

    monkeypatch.setattr(Forward, "run", poisoned)
    assert same_replies(fresh(model, draft=draft), [ids(0, 9)], **SAMPLED)[1]


def test_a_recurrent_model_keeps_its_snapshots(hybrid, freely):
    model = fresh(hybrid[0], draft=hybrid[1])
    first = model.generate(ids(0, 100), max_tokens=50)
    assert model.generate(ids(0, 100) + first.token_ids + [9], max_tokens=1).cached_tokens == 128


def test_lookup_is_the_default_only_where_it_can_change_nothing(plain, monkeypatch):
    steps, options = watch_steps(monkeypatch), {"logit_bias": {LETTER("e"): 99}, "max_tokens": 200}
    reply = fresh(plain[0]).generate("eeee", **options)
    assert reply == "e" * 200 and len(steps) == 200 - reply.accepted_tokens < 60
    assert not fresh(plain[0], invariant=False).generate("eeee", **options).drafted_tokens
    assert fresh(plain[0], draft="lookup", invariant=False).generate("ee", **options).drafted_tokens
    off = tiny.load(plain[0]._checkpoint.path, draft="none")
    assert not off.generate("eeee", **options).drafted_tokens


def test_a_draft_that_is_always_wrong_soon_stops_running(plain, monkeypatch):
    monkeypatch.setattr(Blurred, "gains", np.float32(-1))
    model = fresh(plain[0], draft=plain[1])
    model._engine.speculator.drafter.step.value = 0.1
    steps = watch_steps(monkeypatch)
    reply = model.generate(ids(0, 9), max_tokens=300, temperature=1, seed=0)
    assert 0 < reply.drafted_tokens < 40 and len(steps) < 300 + 150


def test_lengths_follow_the_chances_and_the_load():
    costs = Costs(runs_ahead=False, is_timed=False)

    def length(chance, sequences, **more):
        offers = [Offer([chance**i for i in range(1, 32)], **more)] * sequences
        return costs.lengths(offers, sequences, sequences)[0][0]

    assert length(0.99, 1) > length(0.8, 1) > length(0.5, 1) > length(0.2, 1) == 0
    assert length(0.8, 1) > length(0.8, 4) > length(0.8, 32) == 0
    assert length(0.8, 1) > max(length(0.8, 1, redone=9), length(0.8, 1, drafting=0.4))


def test_the_cost_of_a_row_is_measured_through_pauses_and_a_growing_context():
    costs = Costs(runs_ahead=False, is_timed=True)
    for i, rows in enumerate([1, 4, 1, 1, 16, 2] * 5):
        costs.note(rows, (1 + 0.08 * (rows - 1)) * (1 + i / 500) * (30 if i % 11 == 0 else 1))
    assert costs.row.value == pytest.approx(0.08, rel=0.05)


def test_a_cost_that_has_stopped_all_drafts_is_forgotten():
    costs = Costs(runs_ahead=False, is_timed=True)
    usual = costs.row.value
    for rows in [1, 2] * 9:
        costs.note(rows, rows**2)
    assert costs.row.value > 2 * usual
    for _ in range(50):
        costs.note(1, 1)
    assert costs.row.value == usual


def test_the_longest_and_latest_match_is_found():
    source = random.Random(0)
    for _ in range(300):
        text = "".join(source.choices("aab", k=source.randrange(30))) * source.choice([1, 1, 9])
        ends, sizes = range(len(text)), range(MIN_MATCH, MAX_MATCH + 1)
        found = (
            (n, end)
            for end in ends
            for n in sizes
            if n <= end and text.endswith(text[end - n : end])
        )
        assert longest_match(text)[::-1] == max(found, default=(0, 0))
    assert Lookup().guess([7, 1 << 21, 0xD800, 7, 1 << 21], 5, 0).tokens[:4] == [
        0xD800,
        7,
        1 << 21,
        0xD800,
    ]


def test_lookup_picks_a_copy_up_after_an_edit_and_doubts_what_was_replaced():
    source, lookup = [*range(100, 120), 7, *range(120, 140), 7, 140], Lookup()
    reply = [*range(100, 120), 8, 9, 120]
    for count in range(len(reply) + 1):
        guess = lookup.guess(source + reply[:count], 31, 0)
    assert guess.tokens[:21] == source[22:]
    assert guess.chances[0] > 0.8 and guess.chances[19] < 0.7 * guess.chances[18]


def test_a_draft_may_have_other_padding_and_a_shorter_context(plain, tmp_path, freely):
    wide = tiny.network(vocab_size=352)
    for name, x in tiny.talker(tiny.byte_level()).state_dict().items():
        wide.state_dict()[name].zero_()[: len(x)] = x
    wide.lm_head.weight[350] = 2 * wide.lm_head.weight[LETTER("e")]
    model = tiny.load(tiny.save(tmp_path, wide), draft=fresh(plain[0], max_seq_len=64))
    options = {"logit_bias": {340: 2.0}, "repetition_penalty": 1.1}
    assert same_replies(model, [[351, 7, 8]], max_tokens=90, **options)[1] > 5
    assert 350 in model.generate(ids(0, 9), max_tokens=70).token_ids
    for options in {}, OPTIONS["bias"], OPTIONS["penalties"]:
        assert same_replies(fresh(plain[0], draft=model), [ids(0, 9)], **options)[1] > 5


def test_a_draft_by_name_follows_the_model(plain, freely):
    model = tiny.load(folder := plain[0]._checkpoint.path, draft=folder, max_seq_len=99)
    assert model._options.speculation.draft.max_seq_len == 99
    assert same_replies(model, [ids(0, 9)])[1] > 40


def test_a_bad_draft_is_refused(plain, tmp_path):
    folder, other = plain[0]._checkpoint.path, tiny.sentence_piece()
    tiny.save(tmp_path / "other", tiny.talker(other), other)
    with pytest.raises(
        fw.Error, match=r"draft \S+other has another vocabulary than \S+: its token 6"
    ):
        tiny.load(folder, draft=tmp_path / "other")
    for draft, problem in [
        (3, "draft cannot be 3"),
        (" ", "draft cannot be"),
        (tmp_path / "absent", "cannot load the draft: .*absent"),
        ("mtp", "no multi-token head is supported for .*, a llama"),
    ]:
        with pytest.raises(fw.Error, match=problem):
            tiny.load(folder, draft=draft)
    with pytest.raises(fw.Error, match="under tensor parallelism, draft can only be"):
        tiny.load(folder, draft="mtp", tensor_parallel=True)
    with pytest.raises(fw.Error, match="speculate must be True or False, but got 'no'"):
        plain[0].generate("a", speculate="no")
