"""Puts a `Model` together from its compiled forward pass, and sizes the pools of its states."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.engine.forward import Forward
from fusewright.engine.loop import EngineOptions
from fusewright.engine.model import About, Model
from fusewright.engine.options import LoadOptions
from fusewright.engine.paging.budget import Demand
from fusewright.engine.speculation.speculator import Speculation


def assembled(new_forward: Callable[[], Forward], about: About, options: LoadOptions) -> Model:
    """If the caller gave `cache_memory` and no `max_seq_len`, that is lowered until it fits."""
    forward, length = new_forward(), about.max_seq_len
    demand = Demand(forward.page_bytes, forward.page_size, forward.backend.prefill_chunk)
    if (budget := options.cache_memory) is None:
        budget = demand.usual_budget(length, forward.backend.memory_bytes() - forward.weight_bytes)
    if forward.collectives:  # Every rank must plan the same steps.
        budget = min(forward.collectives.ranks.all_gather(budget))
    length = demand.longest(budget, options.max_seq_len or 1, length)
    pools = demand.pools(budget, length, options.cache_memory is None)
    active = about.checkpoint.active_vocabulary
    lookup = Speculation() if about.invariant else None  # It then cannot change a reply.
    engine = EngineOptions(about.vocabulary, active, pools, about.invariant, lookup)
    return Model(new_forward, about._replace(max_seq_len=length), engine)
