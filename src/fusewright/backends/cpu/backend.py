"""The CPU as the driver sees it."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from fusewright.backends.cpu import pool, toolchain
from fusewright.backends.cpu.cores import usable_cores, usable_memory
from fusewright.backends.cpu.unit import translation_unit
from fusewright.backends.interface import Dispatch, Kernel
from fusewright.concurrency import in_background
from fusewright.errors import Error, unknown
from fusewright.ir.arrays import is_cupy, is_torch, to_numpy, write_into
from fusewright.ir.dtypes import Array, DType
from fusewright.ir.layout import Preferences

if TYPE_CHECKING:
    from fusewright.ir.spec import KernelSpec

FILES = 4
"""Kernels are compiled in this many files at once. It is fixed, so cache keys do not vary."""
LONG_SOURCE = 16000
"""A kernel of so many characters gets its own file, which other programs find in the cache."""
DOT_PRODUCTS = "-mavx512vnni", "-mavx512bf16"
"""The extensions that AVX-512 may come with, by the bits of `fw_dot_products`."""


def host_isas() -> list[toolchain.Isa]:
    """The instruction sets that this processor runs, best first."""
    library = pool.library()
    if platform.machine() in ("aarch64", "arm64"):
        # "portable" is the last choice everywhere.
        return [*toolchain.ARM_ISAS[0 if library.fw_dot_products() else 1 :], toolchain.ISAS[-1]]
    found = (x for i, x in enumerate(DOT_PRODUCTS) if library.fw_dot_products() >> i & 1)
    widest, *others = toolchain.ISAS
    isas = widest._replace(flags=" ".join([widest.flags, *found])), *others
    return [isa for isa in isas if isa.lanes <= library.fw_lanes()]


class CpuGenerator:
    """Generates C for `isa`. It imports the emitters only then, which a cached model never does."""

    prefers_fp16, has_int8, always_invariant, prefill_chunk = False, True, True, 512
    isa: toolchain.Isa

    @property
    def preferences(self) -> Preferences:
        from fusewright.backends.cpu.layouts import preferences_for

        return preferences_for(self.isa)

    @property
    def fingerprint(self) -> object:
        return self.isa

    def generate(self, spec: KernelSpec) -> Kernel:
        from fusewright.backends.cpu.generate import generate

        return generate(spec, self.isa)


class CpuBackend(CpuGenerator):
    def __init__(self, isa: str | None, threads: int | None):
        known = {each.name: each for each in (*toolchain.ISAS, *toolchain.ARM_ISAS)}
        if isa is not None and isa not in known:
            raise unknown("target", f"cpu:{isa}", (f"cpu:{name}" for name in known))
        usable = [each for each in host_isas() if isa in (None, each.name)]
        if not usable:
            raise Error(f"this processor lacks {isa}", hint="use target 'cpu', which picks for it")
        self.isa = usable[0]
        self.name, self.threads = f"cpu:{self.isa.name}", threads or usable_cores()
        self._files: dict[str, Future[dict[str, int]]] = {}

    def prepare(self, kernels: Sequence[Kernel]) -> None:
        wanted = dict.fromkeys(x.source for x in kernels if x.source not in self._files)
        sources = sorted((x for x in wanted if len(x) < LONG_SOURCE), key=len)
        count = -(-len(sources) // 2) if len(sources) < 2 * FILES else FILES
        flags = " -O1" if all(kernel.is_setup for kernel in kernels) else ""
        files = [[x] for x in wanted if len(x) >= LONG_SOURCE]
        files += (sources[i::count] for i in range(count))
        jobs = [partial(self._load_file, flags, file) for file in files]
        for file, started in zip(files, in_background(jobs, usable_cores()), strict=True):
            self._files |= dict.fromkeys(file, started)

    def load(self, kernels: Sequence[Kernel]) -> list[int]:
        self.prepare(kernels)
        return [self._files[kernel.source].result()[kernel.source] for kernel in kernels]

    def _load_file(self, flags: str, sources: Sequence[str]) -> dict[str, int]:
        library = toolchain.load(translation_unit(sources, self.isa.lanes), self.isa.flags + flags)
        return {
            source: toolchain.function(library, f"kernel{i}") for i, source in enumerate(sources)
        }

    def memory_bytes(self) -> int:
        return usable_memory()

    def queue(self, steps: Sequence[Dispatch]) -> pool.PoolQueue:
        return pool.PoolQueue(steps, self.threads)

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return pool.aligned(shape, dtype)

    def reserve(self, shape: Sequence[int], dtype: DType) -> Array:
        return pool.on_demand(shape, dtype)

    def view(self, array: Any) -> Array | None:
        if is_cupy(array) or (is_torch(array) and array.device.type != "cpu"):
            return None
        data = to_numpy(array)
        return data if data.flags.c_contiguous and data.flags.aligned else None

    def kind_of(self, arrays: Sequence[Any]) -> None:
        return None

    def copy(self, array: Any) -> Array:
        data = to_numpy(array)
        memory = pool.aligned(data.shape, data.dtype)
        memory[...] = data
        return memory

    def assign(self, array: Any, memory: Array) -> None:
        write_into(array, memory)

    def extent(self, memory: Array) -> tuple[int, int]:
        return pool.address(memory), pool.address(memory) + memory.nbytes
