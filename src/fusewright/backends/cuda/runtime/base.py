"""The half of a back end that runs kernels on an NVIDIA GPU. A subclass adds the compiler.

A `Memory` is a `CudaArray` until torch has started CUDA, and a torch tensor from then on. Arrays of
the first kind stay valid after that, so everything here takes both.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fusewright.backends.cuda.runtime import foreign
from fusewright.backends.cuda.runtime.api import ok, require_own_process
from fusewright.backends.cuda.runtime.context import torch_is_active
from fusewright.backends.cuda.runtime.device import device_numbered
from fusewright.backends.cuda.runtime.launch import Cubin
from fusewright.backends.cuda.runtime.memory import CudaArray
from fusewright.backends.cuda.runtime.queue import CudaQueue
from fusewright.backends.interface import Dispatch, Fetch, Kernel, Memory
from fusewright.ir.arrays import example_in, is_cupy, is_torch, to_numpy, write_into
from fusewright.ir.dtypes import as_dtype


class CudaRuntime(ABC):
    def __init__(self, number: int):
        self.device = device_numbered(number)
        self._context = self.device.context
        self.empty = self.reserve = self.device.empty

    @abstractmethod
    def cubin(self, kernel: Kernel, unaligned: Sequence[int], wide: bool) -> Cubin:
        """A kernel's machine code. The other arguments are those of `StreamQueue.load`."""

    def load(self, kernels: Sequence[Kernel]) -> list[None]:
        """Each form is loaded when it first runs. A model has dozens, and starts with a few."""
        return [None] * len(kernels)

    def memory_bytes(self) -> int:
        return self.device.pool.total

    def queue(self, steps: Sequence[Dispatch]) -> CudaQueue:
        return CudaQueue(steps, self.device, self.cubin)

    def active(self) -> AbstractContextManager[Any]:
        require_own_process()  # Before torch can refuse in its own words.
        if torch_is_active() and not self.device.torch.is_current():
            return self._active_in_torch()
        return self._context.current()

    @contextmanager
    def _active_in_torch(self) -> Iterator[None]:
        with self.device.torch.active(), self._context.current():
            yield

    def view(self, array: Any) -> Memory | None:
        if is_torch(array):
            return self.device.torch.view(array)
        if isinstance(array, CudaArray):
            return array if array.context is self._context else None
        return foreign.view(self._context, array) if foreign.is_here(self._context, array) else None

    def kind_of(self, arrays: Sequence[Any]) -> Hashable | None:
        if arrays and type(arrays[0]) is not CudaArray:
            return self.device.torch.kind_of(arrays) if torch_is_active() else None
        kinds = tuple((x.shape, x.dtype, x.context) for x in arrays if type(x) is CudaArray)
        return kinds if len(kinds) == len(arrays) else None

    def borrow(self, args: Sequence[Any], outs: Sequence[Any]) -> foreign.CudaLoan | None:
        if "cupy" not in sys.modules and "jax" not in sys.modules:
            return None
        arrays = [x for x in (*args, *outs) if foreign.is_here(self._context, x)]
        return foreign.CudaLoan(self.device, arrays, example_in(args)) if arrays else None

    def copy(self, array: Any) -> Memory:
        is_foreign = foreign.is_here(self._context, array)
        if torch_is_active() and not is_foreign and not isinstance(array, CudaArray):
            return self.device.torch.copy(array)
        if is_foreign and is_cupy(array) and not array.flags.c_contiguous:
            array = array.copy(order="C")
        source = self._source(array)
        memory = self.empty(source.shape, source.dtype)
        self.device.fill(memory, source)
        if is_foreign:
            foreign.give_back(self._context, [array])
        return memory

    def assign(self, array: Any, memory: Memory) -> None:
        if is_torch(array) and (array.is_cpu or not isinstance(memory, CudaArray)):
            self.device.torch.assign(array, memory)
        elif (place := self.view(array)) is not None:
            self._overwrite(place, self._source(memory))
        elif foreign.is_here(self._context, array):  # It is strided, so CuPy lays it out.
            dense = sys.modules["cupy"].empty(array.shape, array.dtype)
            self.assign(dense, memory)
            foreign.give_back(self._context, [dense])
            array[...] = dense
        else:
            write_into(array, memory)

    def _overwrite(self, place: Memory, source: Memory) -> None:
        assert source.nbytes == place.nbytes
        with self._context.current():
            if self.device.copy_small(place.data_ptr(), source, stream := self._context.stream()):
                self.device.pool.note_work(stream)
            else:
                self.device.fill(place, source)

    def _source(self, array: Any) -> Memory:
        """The array where it lies on this card, or else on the host."""
        return to_numpy(array) if (found := self.view(array)) is None else found

    def fetch(self, memory: Memory) -> Fetch:
        context, cu, dtype = self._context, self._context.cu, as_dtype(memory.dtype)
        with context.current():
            mailbox, stream = self.device.mailboxes.take(memory.shape[0], dtype), context.stream()
            if not self.device.copy_small(mailbox.address, memory, stream):
                ok(cu.cuMemcpyDtoHAsync(mailbox.address, memory.data_ptr(), memory.nbytes, stream))
            mailbox.expect(stream)
            self.device.pool.note_work(stream)

        def follow() -> None:
            with context.current():
                if (later := context.stream()) != stream:
                    ok(cu.cuStreamWaitEvent(later, mailbox.written, 0))

        return Fetch(lambda: list(mailbox.wait().tolist()), follow)

    def finish(self) -> None:
        self._context.finish()

    def extent(self, memory: Memory) -> tuple[int, int]:
        return memory.data_ptr(), memory.data_ptr() + memory.nbytes
