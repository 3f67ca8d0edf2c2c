"""What only NVIDIA's instructions can say. Each has a plain form, which computes the same."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusewright.backends.triton.device.scalars import narrow, widen

PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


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
        word = word & mask | base
        unit, bias, scale, rest = widen(unit), widen(bias), widen(scale), widen(rest)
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
