"""Find a weight's decode form from its arithmetic, whatever the format is called."""

from __future__ import annotations

import math

from fusewright.ir import build, dtypes
from fusewright.ir.access import period
from fusewright.ir.build import const, op
from fusewright.ir.dtypes import F32, I32
from fusewright.ir.expr import Expr, find, loaded_atoms, unwrapped_bounds
from fusewright.ir.index import ZERO, Atom, Div, Mod, Var
from fusewright.ir.spec import Affine, Field, Weight

SMALLEST_GROUP = 8
LARGEST_CODE, LARGEST_TABLE = 1 << 16, 256


def analyse(value: Expr, depth: Var) -> Weight:
    shifts = (build.as_known_index(e.args[1]) for e in find("shr", value))
    atoms = {atom for shift in shifts if shift for atom in shift.atoms if depth in atom.free}
    digits = {_digit(atom, depth) for atom in atoms}
    return Weight(value, _affine(value, depth), tuple(sorted(filter(None, digits))))


def _digit(atom: Atom, depth: Var) -> tuple[int, int] | None:
    """(stride, extent), if `atom` is `depth // stride % extent`."""
    if isinstance(atom, Mod) and atom.by.constant:
        if atom.x.atom is depth:
            return 1, atom.by.constant
        if isinstance(inner := atom.x.atom, Div) and inner.x.atom is depth and inner.by.constant:
            return inner.by.constant, atom.by.constant
    return None


def _affine(value: Expr, depth: Var) -> Affine | None:
    if value.dtype != F32:
        return None
    # Throughout, `value == code * scale + offset`.
    code, scale, offset = value, const(1, F32), const(0, F32)
    zero, rest = const(0, I32), offset
    while _is_exact(code):
        slow = [x for x in code.args if not 0 < period(x, depth) < SMALLEST_GROUP]
        fast = [x for x in code.args if x not in slow]
        if len(fast) != 1 or (code.op == "div" and code.args[1] is fast[0]):
            break
        term = build.cast(slow[0], F32) if slow else const(-1, F32)
        if code.op in ("mul", "div", "neg"):
            scale = op("div" if code.op == "div" else "mul", scale, term)
            zero, rest = const(0, I32), offset
        elif code.op in ("add", "sub"):
            subtracts = code.op == "sub" and code.args[0] is fast[0]
            step = op("mul", scale, op("neg", term) if subtracts else term)
            offset = step if offset.value == 0 else op("add", offset, step)
            if code.op == "sub" and not subtracts:
                scale, zero, rest = op("neg", scale), const(0, I32), offset
            elif (whole := _small_integer(term)) is None:
                zero, rest = const(0, I32), offset
            else:
                zero = op("add" if subtracts else "sub", zero, whole)
        code = fast[0]
    if max(map(abs, code.bounds)) >= LARGEST_CODE and not table_key(code):
        return None
    group = math.gcd(period(scale, depth), period(offset, depth))
    return Affine(code, scale, offset, group, field_of(code), zero, rest)


def _small_integer(term: Expr) -> Expr | None:
    if term.value is not None:
        return const(int(term.value), I32) if term.value in range(-256, 257) else None
    inner = build.without_float_casts(term)
    inner = inner.args[0] if inner.op == "cast" else inner
    small = dtypes.is_integer(inner.dtype) and max(map(abs, inner.bounds)) <= 256
    return build.cast(inner, I32) if small else None


def table_key(code: Expr) -> Expr | None:
    """What picks the code from a small table, if that is how it comes about."""
    keys = loaded_atoms(code.indices) if code.op == "load" else []
    small = len(keys) == 1 and keys[0].limit.high <= LARGEST_TABLE and keys[0].free == code.free
    return keys[0].value if small else None


def _is_exact(e: Expr) -> bool:
    """Whether `e` is linear in an operand, up to rounding that kernels may skip."""
    if e.op not in ("cast", "neg", "add", "sub", "mul", "div") or e.dtype == dtypes.BOOL:
        return False
    if dtypes.is_float(e.dtype):
        return e.dtype != dtypes.F64
    return e.bounds == unwrapped_bounds(e)


def field_of(code: Expr) -> Field | None:
    if code.op != "and" or (mask := code.args[1].value) is None or mask & (mask + 1) or mask < 1:
        return None
    word, shift = code.args[0], ZERO
    while word.op == "cast" and dtypes.is_integer(word.args[0].dtype):
        if mask.bit_length() > dtypes.bits(word.dtype):
            return None
        word = word.args[0]
    if word.op == "shr" and (amount := build.as_known_index(word.args[1])) is not None:
        word, shift = word.args[0], amount
    # Bits above a word's own width would be copies of its sign.
    if shift.high + mask.bit_length() > min(dtypes.bits(word.dtype), 32):
        return None
    return Field(build.cast(word, dtypes.U32), shift, mask.bit_length())
