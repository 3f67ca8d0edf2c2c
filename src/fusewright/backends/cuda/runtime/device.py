"""All that this process holds on one card, which every back end for that card shares."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.backends.cuda.runtime import copies
from fusewright.backends.cuda.runtime.api import card, ok
from fusewright.backends.cuda.runtime.context import Context, Stream, torch_is_active
from fusewright.backends.cuda.runtime.launch import Cubin, Function, Launcher, load
from fusewright.backends.cuda.runtime.memory import CudaArray, Mailboxes, Pool
from fusewright.backends.interface import Memory
from fusewright.backends.stream_queue import FAULT_WORDS, POOLED_COUNTERS, BoundLaunch, Counters
from fusewright.concurrency import Lock, cached_property
from fusewright.ir.dtypes import I32, I64, Array, DType

if TYPE_CHECKING:
    from fusewright.backends.torch_memory import TorchMemory

_creating = Lock()


class Device:
    def __init__(self, number: int):
        self.context = Context(number)
        self.pool, self.mailboxes = Pool(self.context), Mailboxes(self.context)
        self.launcher, self._has_pdl = Launcher(card(number)), card(number).capability >= 90
        self.unread = self._lasting_zeros(FAULT_WORDS, I64)
        """This stands for memory that a launch has no use for, or whose content nobody reads."""
        self.counters = Counters(self._lasting_zeros(POOLED_COUNTERS, I32), self.zeros)
        self._functions: dict[Cubin, Function] = {}

    def _lasting_zeros(self, count: int, dtype: DType) -> CudaArray:
        """Memory that is never freed, and is ready for any stream when this returns."""
        context, cu, size = self.context, self.context.cu, count * dtype.itemsize
        with context.beside_capture(), context.own_stream() as stream:
            address = int(ok(cu.cuMemAlloc(size)))
            ok(cu.cuMemsetD8Async(address, 0, size, stream))
            ok(cu.cuStreamSynchronize(stream))
        return CudaArray(context, None, address, [count], dtype)

    @cached_property
    def torch(self) -> TorchMemory:
        """Use this only if the caller has imported torch."""
        from fusewright.backends.torch_memory import TorchMemory

        return TorchMemory(self.context.number)

    def empty(self, shape: Sequence[int], dtype: DType) -> Memory:
        """A tensor once torch is active, as only torch's allocator knows its streams and graphs."""
        return (self.torch if torch_is_active() else self.pool).empty(shape, dtype)

    def fill(self, memory: Memory, source: Memory) -> None:
        """Queues a copy from a NumPy array, or from contiguous memory on this card."""
        assert source.nbytes == memory.nbytes
        if not (size := memory.nbytes):
            return
        with self.context.current():
            cu, stream = self.context.cu, self.context.stream()
            if isinstance(source, np.ndarray):
                # The driver has read the host's ordinary memory by the time that it returns.
                dense = np.ascontiguousarray(source)
                ok(cu.cuMemcpyHtoDAsync(memory.data_ptr(), dense.ctypes.data, size, stream))
                if _may_be_pinned(dense):
                    self.context.finish()
            else:
                ok(cu.cuMemcpyDtoDAsync(memory.data_ptr(), source.data_ptr(), size, stream))
            self.pool.note_work(stream)

    def copy_small(self, address: int, source: Memory, stream: Stream) -> bool:
        """Like `fill`, by a kernel, if that is the faster. Call it inside `context.current`.

        The next launch may start before this copy ends, so it is not for weights.
        """
        is_on_host, size = isinstance(source, np.ndarray), source.nbytes
        start = 0 if is_on_host else source.data_ptr()
        if not self._has_pdl or not copies.fits(size, address, start):
            return False
        given = array("Q", source.tobytes() + bytes(size % 8)) if is_on_host else [start]
        kernel = self.function(copies.PUT if is_on_host else copies.COPY)
        self.launcher.launch([(kernel, 1, (), (address, size, *given))], (), stream)
        return True

    def zeros(self, count: int) -> Memory:
        """So many of int32, which are cleared on the current stream."""
        memory, context = self.empty([count], I32), self.context
        ok(context.cu.cuMemsetD8Async(memory.data_ptr(), 0, memory.nbytes, context.stream()))
        return memory

    def function(self, cubin: Cubin) -> Function:
        if cubin not in self._functions:
            self._functions.setdefault(cubin, load(self.context, cubin))
        return self._functions[cubin]

    def graph(self, launches: Sequence[BoundLaunch[Function]], starts: Sequence[int]) -> Any:
        """The launches as an executable graph. A capture turns PDL into edges of the graph."""
        cu = self.context.cu
        # In the relaxed mode, nothing that other code does meanwhile is refused.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.context.own_stream() as stream:
            ok(cu.cuStreamBeginCapture(stream, mode))
            self.launcher.is_balanced = False  # No launch comes before a graph's first.
            try:
                self.launcher.launch(launches, starts, stream)
            finally:
                ended = cu.cuStreamEndCapture(stream)
        graph = ok(ended)
        try:
            return ok(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)


def _may_be_pinned(array: Array) -> bool:
    """Pinned memory, such as CuPy hands out, is read only when the stream comes to the copy.

    NumPy never pins its own. The driver is not asked about other memory: its "no" is a failed call,
    which compute-sanitizer counts as an error.
    """
    owner = array if array.base is None else array.base
    return not (isinstance(owner, np.ndarray) and owner.flags.owndata)


_made = cache(Device)


def device_numbered(number: int) -> Device:
    with _creating:
        return _made(number)
