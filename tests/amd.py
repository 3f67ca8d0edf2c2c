"""Compiles programs for an AMD GPU that need not be here, and prints a line of JSON a kernel.

Arguments: an architecture, then names of workloads or of `gemm`'s types. With no names, all.
"""

import json
import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import fusewright as fw
from fusewright.backends.triton.binaries import Variant
from fusewright.backends.triton.gpus import AMD
from fusewright.bench.weights import random_packed
from fusewright.driver import gemm

FOLDERS = [os.environ.get("FUSEWRIGHT_WORKLOADS"), Path(__file__).parents[1] / "examples" / "mlir"]
FILES = (runpy.run_path(str(Path(x, "workloads.py"))) for x in FOLDERS if x)
WORKLOADS = {name: x for each in FILES for name, x in each["WORKLOADS"].items()}


def executable(name, target):
    if name in WORKLOADS:
        return fw.compile(fw.load_mlir(WORKLOADS[name].path), target=target, strict=True)
    parts = random_packed("rtp_ck", 4096, 4096).parts.values()
    b = fw.Quantized([x.astype(name) if x.dtype.kind == "f" else x for x in parts], "rtp_ck")
    with mock.patch.object(fw.Executable, "__call__", lambda self, *_, **__: self):
        return gemm.gemm(np.zeros((1, 4096), name), b, target=target)


def facts(kernel, gpu):
    built = Variant.of(kernel, gpu).compile()
    text = built.asm["amdgcn"]
    spills = re.findall(r"\.([sv]gpr)_spill_count:\s+(\d+)", text)
    return {
        "spec": kernel.spec.partition("\n")[0],
        "has dots": bool(re.search(r"\bdot\(", kernel.source)),
        "matrix instructions": sorted(set(re.findall(r"v_(?:mfma|wmma)\w+", text))),
        "spilled": {kind: int(count) for kind, count in spills},
        "shared bytes": built.metadata.shared,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", fw.SourceWarning)
    architecture, *names = sys.argv[1:]
    for name in names or [*WORKLOADS, "float16", "bfloat16"]:
        for kernel in executable(name, f"rocm:{architecture}")._built.kernels:
            for form in kernel.forms:
                print(json.dumps({"program": name, **facts(form, AMD[architecture])}), flush=True)
