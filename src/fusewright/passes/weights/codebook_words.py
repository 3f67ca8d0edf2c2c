"""Restate a codebook of a few small integers as 4-bit codes, for the kernels that take those.

The codebook kernel multiplies floats, and only weights from codebooks. With int8 activations, or
beside other kinds of weight, a codebook is better read as words. Each of its runs becomes a word of
nibbles that number the run's levels. Signs, if it has any, become the nibbles' top bits. So one
look-up and a few operations give the codes of 8 weights. With the levels (8, 25, 43):

    weights    25  8  -8  43    8  -25  8  8
    codes       1  0   8   2    0    9  0  0     the word 0x02089001

Weights 0 to 3 are the low nibbles of the word's bytes, as the int8 kernel likes them. A table of 16
then gives each code's value, unless the levels are consecutive.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fusewright.ir import build
from fusewright.ir.arrays import to_numpy
from fusewright.ir.build import cast, op
from fusewright.ir.codebooks import LookUp, codebook_of, has_codebooks, look_up_in_place
from fusewright.ir.dtypes import BF16, F32, I8, I32, U32, Array
from fusewright.ir.expr import Expr, find, walk
from fusewright.ir.graph import Constant, Node, Origin
from fusewright.ir.index import Var, as_index
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter, substitute
from fusewright.ir.spec import Buffer, Contraction, Weight


def _place(step: Any) -> Any:
    """The shift of each of a word's 8 steps."""
    return step % 4 * 8 + step // 4 * 4


class CodebookWords:
    """One serves a whole program. It adds its tables to `bound`, once each."""

    def __init__(self, bound: dict[Node, Array], int8: bool):
        self._bound, self._int8 = bound, int8
        self._tables: dict[bytes, Constant] = {}

    def restated(self, part: Contraction) -> Contraction:
        length = part.depth.extent.constant
        if not length or length % 8 or (has_codebooks(part) and not self._int8):
            return part
        return part.with_weights(partial(self._in_words, depth=part.depth))

    def _in_words(self, weight: Weight, column: Var, depth: Var) -> Weight:
        loads = (x for x in find(Op.LOAD, weight.value) if x.dtype == I8)
        found = {x: y for x in loads if (y := look_up_in_place(x, column, depth))}
        if len(found) != 1:
            return weight
        ((load, look_up),) = found.items()
        if (entries := self._entries(look_up, depth)) is None:
            return weight
        levels, numbers = np.unique(entries.astype(I32), return_inverse=True)
        codebook = codebook_of(weight.value, column, depth)
        factors = codebook.factors(weight.value)
        own = [x for x in factors if load in walk(x)]
        signs = [x for x in factors if x in codebook.signs]
        # A sign can move into the codes if the entry is a factor too, and each is used only once.
        is_factor = own == [entry := cast(load, F32)]
        uses = sum(sign in walk(x) for sign in signs for x in factors)
        is_signed = is_factor and uses == 1
        if len(codebook.signs) > is_signed or len(levels) > (8 if is_signed else 16):
            return weight
        word, exact = self._word(numbers.reshape(entries.shape), look_up, depth), {}
        if is_signed:
            sign = codebook.signs[signs[0]]
            word, exact[signs[0]] = op(Op.OR, word, _top_bits(sign.bits(depth, 8))), sign.value
            levels = np.concatenate([np.resize(levels, 8), -np.resize(levels, 8)])
        code = op(Op.AND, op(Op.SHR, word, build.index(_place(depth % 8), U32)), 15)
        if (np.diff(levels) == 1).all():
            exact[entry] = cast(op(Op.ADD, cast(code, I32), int(levels[0])), F32)
        else:
            exact[entry] = cast(self._load(np.resize(levels, 16).astype(BF16), code), F32)
        value = Rewriter(exact=exact)(weight.value)
        return weight if load in walk(value) else Weight(value)

    def _entries(self, look_up: LookUp, depth: Var) -> Array | None:
        """The table as [keys, run], if it is bound and is no more than that."""
        run, key, stride, first = look_up
        assert isinstance(first, Expr)
        is_plain = run in (4, 8) and stride == run and first.indices[0] is depth % run
        if not is_plain or first.attr.key not in self._bound or key.bounds[0] < 0:
            return None
        values, count = to_numpy(self._bound[first.attr.key]).reshape(-1), int(key.bounds[1]) + 1
        is_checked = any(x.op is Op.INDEX and x.indices[0].atom for x in (key, *key.args))
        return None if is_checked or values.size != count * run else values.reshape(count, run)

    def _word(self, numbers: Array, look_up: LookUp, depth: Var) -> Expr:
        table = (numbers.astype(np.int64) << _place(np.arange(look_up.run))).sum(-1).astype(U32)
        if look_up.run == 8:
            return self._load(table, look_up.key)
        keys = (substitute(look_up.key, {depth: depth // 8 * 8 + step}) for step in (0, 4))
        low, high = (self._load(table, key) for key in keys)
        return op(Op.OR, low, op(Op.SHL, high, 4))

    def _load(self, table: Array, key: Expr) -> Expr:
        shape, origins = (as_index(len(table)),), (Origin("codebook", None),)
        new = Constant(shape=shape, dtype=table.dtype, origins=origins, array=table)
        node = self._tables.setdefault(table.dtype.name.encode() + table.tobytes(), new)
        self._bound[node] = node.array
        return build.load(Buffer(node, node.dtype), [build.to_index(key, shape[0])])


def _top_bits(byte: Expr) -> Expr:
    """Each bit as the top of its step's nibble. Four copies, 7 bits apart, place all but one."""
    seven = op(Op.AND, op(Op.MUL, op(Op.AND, byte, 127), 0x00204081 << 3), 0x88888888)
    return op(Op.OR, seven, op(Op.SHL, op(Op.AND, byte, 128), 24))
