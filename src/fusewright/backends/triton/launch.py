"""A GPU, and kernels that are compiled for it."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Hashable, Sequence
from functools import cache as remembered
from typing import Any

import torch
import triton.language as tl
from triton.compiler import make_backend

from fusewright import cache
from fusewright.backends.interface import Kernel
from fusewright.backends.triton.tiling import H100, Gpu
from fusewright.backends.triton.values import LINE, rounded
from fusewright.errors import OutOfMemory, human_bytes
from fusewright.ir.dtypes import BOOL, DType

POOLED_COUNTERS = 1 << 20


@remembered
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def pointee(dtype: DType) -> torch.dtype:
    return torch.uint8 if dtype == BOOL else torch_dtype(dtype)


def identity(kernel: Kernel) -> Hashable:
    """A source alone says nothing of the types that it points to."""
    return kernel.source, kernel.dtypes, *kernel.options.values()


class Pointer:
    """All that Triton asks of a tensor, and much cheaper to make than a view."""

    def __init__(self, address: int, dtype: torch.dtype):
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


class Device:
    """With no number, the host stands in for one."""

    def __init__(self, number: int | None):
        self.number, self.is_real = number, number is not None
        self.place = torch.device("cuda", number) if self.is_real else torch.device("cpu")
        about = torch.cuda.get_device_properties(number) if self.is_real else None
        # Only NVIDIA's numbers say what a GPU can do.
        major = about.major if about and torch.version.hip is None else 0
        self.gpu = H100._replace(has_bulk_copies=False)
        if about:
            shared = about.shared_memory_per_block_optin
            self.gpu = Gpu(about.multi_processor_count, shared, major == 9, major >= 9)
        self.overlaps = major >= 9
        """A launch may get ready while the one before it ends."""
        self.unread = self.empty((3,), torch.int64)
        """Stands for memory that a launch has no use for, or whose content nobody reads."""
        self._pool = torch.zeros(POOLED_COUNTERS, dtype=torch.int32, device="cpu").to(self.place)
        self._by_stream: dict[tuple[int, int], torch.Tensor] = {}
        self._compiled: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.place)
        except torch.OutOfMemoryError:
            needed = torch.Size(shape).numel() * dtype.itemsize
            free, whole = map(human_bytes, torch.cuda.mem_get_info(self.place))
            raise OutOfMemory(
                f"{self.place} is out of memory: {needed} more bytes ({human_bytes(needed)}) "
                f"are needed, and {free} of {whole} are free",
                hint="free some, or use smaller sizes or fewer bits",
            ) from None

    def counters(self, count: int, stream: int | None) -> torch.Tensor:
        """Zeros, which kernels leave as zeros. Launches that may run at once never share them.

        A graph has no `stream` yet, so it gets its own for good. They are cleared beforehand,
        because clearing them in the graph would take as long as a kernel.
        """
        key = (stream or 0, size := 1 << max(count - 1, 3).bit_length())
        with self._lock:
            if stream is not None and key in self._by_stream:
                return self._by_stream[key]
            if len(self._pool) < size:
                return torch.zeros(size, dtype=torch.int32, device=self.place)
            taken, self._pool = self._pool[:size], self._pool[size:]
            return taken if stream is None else self._by_stream.setdefault(key, taken)

    def options(self, kernel: Kernel, wide: bool = False) -> dict[str, Any]:
        constants = {"INDEX": tl.int64 if wide else tl.int32, "OVERLAP": self.overlaps}
        return {**kernel.options, **constants, "launch_pdl": self.overlaps}

    def compiled(self, kernel: Kernel) -> Any:
        """For aligned buffers and 32-bit indices. Triton makes other variants as it meets them."""
        if (key := identity(kernel)) in self._compiled:
            return self._compiled[key]
        types = *map(pointee, kernel.dtypes), *LAST_POINTERS
        arguments = *(Pointer(0, x) for x in types), 0, *(1 for _ in kernel.symbols)
        with torch.cuda.device(self.place):
            return self._compiled.setdefault(key, self.variant(kernel, arguments))

    def launch(self, kernel: Kernel, tasks: int, arguments: Sequence[Any], wide: bool) -> None:
        """On any arguments, for which Triton may first have to compile."""
        if kernel.shared_bytes:
            self.variant(kernel, arguments, wide)
        function_from(kernel.source)[(tasks,)](*arguments, **self.options(kernel, wide))

    def variant(self, kernel: Kernel, arguments: Sequence[Any], wide: bool = False) -> Any:
        options = self.options(kernel, wide)
        code = function_from(kernel.source).warmup(*arguments, grid=(1,), **options)
        return _enlarged(code, kernel.shared_bytes)


def _enlarged(code: Any, extra: int) -> Any:
    """Triton has no way to ask for shared memory beside its own, so its count is raised."""
    if extra and not hasattr(code, "is_enlarged"):
        shared, code.is_enlarged = rounded(code.metadata.shared, LINE) + extra, True
        # Up to this, Triton sets no higher limit, although the kernel declares one more line.
        shared += LINE * (shared == 48 << 10)
        code.metadata = code.metadata._replace(shared=shared)
        code.packed_metadata = make_backend(code.metadata.target).pack_metadata(code.metadata)
    return code


LAST_POINTERS = torch.float32, torch.int32, torch.int64
"""After its buffers, a kernel takes scratch, counters and a place to report a fault."""


@remembered
def device_numbered(number: int | None) -> Device:
    return Device(number)


@remembered
def function_from(source: str) -> Any:
    """Triton reads a kernel's text from its file, so there must be one."""
    path = cache.entry("triton", source, ".py", lambda path: path.write_text(source))
    found = importlib.util.spec_from_file_location("fusewright_kernel", path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module.kernel
