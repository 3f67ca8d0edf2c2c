"""From a `KernelSpec` to a Python module with one Triton kernel. It needs no GPU and no Triton."""

from __future__ import annotations

import re

from fusewright.backends.interface import Kernel
from fusewright.backends.triton.attention import emit_attention
from fusewright.backends.triton.builder import KernelBuilder
from fusewright.backends.triton.loops import emit_loop, emit_sort
from fusewright.backends.triton.matmul import emit_tiled
from fusewright.backends.triton.matvec import emit_streamed
from fusewright.ir.layout import Digit, Layout, Preferences
from fusewright.ir.spec import Attention, KernelSpec, Loop, Sort

FEW_ROWS, SORTED_ROWS = 16, 64


def layout(columns: int, depth: int, per_word: int) -> Layout:
    """A column is one stream. In 16 bytes of it, each field across the words is a run of depth."""
    words = 1 if per_word == 1 else min(4, 32 // per_word)
    runs = Digit("depth", words * per_word, -(-depth // (words * per_word)))
    digits = Digit("column", 1, columns), runs, Digit("depth", 1, words)
    return Layout(digits, (Digit("depth", words, per_word),))


PREFERENCES = Preferences(FEW_ROWS, SORTED_ROWS, layout)


def generate(spec: KernelSpec) -> Kernel:
    k = KernelBuilder(spec)
    for part in spec.parts:
        if isinstance(part, Loop):
            emit_loop(k, part)
        elif isinstance(part, Attention):
            emit_attention(k, part)
        elif isinstance(part, Sort):
            emit_sort(k, part)
        elif part.regime == "one":
            emit_streamed(k, part)
        else:
            emit_tiled(k, part)
    body = "\n".join(f"    {line}" for line in k.lines)
    helpers = sorted(set(re.findall(r"(?<![\w.])([a-z_]+)\(", body)) - {"range", "float"})
    numbers = ["step", *(f"s{i}" for i in range(len(spec.symbols)))]
    parameters = ", ".join([*map(str, spec.buffers), "fault", *numbers])
    lines = [
        "import triton",
        "import triton.language as tl\n",
        f"from fusewright.backends.triton.device import {', '.join(helpers)}\n\n",
        f"@triton.jit(do_not_specialize={numbers})",
        f"def kernel({parameters}, INDEX: tl.constexpr, OVERLAP: tl.constexpr):",
        f"{body}\n",
    ]
    options = {"num_warps": k.warps, "num_stages": k.stages}
    return Kernel.of(spec, "\n".join(lines), k.task_count, options=options, reach=tuple(k.reach))
