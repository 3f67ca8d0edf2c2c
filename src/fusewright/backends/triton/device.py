"""Functions that generated kernels call.

Triton's interpreter has no libdevice and no arithmetic on bf16, so neither is relied on.
"""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)
"""Each use of inline PTX has a plain form beside it, which computes the same."""


@triton.jit
def begin(OVERLAP: tl.constexpr):
    """Lets the next launch get ready."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def fetch(pointer):
    """Into L2, which is right even for memory that is still being written."""
    if PTX:
        text: tl.constexpr = "prefetch.global.L2 [$1];"
        tl.inline_asm_elementwise(text, "=r,l", [pointer], tl.int32, False, 1)


@triton.jit
def opaque(word):
    """Triton 3.6's LLVM vectorizes long chains of integer operations, and gets some wrong."""
    if PTX:
        word = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [word], word.dtype, True, 1)
    return word


@triton.jit
def hold(table, size: tl.constexpr):
    """An entry for each thread, in what Triton takes for a scalar."""
    if PTX:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        return tl.load(table + lane % size)
    else:
        return 0


@triton.jit
def look_up(held, table, size: tl.constexpr, entry):
    if PTX:
        text: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        operands = held, entry.to(tl.int32)
        return tl.inline_asm_elementwise(text, "=r,r,r", operands, tl.float32, False, 1)
    else:
        return tl.load(table + (entry & size - 1))


@triton.jit
def decode_pair(word, mask, base, unit, bias, scale, rest):
    """`(((word & mask | base) * unit + bias) * scale + rest`, in each half of the word."""
    dtype: tl.constexpr = scale.dtype
    if PTX:
        kind: tl.constexpr = "f16x2" if dtype == tl.float16 else "bf16x2"
        text: tl.constexpr = (
            "{.reg .b32 t, a, b; lop3.b32 t, $2, $3, $4, 0xea;"
            "mov.b32 a, {$5, $5}; mov.b32 b, {$6, $6}; fma.rn." + kind + " t, t, a, b;"
            "mov.b32 a, {$7, $7}; mov.b32 b, {$8, $8}; fma.rn." + kind + " t, t, a, b;"
            "mov.b32 {$0, $1}, t;}"
        )
        operands = word, mask, base, unit, bias, scale, rest
        return tl.inline_asm_elementwise(
            text, "=h,=h,r,r,r,h,h,h,h", operands, (scale.dtype, scale.dtype), True, 1
        )
    else:
        word, unit, bias, scale, rest = (
            word & mask | base,
            widen(unit),
            widen(bias),
            widen(scale),
            widen(rest),
        )
        low = widen(word.to(tl.uint16).to(dtype, bitcast=True))
        high = widen((word >> 16).to(tl.uint16).to(dtype, bitcast=True))
        low, high = (low * unit + bias) * scale + rest, (high * unit + bias) * scale + rest
        return narrow(low, dtype), narrow(high, dtype)


@triton.jit
def settle():
    """Waits until Hopper's asynchronous dots have read their operands.

    Triton lets the next step of a loop overwrite those that lie in registers.
    """
    if PTX:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _summary(a, b, c, d, e, f, g, h):
    return tl.minimum(a, e), tl.maximum(b, f), tl.minimum(c, g), d + h


@triton.jit
def summarize(a, b, c, d):
    """The least, the greatest, the least and the sum, in one round of barriers."""
    if INTERPRETED:
        return tl.min(a), tl.max(b), tl.min(c), tl.sum(d)
    else:
        return tl.reduce((a, b, c, d), 0, _summary)


@triton.jit
def stack(a, b):
    """Eight rows of each in turn. A thread of an MMA holds rows that lie eight apart."""
    both = tl.reshape(tl.join(a, b), (a.shape[0] // 8, 8, a.shape[1], 2))
    return tl.reshape(tl.permute(both, (0, 3, 1, 2)), (2 * a.shape[0], a.shape[1]))


@triton.jit
def unstack(x):
    both = tl.permute(tl.reshape(x, (x.shape[0] // 16, 2, 8, x.shape[1])), (0, 2, 3, 1))
    return tl.split(tl.reshape(both, (x.shape[0] // 2, x.shape[1], 2)))


@triton.jit
def arrives_last(counter, count):
    """True in one of `count` programs, which then sees what the others stored."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def add_shares(place, stride, count, live, MOST: tl.constexpr):
    """In a fixed order, so that the result does not depend on who came last."""
    total = tl.load(place, live, 0, cache_modifier=".cg")
    for i in tl.static_range(1, MOST):
        total += tl.load(place + i * stride, live & (i < count), 0, cache_modifier=".cg")
    return total


@triton.jit
def merge_shares(tops, places, stride, count, live, GAIN: tl.constexpr):
    """The softmax's total and sums over all shares. Each total lies after its top."""
    top = tl.load(tops, live, 0, cache_modifier=".cg")
    total, sums = tl.zeros(top.shape, top.dtype), tl.zeros(places.shape, top.dtype)
    for first in range(0, count, 8):
        for j in tl.static_range(8):
            at, real = (first + j) * stride, live & (first + j < count)
            own = tl.load(tops + at, real, float("-inf"), cache_modifier=".cg")
            now = tl.maximum(top, own)
            kept, added = tl.exp2((top - now) * GAIN), tl.exp2((own - now) * GAIN)
            total = total * kept + added * tl.load(tops + at + 1, real, 0, cache_modifier=".cg")
            sums = sums * kept + added * tl.load(places + at, real, 0, cache_modifier=".cg")
            top = now
    return total, sums


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def small_to_float(x):
    """For 0 <= x < 2**23. The instruction that converts is several times slower."""
    return (x | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def store(pointer, value, mask):
    pointer, value = tl.broadcast(pointer, value)
    tl.store(pointer, value, mask)


@triton.jit
def inside(x, limit):
    return (x.to(tl.int64) >= 0) & (x.to(tl.int64) < limit)


@triton.jit
def checked(x, limit, live, fault, step):
    """An index out of range is reported, and reads as 0."""
    valid = inside(x, limit)
    value, bad = tl.broadcast(x.to(tl.int64), (valid == 0) & live)
    none = value * 0
    tl.store(fault + none, none + step + 1, bad)
    tl.store(fault + none + 1, value, bad)
    tl.store(fault + none + 2, none + limit, bad)
    return tl.where(valid, x, 0)


@triton.jit
def dot(a, b, sums):
    if INTERPRETED and a.dtype == tl.bfloat16:
        return tl.dot(widen(a), widen(b), sums, input_precision="ieee")
    elif sums.dtype == tl.float32:
        return tl.dot(a, b, sums, input_precision="ieee")
    else:
        return sums + tl.sum(a[:, :, None] * b[None, :, :], 1)


@triton.jit
def max(a, b):
    a, b = tl.broadcast(a, b)
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def min(a, b):
    a, b = tl.broadcast(a, b)
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def beats(a, b):
    return (a > b) | ((a != a) & (b == b))


@triton.jit
def prod(a, b):
    return a * b


@triton.jit
def _nan_wins(x, found, axis: tl.constexpr, keep: tl.constexpr):
    if x.dtype.is_floating():
        found += tl.sum(tl.where(x != x, x, 0), axis, keep_dims=keep)
    return found


@triton.jit
def fold_sum(x, axis: tl.constexpr, keep: tl.constexpr):
    return tl.sum(x, axis, keep_dims=keep)


@triton.jit
def fold_prod(x, axis: tl.constexpr, keep: tl.constexpr):
    return tl.reduce(x, axis, prod, keep_dims=keep)


@triton.jit
def fold_max(x, axis: tl.constexpr, keep: tl.constexpr):
    return _nan_wins(x, tl.max(x, axis, keep_dims=keep), axis, keep)


@triton.jit
def fold_min(x, axis: tl.constexpr, keep: tl.constexpr):
    return _nan_wins(x, tl.min(x, axis, keep_dims=keep), axis, keep)


@triton.jit
def fold_argmax(x, where, axis: tl.constexpr, keep: tl.constexpr):
    best = (x == fold_max(x, axis, True)) | (x != x)
    return tl.min(tl.where(best, where.to(tl.int64), 1 << 62), axis, keep_dims=keep)


@triton.jit
def div(a, b):
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def floor(x):
    """The instruction takes a subnormal for zero."""
    below = tl.floor(x)
    return tl.where(below > x, below - 1, below)


@triton.jit
def fmod(x, y):
    """Triton's own rounds the product, and so loses the remainder of a large quotient."""
    size, by = tl.broadcast(tl.abs(x), tl.abs(y))
    rest = tl.fma(-tl.floor(size / by), by, size)
    rest = tl.where(rest < 0, rest + by, rest)
    return tl.where(x < 0, -rest, rest)


@triton.jit
def rint(x):
    below = floor(x)
    odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


@triton.jit
def tanh(x):
    far = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)
    s = x * x
    near = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    limit: tl.constexpr = 0.25 if x.dtype == tl.float32 else 0.03
    return tl.where(tl.abs(x) < limit, near, tl.where(x < 0, -far, far))


@triton.jit
def pow(x, y):
    x, y = tl.broadcast(x, y)
    size = tl.exp(tl.log(tl.abs(x).to(tl.float64)) * y.to(tl.float64)).to(x.dtype)
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, size)
    whole = tl.floor(y) == y
    odd = whole & (tl.floor(y * 0.5) * 2 != y)
    undefined = (x < 0) & (x > float("-inf")) & (whole == 0)
    return tl.where(undefined, float("nan"), tl.where((x < 0) & odd, -size, size))


@triton.jit
def soften(scores, top, total, sums, GAIN: tl.constexpr, SMALL: tl.constexpr):
    """One step of an online softmax of `2 ** (scores * GAIN)`: the weights, and the rows' state.

    Scores that are `SMALL` cannot overflow, and so take one multiply-add.
    """
    now = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    weights = tl.exp2(scores * GAIN - now * GAIN if SMALL else (scores - now) * GAIN)
    kept = tl.exp2((top - now) * GAIN)
    return weights, now, total * kept + tl.sum(weights, 1, keep_dims=True), sums * kept
