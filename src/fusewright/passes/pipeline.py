"""The passes, in order, from a program's graph to its plan and kernel specs.

A pass is a name and a function of the `Lowering` so far. It returns the new value of the field
that its stage `makes`. To add a pass, add a line to a stage.

Each stage's comment says what holds of its output. `tests/support/stages.py` checks that after
every pass of every program that the tests compile. `FUSEWRIGHT_DUMP=folder` writes the IR there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir.dtypes import Array
from fusewright.ir.graph import Node, Program
from fusewright.ir.layout import Preferences
from fusewright.ir.signature import Signature
from fusewright.passes.dump import dumpers
from fusewright.passes.fusion.fuse import fuse
from fusewright.passes.fusion.in_place import distinct_results
from fusewright.passes.graph.column_folds import split_column_folds
from fusewright.passes.graph.float8_tables import decode_tables
from fusewright.passes.graph.narrow_tables import narrow_tables
from fusewright.passes.graph.orient import orient
from fusewright.passes.graph.rounding import keep_roundings
from fusewright.passes.graph.scatter import order_writes
from fusewright.passes.graph.scattered_weights import gather_scatters
from fusewright.passes.graph.short_sums import unroll_short_sums
from fusewright.passes.graph.simplify import simplify
from fusewright.passes.graph.sorted_depth import sort_depths
from fusewright.passes.graph.sorts import spell_sorts
from fusewright.passes.graph.step_folds import mark_step_folds
from fusewright.passes.graph.update_views import update_through_views
from fusewright.passes.launches.merge import merge_independent
from fusewright.passes.launches.regimes import split_by_regime
from fusewright.passes.launches.tail_fusion import attach_tail_loops
from fusewright.passes.lowering import Lowered, Lowering
from fusewright.passes.recognize.anchors import recognize
from fusewright.passes.repeats import lower_repeats
from fusewright.passes.weights.products import round_products


class PassStage(NamedTuple):
    name: str
    makes: Literal["results", "kernels", "lowered"]
    passes: dict[str, Callable[[Lowering], object]]


# fmt: off
# A graph of maps, folds and updates, whose views have dissolved into their readers.
GRAPH = PassStage("graph", "results", {
    "simplify":          lambda s: simplify(s.results, s.signature, s.trail),
    "float8_tables":     lambda s: decode_tables(s.results, s.is_bound, s.data, s.trail),
    "narrow_tables":     lambda s: narrow_tables(
                             s.results, s.is_bound, s.data, s.preferences, s.trail),
    "short_sums":        lambda s: unroll_short_sums(s.results, s.trail),
    "scattered_weights": lambda s: gather_scatters(s.results, s.is_bound, s.data, s.trail),
    "update_views":      lambda s: update_through_views(s.results, s.donated, s.trail),
    "step_folds":        lambda s: mark_step_folds(s.results, s.trail),
})
# The same, with matmuls as DOT and attention as ATTEND.
RECOGNIZE = PassStage("recognize", "results", {
    "recognize":         lambda s: recognize(s.results, s.is_bound, s.trail),
    "rounding":          lambda s: keep_roundings(s.results, s.trail),
    "sorted_depth":      lambda s: sort_depths(s.results, s.is_bound, s.data, s.trail),
    "orient":            lambda s: orient(s.results, s.trail),
    "column_folds":      lambda s: split_column_folds(s.results, s.trail),
    "scatter":           lambda s: order_writes(s.results, s.trail),
    "sorts":             lambda s: spell_sorts(s.results, s.preferences, s.trail),
    "distinct_results":  lambda s: distinct_results(s.results),
})
# Kernels in order, over flat buffers. Each reads only arguments, constants and earlier results.
FUSION = PassStage("fusion", "kernels", {
    "fuse":              lambda s: fuse(s.results, s.limits),
    "old_values":        Lowering.save_old_values,
    "in_place":          Lowering.settle_updates,
    "promise":           Lowering.find_breaches,
})
# The same kernels, which may read repacked copies of bound weights.
WEIGHTS = PassStage("weights", "kernels", {
    "codebook_words":    Lowering.restate_codebooks,
    "repack":            lambda s: s.repacker.repack(s.kernels),
    "tied_lookups":      lambda s: [s.repacker.share_with_lookups(x) for x in s.kernels],
    "products":          lambda s: s.map_parts(round_products),
    "exact_codes":       Lowering.use_exact_codes,
    "int8":              Lowering.use_int8,
})
# Fewer kernels, each with one anchor at most, and within the `Limits`.
LAUNCHES = PassStage("launches", "kernels", {
    "tail_fusion":       lambda s: attach_tail_loops(s.kernels, s.aliases, s.limits),
    "merge":             lambda s: merge_independent(s.kernels, s.aliases, s.limits),
})
# A variant of each kernel for each range of rows, which together cover every size.
VARIANTS = PassStage("variants", "kernels", {
    "regimes":           lambda s: split_by_regime(s.kernels, s.preferences),
})
# Launches on numbered arrays, and specs that touch only their own buffers.
PLAN = PassStage("plan", "lowered", {
    "plan":              Lowering.plan,
})
# fmt: on

Observer: TypeAlias = Callable[[str, str, Lowering], None]
OBSERVERS: list[Observer] = []
"""Each is called after every pass, with the names of the stage and the pass. Tests add theirs."""

MIN_ARRAYS = 4
"""With fewer arrays for each formula, even one operation could not be computed."""


def lower(
    program: Program,
    signature: Signature,
    bound: Mapping[int, Array],
    donated: Set[int],
    preferences: Preferences,
    activations: str = "float",
    cuts: Sequence[Node] = (),
) -> Lowered:
    """`bound` and `donated` count the program's parameters; `signature` leaves out the bound.

    `cuts` are the nodes between a model's layers, of which `repeats` lowers only a few.
    """

    def of_short(short: Program, bound: Mapping[int, Array]) -> Lowered:
        return lower(short, signature, bound, donated, preferences, activations)

    # The last cut may fuse into what follows it.
    if cuts and (repeated := lower_repeats(program, cuts[:-1], bound, donated, of_short)):
        return repeated
    observers: list[Observer] = [*dumpers(program), *OBSERVERS]
    options = program, signature, bound, donated, preferences, activations
    graph = Lowering(*options, preferences.limits, list(program.results), trail=[])
    _run(graph, [GRAPH, RECOGNIZE], observers)
    while True:
        # Repacking adds arrays, so only finished kernels show whether the target can launch them.
        # If it cannot, they are made again from the graph, with a tighter limit.
        attempt, limits = replace(graph, trail=list(graph.trail)), graph.limits
        _run(attempt, [FUSION, WEIGHTS, LAUNCHES], observers)
        counted = attempt.kernels if limits.launch_arrays < math.inf else []
        fits = all(limits.fits(launch_arrays=len(kernel.arrays)) for kernel in counted)
        if fits or limits.arrays <= MIN_ARRAYS:
            break
        fewer = min(limits.arrays // 2, int(limits.launch_arrays) - MIN_ARRAYS)
        graph.limits = limits.with_arrays(fewer)
    _run(attempt, [VARIANTS, PLAN], observers)
    assert attempt.lowered
    return attempt.lowered


def _run(state: Lowering, stages: Sequence[PassStage], observers: Sequence[Observer]) -> None:
    for stage in stages:
        for name, function in stage.passes.items():
            setattr(state, stage.makes, function(state))
            for observe in observers:
                observe(stage.name, name, state)
