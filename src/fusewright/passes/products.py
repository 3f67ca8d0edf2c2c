"""Keep the products that a program adds from becoming fused multiply-adds.

Every compiler that we use contracts `a * b + c` into an FMA, which skips the product's rounding.
A layer norm that is spelled `x * r - mean * r` then gives, for a constant row, not 0 but the
rounding error of one product, times an `r` of a million. So such a product becomes `mul_rn`, which
back ends spell in a way that cannot be contracted. FMAs remain where the speed comes from them and
the order of operations is ours anyway: in sums, in scores, and in the decoding of integer codes.
"""

from __future__ import annotations

from fusewright.ir import build, dtypes
from fusewright.ir.expr import Expr, postorder
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Attention, Part, Weight, leaves, rewritten


def round_products(part: Part) -> Part:
    operands = [x.value for x in leaves(part, Weight)]
    operands += [part.keys, part.values] if isinstance(part, Attention) else []
    decoded = {e: e for e in operands if _is_decoded(e)}
    return rewritten(part, Rewriter(exact=decoded, operations=_apart))


def _is_decoded(e: Expr) -> bool:
    values = postorder([e], lambda x: x.args)
    return any(x.op == "load" and dtypes.is_integer(x.dtype) for x in values)


def _apart(e: Expr) -> Expr:
    if e.op in ("add", "sub") and dtypes.is_float(e.dtype):
        return build.make(e.op, e.dtype, *map(_rounded, e.args))
    return e


def _rounded(term: Expr, depth: int = 8) -> Expr:
    """Compilers see through signs, conversions that do nothing, and choices that they can make."""
    if not dtypes.is_float(term.dtype):
        return term
    if term.op == "mul" and not _scales_a_score(term):
        return build.make("mul_rn", term.dtype, *term.args)
    if term.op in ("neg", "cast", "select") and depth:
        return build.make(term.op, term.dtype, *(_rounded(x, depth - 1) for x in term.args))
    return term


def _scales_a_score(product: Expr) -> bool:
    return any(
        x.op == "hole" and x.attr == "dot" for x in map(build.without_float_casts, product.args)
    )
