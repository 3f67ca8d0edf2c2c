"""Tiny models with drafts that are often right, and checks that those change no reply."""

from functools import partial

import numpy as np

from fusewright.backends.cpu.backend import CpuBackend
from fusewright.engine.assemble import assembled
from fusewright.engine.forward import Forward, Prediction
from fusewright.engine.options import LoadOptions
from fusewright.engine.scheduler import Scheduler
from fusewright.ir.arrays import to_numpy
from tests.support import engines
from tests.support.engines import fresh
from tests.support.mixing import ids, mix, one_sequence


class Blurred(Forward):
    """As a draft, it is right about three times in four."""

    gains = 1 + 0.25 * np.random.default_rng(1).standard_normal(320, np.float32)

    def run(self, spans):
        logits = to_numpy(super().run(spans).logits) * self.gains
        return Prediction(*map(self.backend.copy, (logits, logits.argmax(-1))))


def pair(kind, base, **options):
    model = fresh(engines.compiled(kind, base, **options))
    return model, assembled(partial(Blurred, model._executable), model._about, LoadOptions())


def flat(replies):
    return [y for x in replies for y in (x if isinstance(x, list) else [x])]


def same_replies(model, prompts, **options):
    """Gives the tokens that were drafted, and those that were accepted."""
    options = {"max_tokens": 70, "logprobs": 2} | options
    got, want = (flat(model.generate(prompts, speculate=x, **options)) for x in (True, False))
    for x, y in zip(got, want, strict=True):
        assert (x, x.logprobs, x.finish_reason) == (y, y.logprobs, y.finish_reason)
        assert not y.drafted_tokens
    return sum(x.drafted_tokens for x in got), sum(x.accepted_tokens for x in got)


def check_mix(model, draft, runs_ahead, patch):
    """Overlapping requests, and then three that preempt each other in the least memory."""
    plans, plan = [], Scheduler.plan
    patch.setattr(Scheduler, "plan", lambda *x: plans.append(plan(*x)) or plans[-1])
    if runs_ahead:
        engines.run_ahead(patch)
    patch.setattr(CpuBackend, "prefill_chunk", 64)
    budget = one_sequence(fresh(model))
    roomy = fresh(model, 2 * budget, draft)
    assert mix(roomy, fresh(model), 0, 10, np.testing.assert_array_equal)
    crowded = fresh(model, budget, draft)
    assert same_replies(crowded, [ids(i, 60) for i in range(3)], max_tokens=170)[1]
    if drafter := crowded._engine.speculator.drafter:
        assert not any(x.pool.held for x in drafter._store.cache.kinds)
    assert any(x.preempted for x in plans) and sum(len(x.drafts) for x in plans) > 20
