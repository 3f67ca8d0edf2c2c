"""Compiles one kernel for Hopper with no GPU, and prints its PTX.

Arguments: a format, rows, and "plain" to do without bulk copies.
"""

import sys
from dataclasses import replace

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import fusewright as fw
from fusewright.backends.triton.generate import PREFERENCES, generate
from fusewright.backends.triton.launch import function_from
from fusewright.backends.triton.tiling import H100
from fusewright.bench.weights import random_packed
from fusewright.passes.pipeline import lower


def ptx(name, rows, plain):
    weight = random_packed(name, 1024, 256)
    parts = [*weight.parts.values()]

    def gated(x, *parts):
        both = x @ weight.decode(*parts).astype("float16")
        return both[:, :128] * both[:, 128:]

    program = fw.trace(gated, fw.spec((rows, 1024), "float16"), *parts)
    signature = replace(program.signature, parameters=program.parameters[:1])
    (spec,) = lower(program, signature, dict(enumerate(parts, 1)), (), PREFERENCES).specs
    kernel = generate(spec, H100._replace(has_bulk_copies=not plain))
    function = function_from(kernel.source)
    pointers = [f"*{x.kind.replace('f', 'fp')}{8 * x.itemsize}" for x in kernel.dtypes]
    pointers += "*fp32", "*i32", "*i64"
    types = dict(zip(function.arg_names, [*pointers, "i32", *["constexpr"] * 2], strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = triton.compiler.ASTSource(function, types, {"INDEX": tl.int32, "OVERLAP": 1}, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), kernel.options).asm["ptx"]


if __name__ == "__main__":
    print(ptx(sys.argv[1], int(sys.argv[2]), "plain" in sys.argv))
