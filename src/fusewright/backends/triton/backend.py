"""An NVIDIA GPU as the driver sees it. With TRITON_INTERPRET=1, the host stands in for one."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache as remembered
from typing import Any

import numpy as np
import torch
import triton

from fusewright import cache
from fusewright.backends.interface import Kernel, Step
from fusewright.backends.triton.generate import PREFERENCES, generate
from fusewright.backends.triton.stream import (
    Device,
    Pointer,
    StreamQueue,
    options,
    pointee,
    torch_dtype,
)
from fusewright.errors import Error
from fusewright.ir.arrays import is_torch, to_numpy, to_torch
from fusewright.ir.dtypes import DType
from fusewright.ir.spec import KernelSpec


@remembered
def function_from(source: str) -> Any:
    """Triton reads a kernel's text from its file, so there must be one."""
    path = cache.entry("triton", source, ".py", lambda path: path.write_text(source))
    found = importlib.util.spec_from_file_location("fusewright_kernel", path)
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module.kernel


@remembered
def _device(number: int | None) -> Device:
    place = torch.device("cpu") if number is None else torch.device("cuda", number)
    overlaps = number is not None and torch.cuda.get_device_capability(place) >= (9, 0)
    return Device(place, overlaps, torch.empty(3, dtype=torch.int64, device=place))


class TritonBackend:
    preferences = PREFERENCES
    multiplies_halves = True
    fingerprint = "triton"
    """Triton keys its own cache by the GPU."""

    def __init__(self, number: int | None, interpreted: bool):
        if interpreted:
            self.name, self._device = "cuda (interpreted)", _device(None)
            return
        if not torch.cuda.is_available():
            hint = "install a build of torch for your CUDA driver, or use target 'cpu'"
            raise Error(f"torch {torch.__version__} cannot use the GPU", hint=hint)
        number = torch.cuda.current_device() if number is None else number
        if number >= (count := torch.cuda.device_count()):
            raise Error(f"there is no cuda:{number}", hint=f"choose a number below {count}")
        self.name, self._device = f"cuda:{number}", _device(number)

    def generate(self, spec: KernelSpec) -> Kernel:
        return generate(spec)

    def load(self, kernels: Sequence[Kernel]) -> list[Any]:
        functions = [function_from(kernel.source) for kernel in kernels]
        if self._device.is_real:
            # Triton's driver builds a helper on first use, which threads must not race to do.
            triton.runtime.driver.active.get_current_target()
            distinct = dict(zip(functions, kernels, strict=True))
            with ThreadPoolExecutor() as workers:
                list(workers.map(self._compile, distinct, distinct.values()))
        return functions

    def _compile(self, function: Any, kernel: Kernel) -> None:
        """For aligned buffers and 32-bit indices. Triton makes other variants as it meets them."""
        buffers = (Pointer(0, pointee(dtype)) for dtype in kernel.dtypes)
        arguments = *buffers, self._device.unread_fault, 0, *(1 for _ in kernel.symbols)
        with self.active():
            function.warmup(*arguments, grid=(1,), **options(kernel, self._device))

    def queue(self, steps: Sequence[Step]) -> StreamQueue:
        return StreamQueue(steps, self._device)

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device.place) if self._device.is_real else nullcontext()

    def empty(self, shape: Sequence[int], dtype: DType) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=torch_dtype(dtype), device=self._device.place)

    def view(self, array: Any) -> torch.Tensor | None:
        usable = is_torch(array) and array.device == self._device.place and array.is_contiguous()
        return array.detach() if usable else None

    def copy(self, array: Any) -> torch.Tensor:
        if not is_torch(array):
            array = to_torch(np.require(array, requirements=["C", "A", "W"]))
        memory = torch.empty(array.shape, dtype=array.dtype, device=self._device.place)
        if not array.ndim and array.device.type == "cpu" and array.dtype.is_signed:
            return memory.fill_(array.item())  # Unlike a copy from the host, a graph can hold this.
        return memory.copy_(array.detach())

    def assign(self, array: Any, memory: Any) -> None:
        if is_torch(array):
            array.detach().copy_(memory if is_torch(memory) else to_torch(memory))
        else:
            array[...] = to_numpy(memory)

    def extent(self, memory: torch.Tensor) -> tuple[int, int]:
        return memory.data_ptr(), memory.data_ptr() + memory.nbytes
