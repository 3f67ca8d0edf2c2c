"""fp8 activations: a matmul of many rows rounds both of its factors to e4m3.

Each row of the activation is divided by a scale that brings its largest value to 448, the largest
e4m3. A launch of its own stores those codes and scales. Weights stay packed. Each column gets a
*unit* in the same way, once, from a bound on its weights: with 4-bit codes, a zero of 8 and scales
of at most 0.007, the unit is 8 * 0.007 / 448. The kernel divides a group's scale by that unit as it
dequantizes, and multiplies each sum by its row's scale and its column's unit.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from fusewright.ir import build, dtypes
from fusewright.ir.build import op
from fusewright.ir.dtypes import E4M3, F32
from fusewright.ir.expr import Expr, find, loaded_atoms
from fusewright.ir.index import Var, var
from fusewright.ir.layout import Preferences
from fusewright.ir.minifloats import LARGEST_E4M3, decode, saturated_e4m3
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import substitute
from fusewright.ir.spec import Contraction, Fp8Rows, Weight, leaves
from fusewright.passes.weights.dequant import analyse

TINY = 1e-30
"""The least bound, so that a row or a column of zeros can be divided by its scale."""
DEPTH_STEP, MIN_DEPTH, COLUMN_STEP, GROUP_STEP = 32, 128, 4, 16


def why_unfit(part: Contraction, preferences: Preferences) -> str | None:
    """What rules out a matmul whose weights are bound."""
    depth, columns = part.depth.extent.constant or 1, (x.column.extent for x in part.sections)
    if not preferences.fp8_layout:
        return "this target has no fp8 kernels"
    if preferences.invariant:
        return "a row's bits would depend on the number of rows"
    if part.accumulator != F32 or not dtypes.is_half(part.operands):
        return f"the factors are {part.operands.name}"
    if (
        part.weight_index
        or part.least_columns > 1
        or any(4 % len(x.weights) for x in part.sections)
    ):
        return "the kernel picks its weights, reduces its columns, or combines too many weights"
    gathers = loaded_atoms(x for load in find(Op.LOAD, part.activation) for x in load.indices)
    if any(part.row in x.free and part.depth not in x.free for x in gathers):
        # In a language model, this one matmul would add as much error as all the others together.
        return "its rows are picked by an index, as those of an output layer are"
    if depth % DEPTH_STEP or depth < MIN_DEPTH or any((x.constant or 1) % 4 for x in columns):
        return (
            f"K must be a multiple of {DEPTH_STEP} from {MIN_DEPTH} on, and N one of {COLUMN_STEP}"
        )
    forms = [analyse(x.value, part.depth).affine for x in leaves(part.sections, Weight)]
    if not all(x and dtypes.is_integer(x.code.dtype) and _spread(x.code) < 256 for x in forms):
        return "a weight is not integer codes of at most 8 bits, with a scale for each group"
    if any(x and x.group % GROUP_STEP for x in forms):
        return f"a weight's groups are no multiple of {GROUP_STEP}"
    return None


def _spread(code: Expr) -> float:
    return code.bounds[1] - code.bounds[0]


def column_unit(weight: Expr, depth: Var) -> Expr:
    """A scale counts too, or one whose codes are all at the zero could overflow."""
    affine = analyse(weight, depth).affine
    assert affine
    ends = (op(Op.ADD, op(Op.MUL, affine.scale, x), affine.offset) for x in affine.code.bounds)
    bound = reduce(partial(op, Op.MAX), (op(Op.ABS, x) for x in (affine.scale, *ends)))
    if depth in bound.free:
        group = var("unit_group", -(-depth.extent.offset // affine.group))
        bound = build.fold(Fold.MAX, group, substitute(bound, {depth: group * affine.group}))
    return _unit(bound)


def _unit(bound: Expr) -> Expr:
    return op(Op.MUL, op(Op.MAX, bound, TINY), 1 / LARGEST_E4M3)


def takes_fp8(part: Contraction) -> bool:
    return all(x.fp8_unit for x in leaves(part.sections, Weight))


def without_fp8(part: Contraction, why: str | None = None) -> Contraction:
    if not takes_fp8(part):
        return part
    return replace(part.with_weights(lambda x, _: replace(x, fp8_unit=None)), why_not_fp8=why)


def quantized_rows(part: Contraction) -> Fp8Rows:
    """The formulas of the codes and the scales."""
    step = var("fp8_step", part.depth.extent)
    size = op(Op.ABS, substitute(part.activation, {part.depth: step}))
    scale = _unit(build.fold(Fold.MAX, step, size))
    inverse = op(Op.DIV, build.const(1, F32), scale)
    return Fp8Rows(saturated_e4m3(op(Op.MUL, part.activation, inverse)), scale)


def reading_rows(part: Contraction, stored: Fp8Rows) -> Contraction:
    activation = op(Op.MUL, decode(stored.codes, E4M3), stored.scale)
    return replace(part, activation=activation, fp8_rows=stored)
