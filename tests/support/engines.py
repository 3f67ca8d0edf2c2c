"""Models for testing the engine, and ways to watch it."""

from functools import cache

import torch

import fusewright as fw
from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.interface import Fetch
from fusewright.engine.assemble import assembled
from fusewright.engine.detokenizing import Detokenizer, Hidden, Stops
from fusewright.engine.forward import Forward
from fusewright.engine.options import LoadOptions
from fusewright.engine.speculation import costs
from fusewright.engine.speculation.drafter import Drafter
from fusewright.engine.speculation.loading import opened_with
from fusewright.models.families.qwen import Qwen2
from tests.support import tiny

WINDOW, DECAY = 40, 0.9


class Hybrid(Qwen2):
    """Its first layer has full attention and a recurrence, and its second a sliding window."""

    def mlp(self, i):
        def step(carry, row):
            return (carry[0] * DECAY + row,), carry[0]

        def with_recurrence(ctx, x, name):
            y = ctx.states.scan(step, [x.shape[1:]], x) / ctx.ranks.total
            return self.plain_mlp(ctx, x, name) + y

        with_recurrence.sharded_sizes = {}
        return self.plain_mlp if i else with_recurrence


def hybrid_network():
    """The same in torch, for one whole sequence at a time."""
    window = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    net = tiny.talker(tiny.byte_level(), "Qwen2", num_hidden_layers=2, **window)

    def add_recurrence(_, args, y):
        gaps = (at := torch.arange(y.shape[1]))[:, None] - at - 1
        return y + torch.where(gaps >= 0, DECAY ** gaps.clamp(min=0), 0) @ args[0]

    net.model.layers[0].mlp.register_forward_hook(add_recurrence)
    return net


def load_hybrid(folder, target="cpu", **options):
    tiny.save(folder, hybrid_network(), config={"model_type": "hybrid"})
    fw.register_model("hybrid", Hybrid)
    return fw.load_model(folder, target=target, threads=1, max_seq_len=400, **options)


@cache
def compiled(kind, base, target="cpu", **options):
    """The "plain" or the "hybrid" model, loaded once for all tests. Each takes a `fresh` one."""
    if kind == "hybrid":
        return load_hybrid(base / "shared-hybrid", target, **options)
    folder = tiny.save(base / "shared-plain", tiny.talker(tiny.byte_level()))
    return tiny.load(folder, max_seq_len=400, target=target, **options)


def fresh(model, cache_memory=None, draft=None, **changes):
    """The same compiled model, with an engine and a cache of its own."""
    about, options = (
        model._about._replace(**changes),
        LoadOptions.checked(cache_memory=cache_memory),
    )
    made = assembled(lambda: Forward(model._forward.compiled), about, options)
    return opened_with(draft, made, options, 1)


def guess_freely(patch):
    """From now on rows and drafts seem to cost nearly nothing, so that most steps have a draft."""
    patch.setattr(costs, "ROW_ON_HOST", 0.01)
    patch.setattr(costs, "EXTRA_ON_HOST", 0)
    patch.setattr(costs, "EXTRA_ON_DEVICE", 0)
    patch.setattr("fusewright.engine.loop.perf_counter", lambda: 0.0)
    patch.setattr(Drafter, "token_cost", lambda *_: 0.01)


def run_ahead(monkeypatch):
    """For models that are made from now on, the host stands in for a device that runs ahead."""
    monkeypatch.setattr(
        CpuBackend, "fetch", lambda _, x: Fetch(x.copy().tolist, int), raising=False
    )
    monkeypatch.setattr(CpuBackend, "finish", lambda _: None, raising=False)


def watch_steps(monkeypatch):
    """Gives a list that gets each step, as the start and the length of each of its spans."""
    steps, run = [], Forward.run

    def watched(self, spans):
        steps.append([(x.start, len(x.tokens)) for x in spans])
        return run(self, spans)

    monkeypatch.setattr(Forward, "run", watched)
    return steps


def text_pieces(tokenizer, prompt, tokens):
    text = Detokenizer(tokenizer, prompt)
    return [*filter(None, [*map(text.add, tokens), text.finish()])]


def until_stop(strings, pieces):
    stops = Stops(strings)
    passed = [x for piece in pieces for x in stops.add(piece)] + stops.finish()
    return [x for x in passed if not isinstance(x, Hidden)]
