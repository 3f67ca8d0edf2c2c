"""Compiles the families with sparse attention, and runs them far past their indexers' budgets.

python -m tests.campaigns.sparse TARGET[,KV_CACHE] [NAME ...]

With a quantized cache, each way of running is compared with prefill and not with transformers.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import fusewright as fw
from fusewright.bench.batch import Batch
from fusewright.engine import forward
from fusewright.ir.arrays import to_numpy
from tests.campaigns.verdict import report
from tests.support import families
from tests.support.engines import fresh
from tests.support.one_step import distance

SPARSE = "glm-5 deepseek-v3.2 qwen4 qwen4-moe deepseek-v4 deepseek-v4-short-groups".split()
IDS = np.random.default_rng(0).integers(3, 64, 300).tolist()
STEPS = [(1, 0, 0), (1, 70, 0), (37, 1, 0), (1, 1, 2), (87, 1, 131), (1, 1, 1), (1, 1, 1)]
STEPS += [(130, 59, 3), (41, 1, 0)]
"""How many tokens each step adds to each of three sequences. Most end inside a group."""


def loaded(name, folder, changes=(), **options):
    """A model that has room for `IDS`, and transformers' logits for them."""
    network = families.network(name, max_position_embeddings=1024, **dict(changes))
    folder = families.save(folder, network)
    model = fw.load_model(folder, threads=1, max_seq_len=len(IDS) + 20, **options)
    return model, families.logits(network, IDS)


def in_steps(model, garbage, least_capacity):
    """The positions and logits of `STEPS`, from caches that start out full of `garbage`."""
    batch = Batch(model._forward.compiled, 3, len(IDS))
    backend, positions, logits = batch._forward.backend, [], []
    for state in (x for each in batch._forward._states.values() for x in each):
        array = batch._forward._arrays[state.name]
        value = 99 if state.dtype.kind in "iu" else garbage
        backend.assign(array, backend.copy(np.full(tuple(array.shape), value, state.dtype)))
    with mock.patch.object(forward, "MIN_CAPACITY", least_capacity):
        for counts in STEPS:
            starts = map(len, batch.tokens)
            spans = {i: range(x, x + counts[i]) for i, x in enumerate(starts) if counts[i]}
            step = batch.step({i: [IDS[x] for x in span] for i, span in spans.items()}, True)
            positions += (own := [x for span in spans.values() for x in span])
            logits.append(np.array(to_numpy(step.logits)[: len(own)]))
    return positions, np.concatenate(logits)


def errors(model, want):
    """By way of running, the distance of the worst token's logits from `want`."""

    def worst(got, wanted):
        return float(np.max([*map(distance, got, wanted)]))

    positions, dirty = in_steps(model, np.nan, 32)
    clean = in_steps(model, 0, 1024)[1]
    assert (dirty == clean).all() or not model._about.invariant
    found = {"prefill": worst(model.logits(IDS), want), "steps": worst(clean, want[positions])}
    found["steps over NaN"] = worst(dirty, want[positions])

    model = fresh(model)
    model.generate([*IDS[:254], 1, 2, 1, 2], max_tokens=1)  # Its groups differ from 254 on.
    reply = model.generate(IDS[:270], max_tokens=1, logprobs=5)
    can_rewind = "recurrent" not in model._forward.capacities
    assert reply.cached_tokens == 254 or not (can_rewind and model._about.invariant)
    top = np.sort(want[269] - np.logaddexp.reduce(want[269]))[:-6:-1]
    return found | {"prefix hit": distance(np.array([x for _, x in reply.logprobs[0].top]), top)}


def main(how, *names):
    (target, _, kv_cache), wrong = how.partition(","), 0
    for name in names or SPARSE:
        with tempfile.TemporaryDirectory() as folder:
            model, want = loaded(name, Path(folder), target=target, kv_cache=kv_cache or None)
            found = errors(model, model.logits(IDS) if kv_cache else want)
        wrong += report(name, found)
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
