"""What `explain` says about a kernel, read off the spec that really runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import assert_never

from fusewright.ir import dtypes, spec
from fusewright.ir.access import period
from fusewright.ir.codebooks import has_codebooks
from fusewright.ir.expr import Expr, find, postorder, walk
from fusewright.ir.graph import CALL, Node, Origin
from fusewright.ir.index import ZERO, Index, ceil_div, clamp, product, total
from fusewright.ir.ops import Op
from fusewright.ir.plan import Allocation, Description, Value
from fusewright.ir.spec import (
    Attention,
    Contraction,
    KernelSpec,
    Loop,
    Part,
    Regime,
    Scan,
    Sort,
    Weight,
)
from fusewright.passes.fusion.fuse import Fused
from fusewright.passes.graph.rebuild import is_view
from fusewright.passes.graph.structure import is_anchor, table_key

_MOVES = frozenset({Op.LOAD, Op.CONST, Op.INDEX, Op.HOLE, Op.CAST, Op.BITCAST})
"""Operations that count as no FLOP."""


class LaunchKind(StrEnum):
    """What a launch is, by its first part. Each value is the text that reports show."""

    MAP = "map"
    REDUCTION = "reduction"
    GEMV = "matmul, one row"
    FEW_ROWS = "matmul, few rows"
    GEMM = "matmul, many rows"
    GROUPED_GEMM = "grouped matmul"
    ATTENTION = "attention"
    SORT = "sort"
    SCAN = "scan"
    SEGMENTS = "segmented reduction"


_MATMULS = dict(zip(Regime, (LaunchKind.GEMV, LaunchKind.FEW_ROWS, LaunchKind.GEMM), strict=True))


class Describer:
    def __init__(self, aliases: Mapping[Node, Node], repacked: Collection[Node]):
        self._aliases, self._repacked = aliases, repacked
        self._identities: dict[Hashable, int] = {}
        self._shared: dict[tuple[Value, ...], tuple[Value, ...]] = {}
        """Layers are alike, and a cached plan loads sooner if they share their lists."""
        self._of_specs: dict[int, tuple[str, tuple[str, ...], Index]] = {}
        """By a spec's `id`, its kind, its notes and its FLOPs."""
        self._last: tuple[object, Description] | None = None
        """The latest kernel's work. Variants that differ only in their regime do the same."""

    def describe(self, kernel: Fused, made: KernelSpec, operands: Sequence[Node]) -> Description:
        if id(made) not in self._of_specs:
            notes = tuple(dict.fromkeys(note for part in made.parts for note in _notes(part)))
            flops = total(map(_flops, made.parts))
            self._of_specs[id(made)] = _kind(made.parts[0]).value, notes, flops
        work = spec.without_regimes(kernel.parts), kernel.computed, kernel.stored
        if not self._last or self._last[0] != work:
            self._last = work, self._of_kernel(kernel, operands)
        (kind, notes, flops), about = self._of_specs[id(made)], self._last[1]
        return about._replace(kind=kind, notes=notes + about.notes, flops=flops)

    def _of_kernel(self, kernel: Fused, operands: Sequence[Node]) -> Description:
        """All that does not follow from the spec."""
        written = [origin for node in kernel.computed for origin in node.origins]
        calls = dict.fromkeys(at for x in written for at in x.calls)
        operations = dict.fromkeys(map(_without_calls, written))
        reasons = dict.fromkeys(f"`{x.origin.op}`: {why}" for x, why in kernel.stored.items())
        is_repacked = any(load.attr.key in self._repacked for load in kernel.loads)
        reads = self._bytes(kernel.loads, operands)
        writes = self._bytes(spec.places_in(kernel.parts), operands)
        found = dict(self._values(kernel, operands))
        values = tuple(found.values())
        return Description(
            "",
            (*operations, *(Origin(CALL, at) for at in calls)),
            "; ".join(reasons),
            ("reads weights that were repacked when they were bound",) * is_repacked,
            total(reads),
            total(writes),
            ZERO,
            tuple(zip(reads, writes, strict=True)),
            self._shared.setdefault(values, values),
            tuple(self._identities.setdefault(x, len(self._identities)) for x in found),
        )

    def _bytes(self, accesses: Iterable[Expr], operands: Sequence[Node]) -> list[Index]:
        """The bytes of each operand that `accesses` touch. A buffer counts for its size at most."""
        touched: dict[Node, Index] = defaultdict(lambda: ZERO)
        for access in accesses:
            touched[access.attr.key] += _elements(access)
        moved = dict.fromkeys(operands, ZERO)
        for node, count in touched.items():
            moved[self._aliases.get(node, node)] += clamp(count, node.size) * node.dtype.itemsize
        return list(moved.values())

    def _values(self, kernel: Fused, operands: Sequence[Node]) -> Iterator[tuple[Hashable, Value]]:
        """The tensors that the kernel computes, each with a key that all variants share."""
        for node in _never_stored(kernel):
            yield node, Value(_without_calls(node.origin), Allocation(node.shape, node.dtype))
        for part in (x for x in kernel.parts if isinstance(x, Attention)):
            anchor = next(filter(is_anchor, kernel.computed))
            shape = part.batch.extent, part.row.extent, part.key.extent
            # The scores come from the first matmul, and the anchor's own origin is the second.
            first = next((x for x in anchor.origins if x.op == anchor.origin.op), anchor.origin)
            origin = Origin("attention scores", first.at)
            yield (anchor, "scores"), Value(origin, Allocation(shape, part.operands))
        for node, why in kernel.stored.items():
            if (memory := self._aliases.get(node, node)) in operands:
                array = Allocation(node.shape, node.dtype)
                yield node, Value(_stored_as(node, kernel), array, operands.index(memory), str(why))


def _elements(access: Expr) -> Index:
    return product(ceil_div(x.extent, period(access, x) or 1) for x in access.free)


def _without_calls(origin: Origin) -> Origin:
    return Origin(*origin[:3])


def _stored_as(node: Node, kernel: Fused) -> Origin:
    """What to call a stored node. One that a pass made for a matmul is named after its role."""
    if node.exprs or any(x.exprs and x.origins == node.origins for x in kernel.computed):
        return _without_calls(node.origin)
    role = "row order" if node in kernel.computed else "input"
    return Origin(f"{role} of {node.origin.op}", None)


def _never_stored(kernel: Fused) -> list[Node]:
    """The tensors that fusion keeps out of memory. Views are free anyway, and do not count."""
    stored = {*kernel.stored, *(x for node in kernel.stored if is_view(node) for x in node.inputs)}
    # A prologue that is launched apart stores its last value under a node with no formula.
    copies = [node.origins for node in kernel.stored if not node.exprs]
    stored.update(x for x in kernel.computed[-1:] if x.origins in copies)
    return [x for x in kernel.computed if x.exprs and x not in stored and not is_view(x)]


def _kind(part: Part) -> LaunchKind:
    match part:
        case Loop():
            return LaunchKind.REDUCTION if find(Op.FOLD, *spec.exprs_in(part)) else LaunchKind.MAP
        case Contraction():
            picks = part.weight_index and part.batch in part.weight_index.free
            return LaunchKind.GROUPED_GEMM if picks or part.ragged_rows else _MATMULS[part.regime]
        case Attention():
            return LaunchKind.ATTENTION
        case Sort() | spec.RadixSort():
            return LaunchKind.SORT
        case Scan():
            return LaunchKind.SCAN
        case spec.SegmentedFold():
            return LaunchKind.SEGMENTS
    assert_never(part)


def _notes(part: Part) -> Iterator[str]:
    match part:
        case Attention():
            if part.start.op is not Op.CONST or part.stop.args:
                yield "skips the keys that the mask hides"
            if part.runs:
                yield "neighbouring tokens of one sequence share their tiles of keys"
            if part.has_statistics:
                yield "takes a maximum or a total of the scores from its online softmax"
            if not part.normalizes:
                yield "weighs the values with no softmax"
            if part.tile_may_be_visible.op is not Op.CONST:
                yield "tests the mask on each tile's range of rows, and skips hidden tiles"
        case Contraction():
            if part.weight_index or part.ragged_rows:
                tiles = ", for a tile of sorted rows" if part.ragged_rows else ""
                yield f"reads each chosen weight in place{tiles}"
            if part.tail_loops:
                yield f"reduces its result in the task that owns the {part.tail_axis}s"
            if find(Op.FOLD, part.activation):
                yield "reduces its input as a prologue"
            if part.exact_codes and (part.is_int8 or part.regime is not Regime.ONE):
                yield "multiplies the program's own 8-bit codes, and scales the sums"
            if part.quantizes:
                yield f"quantizes its input to int8 as a prologue, in blocks of {spec.INT8_BLOCK}"
            if part.why_not_int8:
                yield f"no int8 activations, because {part.why_not_int8}"
            if part.fp8_rows:
                yield "rounds its input and its weights to fp8"
            if part.why_not_fp8:
                yield f"no fp8 activations, because {part.why_not_fp8}"
            if has_codebooks(part):
                yield "looks up runs of weights in codebooks"
            else:
                yield from map(_weight_note, spec.leaves(part, Weight))
        case Scan():
            count = (part.batch.extent * part.column.extent).constant
            yield (
                "is sequential" if count == 1 else f"runs {count or 'its'} recurrences in parallel"
            )
            yield f"keeps its state in {'a workspace' if part.workspace else 'registers or cache'}"
        case Loop() | Sort() | spec.RadixSort() | spec.SegmentedFold():
            pass
        case _:
            assert_never(part)


def _weight_note(weight: Weight) -> str:
    if affine := weight.affine:
        key = table_key(affine.code)
        groups = f" in groups of {affine.group}" if affine.group else ""
        if dtypes.is_float(affine.code.dtype) and not key:
            return f"decodes 8-bit floats{groups} in registers"
        low, high = (key or affine.code).bounds
        bits = int(high - low).bit_length()
        table = ", through a table" if key else ""
        return f"decodes {bits}-bit codes{groups} in registers{table}"
    if weight.int8:
        return f"decodes {weight.int8.bits}-bit codes in registers"
    steps = list(postorder([weight.value], lambda e: e.args))
    if all(e.op in _MOVES for e in steps):
        loads = [e for e in steps if e.op is Op.LOAD] or [weight.value]
        return f"reads {dtypes.SHORT_NAMES[loads[-1].dtype]} weights"
    return "general path: computes each weight in registers"


def _phase_flops(phase: spec.Phase, part: Scan) -> Index:
    """For one batch and one step."""
    value = phase.store.value if isinstance(phase, spec.Output) else phase.value
    floats = (e for e in walk(value) if dtypes.is_float(e.dtype) and e.op not in _MOVES)
    loops = (e.args[0].free if e.op is Op.FOLD else e.free for e in floats)
    return total(product(x.extent for x in free - {part.batch, part.time}) for free in loops)


def _flops(part: Part) -> Index:
    match part:
        case Contraction():
            columns = total(x.column.extent * len(x.weights) for x in part.sections)
            ragged = part.ragged_rows
            rows = ragged.total if ragged else part.batch.extent * part.row.extent
            return 2 * rows * part.depth.extent * columns + total(map(_flops, part.tail_loops))
        case Attention():
            widths = part.depth.extent + part.column.extent
            return product((2, part.batch.extent, part.row.extent, part.key.extent, widths))
        case Scan():
            steps = part.batch.extent // part.sequences * part.time.extent
            return total(_phase_flops(x, part) for x in part.step) * steps
        case Loop() | Sort() | spec.RadixSort() | spec.SegmentedFold():
            values = postorder(spec.exprs_in(part), lambda e: e.args)
            floats = (e for e in values if dtypes.is_float(e.dtype) and e.op not in _MOVES)
            loops = (e.args[0].free if e.op is Op.FOLD else e.free for e in floats)
            return total(product(x.extent for x in free) for free in loops)
    assert_never(part)
