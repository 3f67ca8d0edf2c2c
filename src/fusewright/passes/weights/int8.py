"""Give a contraction to the byte dot products, where its weights are small integer codes.

Integer dot products take unsigned bytes, so each weight is restated as an `Int8Form`. Signed codes
from -8 to 7 become codes from 0 to 15 with a zero point of 8. A table of values such as 0, 0.5 and
1.5 becomes the integers 0, 1 and 3, and the scale is halved.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fusewright.ir import dtypes
from fusewright.ir.build import cast, const, op
from fusewright.ir.dtypes import F32, I32, U32, Array
from fusewright.ir.expr import Expr, loaded_atoms
from fusewright.ir.graph import Node
from fusewright.ir.index import Var
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import INT8_BLOCK, Affine, Contraction, Int8Form
from fusewright.passes.graph.structure import table_key
from fusewright.passes.weights import dequant

FINEST_UNIT = 2**-8
"""A table's entries must all be multiples of a power of two that is at least this."""
MAX_ZERO = (1 << 15) - 128
"""Kernels hold a zero in 16 bits, and may move it by 128 to make codes signed."""


class _Unfit(Exception):
    """Why a weight cannot meet int8 activations."""


def use_int8(part: Contraction, data: Mapping[Node, Array], has_kernels: bool) -> Contraction:
    if part.exact_codes:
        return part
    try:
        if not has_kernels:
            raise _Unfit("this target has no int8 kernels")
        if part.accumulator != F32:
            raise _Unfit(f"the sums are {part.accumulator.name}")
        return _with_forms(part, data)
    except _Unfit as reason:
        return replace(part, why_not_int8=str(reason))


def with_forms(part: Contraction, data: Mapping[Node, Array]) -> Contraction | None:
    try:
        return _with_forms(part, data)
    except _Unfit:
        return None


def affine_of(value: Expr, depth: Var) -> Affine | None:
    """An integer's form has no scale and no bias, so that its sums can stay integers."""
    affine = dequant.analyse(cast(value, F32), depth).affine
    if value.dtype == F32 or (affine and (affine.scale.value, affine.bias.value) == (1, 0)):
        return affine
    nothing = const(0, F32)
    return Affine(value, const(1, F32), nothing, 0, None, const(0, I32), nothing)


def _with_forms(part: Contraction, data: Mapping[Node, Array]) -> Contraction:
    """One staged activation serves all of the weights, so all of them must fit."""
    return part.with_weights(lambda x, _: replace(x, int8=_int8_form(x.value, part.depth, data)))


def _int8_form(value: Expr, depth: Var, data: Mapping[Node, Array]) -> Int8Form:
    if (affine := affine_of(value, depth)) is None:
        raise _Unfit("a weight is not integer codes with a scale for each group")
    if (group := math.gcd(affine.group, INT8_BLOCK)) < dequant.MIN_GROUP:
        raise _Unfit(f"groups of {affine.group} are no multiple of {dequant.MIN_GROUP}")
    code, field, unit, table = affine.code, affine.field, 1.0, tuple[int, ...]()
    low, high = code.bounds
    if (key := table_key(code)) and (known := _integer_table(code, data)):
        unit, table = known
        low, high, field = min(table), max(table), dequant.field_of(key)
        code = op(Op.DIV, cast(code, F32), unit)
    elif dtypes.is_float(code.dtype) and not key:
        raise _Unfit("a weight's codes are floats")
    elif dtypes.is_float(code.dtype):
        raise _Unfit("a weight's table is not bound, or does not hold small integers")
    if high - low > 255:
        raise _Unfit("a weight's codes have more than 8 bits")
    scale, bias = op(Op.MUL, affine.scale, unit), affine.bias
    zero = op(Op.SUB, op(Op.MUL, affine.zero, round(1 / unit)), low)
    if value.dtype != F32 and (unit != 1 or max(map(abs, zero.bounds)) >= MAX_ZERO):
        raise _Unfit("a weight's integers lie too far from zero")
    if max(map(abs, zero.bounds)) >= MAX_ZERO:
        zero, bias = const(0, I32), op(Op.ADD, affine.offset, op(Op.MUL, scale, low))
    code = cast(op(Op.SUB, cast(code, I32), const(low, I32)), U32)
    bits, table = int(high - low).bit_length(), tuple(int(x - low) for x in table)
    return Int8Form(code, bits, zero, scale, bias, group, field, table)


def _integer_table(code: Expr, data: Mapping[Node, Array]) -> tuple[float, tuple[int, ...]] | None:
    """A power of two, and each entry of the table that `code` reads as a multiple of it."""
    (key,), node = loaded_atoms(code.indices), code.attr.key
    if not key.fits or node not in data:
        return None
    keys = range(int(key.value.bounds[1]) + 1)
    places = [Rewriter({key: i}).index(code.indices[0]).constant for i in keys]
    if None in places:
        return None
    entries, unit = np.asarray(data[node]).reshape(-1)[np.array(places)].tolist(), 1.0
    while unit >= FINEST_UNIT:
        if all((x / unit).is_integer() and abs(x / unit) <= 256 for x in entries):
            return unit, tuple(int(x / unit) for x in entries)
        unit /= 2
    return None
