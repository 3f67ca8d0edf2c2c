"""Target "cuda" with no GPU: our CUDA C++ runs on the host, and Triton is interpreted."""

import ctypes
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fusewright.backends.cuda import backend, nvrtc
from fusewright.backends.cuda.kernels.dialect import SYMBOL
from fusewright.backends.cuda.kernels.generate import is_cuda
from fusewright.backends.cuda.runtime.launch import Cubin
from fusewright.backends.torch_memory import torch_dtype
from fusewright.backends.triton import launch as interpreter
from fusewright.backends.triton import target
from fusewright.backends.triton.binaries import pointees
from tests.support.cuda_driver import Driver, bytes_at

STAND_INS = {x: Path(__file__).with_name(f"host_{x}") for x in ("ptx.h", "wgmma.h")}
_one_at_a_time = threading.Lock()


class HostBackend(backend.CudaBackend):
    """Its "machine code" is the kernel itself, for `run`."""

    def __init__(self, number):
        super().__init__(number)
        self.gpu = self.gpu._replace(has_ptx=False, has_pdl=False)

    def _smem_bytes(self, forms):
        return [0] * len(forms)

    def prepare(self, kernels):
        pass

    def cubin(self, kernel, unaligned=(), wide=False):
        code = type("Code", (), {"kernel": kernel, "wide": wide, "unaligned": unaligned})
        threads = kernel.options["threads"] if is_cuda(kernel) else 128
        return Cubin(code, "kernel", threads, kernel.smem_bytes, False)


@cache
def built(source, is_wide, is_aligned):
    """A misaligned vector, which a GPU would not forgive, traps."""

    def included(line):
        return STAND_INS[line[1]].read_text() if line[1] in STAND_INS else nvrtc.header(line[1])

    flags = "-std=c++17 -O0 -w -shared -fPIC -nostdinc++ -fno-exceptions -ffp-contract=off".split()
    flags += ["-fsanitize=alignment", "-fsanitize-trap=alignment", "-Wl,-Bsymbolic"]
    flags += ["-DWIDE"] * is_wide + ["-DUNALIGNED"] * (not is_aligned)
    with tempfile.TemporaryDirectory() as folder:
        text = f"{nvrtc.INCLUDE.sub(included, source)}\nENTRY({SYMBOL})\n"
        command = ["clang", *flags, "-x", "c++", "-", "-o", f"{folder}/kernel.so", "-lm"]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert not done.returncode, done.stderr[:4000]
        launch = ctypes.CDLL(f"{folder}/kernel.so").launch
    launch.restype = ctypes.c_char_p
    return launch


def run(launched):
    code, arguments = launched.function.code, launched.arguments
    if is_cuda(code.kernel):
        launch = built(code.kernel.source, code.wide, not code.unaligned)
        given = (ctypes.c_uint64 * len(arguments))(*arguments)
        with _one_at_a_time:
            failure = launch(given, launched.blocks, launched.threads, launched.smem_bytes)
        assert not failure, failure
        return
    pointers = [
        torch.from_numpy(bytes_at(address, 8)).view(torch_dtype(dtype))
        for address, dtype in zip(arguments, pointees(code.kernel), strict=False)
    ]
    numbers = arguments[len(pointers) :][: 1 + len(code.kernel.symbols)]
    with np.errstate(all="ignore"):
        host = interpreter.device_numbered(None)
        host.interpret(code.kernel, launched.blocks, [*pointers, *numbers], code.wide)


def install(monkeypatch, capabilities=(90,), sm_count=3):
    """With few SMs, even a small matmul gives each block several tiles."""
    monkeypatch.setattr(target, "is_interpreting", lambda: False)
    monkeypatch.setattr(backend, "CudaBackend", HostBackend)
    return Driver(capabilities, run, sm_count).install(monkeypatch)
