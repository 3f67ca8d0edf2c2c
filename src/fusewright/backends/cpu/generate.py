"""From a `KernelSpec` to a C function, and from functions to a file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from fusewright.backends.cpu.attention import emit_attention
from fusewright.backends.cpu.builder import KernelBuilder
from fusewright.backends.cpu.int8 import emit_int8
from fusewright.backends.cpu.loops import emit_loop, emit_sort
from fusewright.backends.cpu.matmul import emit_tiled
from fusewright.backends.cpu.matvec import emit_streamed
from fusewright.backends.interface import Kernel
from fusewright.ir.dtypes import as_dtype, is_float
from fusewright.ir.spec import Attention, KernelSpec, Loop, Sort

HEADER = "void kernel(char *const *buffers, const i64 *sizes, fw_work *work)"


def generate(spec: KernelSpec, lanes: int) -> Kernel:
    k = KernelBuilder(spec, lanes)
    for part in spec.parts:
        if isinstance(part, Loop):
            emit_loop(k, part)
        elif isinstance(part, Attention):
            emit_attention(k, part)
        elif isinstance(part, Sort):
            emit_sort(k, part)
        elif part.is_int8:
            emit_int8(k, part)
        elif part.regime != "many":
            emit_streamed(k, part)
        else:
            emit_tiled(k, part)
    source = "\n".join([f"{HEADER} {{", *(f"    {line}" for line in k.lines), "}", ""])
    return Kernel.of(spec, source, k.task_count, scratch=k.scratch_bytes, products=k.products)


def translation_unit(sources: Sequence[str], lanes: int) -> str:
    """A file in which the functions are called `kernel0`, `kernel1` and so on."""
    lines = [f"#define W {lanes}", '#include "functions.h"']
    if any("quantize_row(" in source for source in sources):
        lines.append('#include "bytes.h"')
    for name in sorted(set(re.findall(r"\bmultiply_(\w+)\(", "".join(sources)))):
        if is_float(dtype := as_dtype(name)):
            lines.append(f"#define LOWEST {float(np.finfo(dtype).min)!r}")
        lines += [f"#define T {name}", '#include "tiles.h"']
    named = (source.replace("kernel(", f"kernel{i}(", 1) for i, source in enumerate(sources))
    return "\n".join([*lines, *named])
