"""From a target's name to its back end."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib.util import find_spec

from fusewright.backends.cpu.backend import CpuBackend
from fusewright.backends.interface import Backend
from fusewright.errors import Error, unknown

TARGETS = ("auto", "cpu", "cuda")
MOST_THREADS = 1024


def backend_for(target: str, threads: int | None = None) -> Backend:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS):
        raise Error(f"threads must be an integer from 1 to {MOST_THREADS}, but got {threads!r}")
    family, colon, detail = (
        str(target).strip().lower().removesuffix(" (interpreted)").partition(":")
    )
    if family not in TARGETS or (colon and (family == "auto" or not detail)):
        raise unknown("target", target, TARGETS)
    if family == "cpu" or (family == "auto" and not _gpu_is_usable()):
        return CpuBackend(detail or None, threads)
    if detail and not detail.isdecimal():
        raise Error(f"unknown target {target!r}", hint="name a GPU by its number, as in 'cuda:1'")
    if not _gpu_count() and not _interpreting():
        raise Error("found no NVIDIA GPU", hint="check nvidia-smi, or use target 'cpu'")
    if not _has_gpu_packages():
        raise Error("target 'cuda' needs torch and triton", hint="pip install 'fusewright[gpu]'")
    from fusewright.backends.triton.backend import TritonBackend

    return TritonBackend(int(detail) if detail else None, _interpreting())


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _has_gpu_packages() -> bool:
    return all(map(find_spec, ("torch", "triton")))


def _gpu_is_usable() -> bool:
    if not _gpu_count() or not _has_gpu_packages():
        return False
    import torch

    return bool(torch.cuda.is_available())


@cache
def _gpu_count() -> int:
    """Asked of the driver, because importing torch takes seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
