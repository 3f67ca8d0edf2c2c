"""Find the floats that AVX2 decodes best four at a time, from the four bytes of a word.

With 8 lanes, a look-up among 16 floats takes two slow permutes and a blend. One shuffle of bytes
does 32 look-ups, so a table is split into planes of bytes, and all of a word's low nibbles, or its
high ones, are looked up together. A float8 needs only 16-bit arithmetic, which has twice the lanes.
The other three results serve the steps of depth that read the same word. `fours.h` has the code.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.ir import build, minifloats
from fusewright.ir.build import cast, op
from fusewright.ir.dtypes import BF16, F32, I32, U32
from fusewright.ir.expr import Expr
from fusewright.ir.index import Loaded
from fusewright.ir.ops import Op

LANES = 8


class OneOfFour(NamedTuple):
    word: Expr
    shift: int
    """Where in the word its bits begin."""
    table: Expr | None
    """The first entry of the table that it is looked up in, or None for a float8."""


def one_of_four(e: Expr) -> OneOfFour | None:
    if e.op is Op.LOAD and e.dtype in (F32, BF16):
        key = e.indices[0].atom
        if isinstance(key, Loaded) and key.limit.constant == 16:
            field = _field(key.value, 4)
            return field and OneOfFour(*field, build.load(e.attr, [0]))
    elif (byte := minifloats.byte_behind(e)) and (field := _field(byte, 8)):
        # Repacking stores a signed byte as its distance from -128.
        for flip, pattern in (0, byte), (0x80808080, op(Op.ADD, cast(byte, I32), -128)):
            if e is minifloats.e4m3_as_half(pattern):
                return OneOfFour(op(Op.XOR, field[0], flip), field[1], None)
    return None


def _field(e: Expr, bits: int) -> tuple[Expr, int] | None:
    """The word and the shift, if `e` is an aligned field of a uint32, at a known place."""
    while e.op is Op.CAST and e.args[0].bounds == e.bounds:
        e = e.args[0]
    if e.op is Op.AND and e.args[1].value == (1 << bits) - 1:
        e = e.args[0]
    elif e.op is not Op.SHR or e.args[1].value != 32 - bits:
        return None
    word, shift = (e.args[0], e.args[1].value) if e.op is Op.SHR else (e, 0)
    is_known = shift is not None and shift in range(0, 32, bits)
    return (word, int(shift)) if is_known and word.dtype == U32 else None
