"""A stand-in for `cuda.bindings.driver`, whose cards' memory lies on the host.

Work is done as soon as it is queued, so a test checks the order of streams in `calls`. Like the
real driver, it refuses a thread that has no context, and a wait for a stream that is being
captured. Freed memory is overwritten. It imports neither torch nor Triton.
"""

import ctypes
import itertools
import sys
import threading
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fusewright.backends import targets
from fusewright.backends.cuda import nvrtc
from fusewright.backends.cuda.runtime import api, copies, device
from fusewright.backends.triton.gpus import NVIDIA

OUT_OF_MEMORY, INVALID_VALUE, INVALID_CONTEXT, NOT_READY, WHILE_CAPTURING = 2, 1, 201, 600, 900
STATIC_SHARED = 1024
_WITH_NO_CONTEXT = "cuDriver", "cuDevice", "cuCtx"


class Names:
    """An enumeration whose members are their own names."""

    def __getattr__(self, name):
        return name


class Launch(NamedTuple):
    function: SimpleNamespace
    blocks: int
    threads: int
    smem_bytes: int
    pdl: bool
    stream: int
    arguments: list


class Refused(Exception):
    pass


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)


class Driver:
    CUDA_VERSION = 13000
    CUdevice_attribute = CUfunction_attribute = CUfunc_cache = CUstreamCaptureMode = Names()
    CUmemAllocationType = CUmemLocationType = CUmemPool_attribute = CUlaunchAttributeID = Names()
    CUlaunchConfig, cuuint64_t = SimpleNamespace, int

    def __init__(self, capabilities=(90,), run=lambda launch: None, sm_count=132):
        """`run` carries out a launch."""
        self.capabilities, self.run, self.sm_count = capabilities, run, sm_count
        self.version, self.total, self.has_pools, self.is_busy = 13000, 1 << 30, True, False
        self.calls, self.launches, self.allocated, self.capturing = [], [], {}, {}
        self._kept, self._handles, self._thread = [], itertools.count(100), threading.local()

    def install(self, monkeypatch):
        import_module(nvrtc.BINDINGS)  # It needs the real bindings of the driver as it loads.
        monkeypatch.setitem(sys.modules, api.BINDINGS, self)
        monkeypatch.setattr(api, "_probe", lambda: (0, len(self.capabilities)))
        forget()
        return self

    def __getattr__(self, name):
        """A function of the driver gives a status, and then the method's results."""
        if not name.startswith("cu"):
            raise AttributeError(name)
        method = getattr(self, f"do{name[2:]}")

        def call(*args):
            if not self.contexts and not name.startswith(_WITH_NO_CONTEXT):
                return INVALID_CONTEXT, None
            self.calls.append((name, *args))
            try:
                result = method(*args)
            except Refused as refusal:
                return refusal.args[0], None
            return (0, *result) if type(result) is tuple else (0, result)

        return call

    def called(self, name):
        return [args for each, *args in self.calls if each == name]

    @property
    def contexts(self):
        """This thread's stack of contexts. A card's context is its number plus one."""
        return vars(self._thread).setdefault("contexts", [])

    def CUmemPoolProps(self):
        return SimpleNamespace(location=SimpleNamespace())

    def CUlaunchAttribute(self):
        return SimpleNamespace(value=SimpleNamespace())

    def doDriverGetVersion(self):
        return self.version

    def doDeviceGet(self, number):
        return number

    def doDeviceGetAttribute(self, name, number):
        capability = self.capabilities[number]
        return {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": self.sm_count,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": NVIDIA[f"sm_{capability}"].smem_bytes,
            "MEMORY_POOLS_SUPPORTED": self.has_pools,
        }[name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def doDevicePrimaryCtxRetain(self, number):
        return number + 1

    def doCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else 0

    def doCtxGetDevice(self):
        return self.contexts[-1] - 1

    def doCtxSetCurrent(self, context):
        self.contexts[-1:] = [context]

    def doCtxPushCurrent(self, context):
        self.contexts.append(context)

    def doCtxPopCurrent(self):
        return self.contexts.pop()

    def doMemGetInfo(self):
        return self.total - sum(self.allocated.values()), self.total

    def doMemHostAlloc(self, size, flags):
        self._kept.append(block := np.full(size + 256, 0xFF, np.uint8))
        return block.ctypes.data + -block.ctypes.data % 256

    def doMemHostGetFlags(self, address):
        raise Refused(INVALID_VALUE)

    def doMemAlloc(self, size):
        if not 0 < size <= self.doMemGetInfo()[0]:
            raise Refused(OUT_OF_MEMORY if size else INVALID_VALUE)
        self.allocated[address := self.doMemHostAlloc(size, 0)] = size
        return address

    def doMemAllocFromPoolAsync(self, size, pool, stream):
        return self.doMemAlloc(size)

    def doMemFree(self, address):
        bytes_at(address, self.allocated.pop(address)).fill(0xFF)

    def doMemFreeAsync(self, address, stream):
        self.doMemFree(address)

    def doMemsetD8Async(self, address, value, size, stream):
        bytes_at(address, size).fill(value)

    def doMemcpyDtoDAsync(self, to, source, size, stream):
        ctypes.memmove(to, source, size)

    doMemcpyHtoDAsync = doMemcpyDtoHAsync = doMemcpyDtoDAsync

    def _new_handle(self, flags):
        return next(self._handles)

    doStreamCreate = doEventCreate = doMemPoolCreate = _new_handle

    def _only_noted(self, *args):
        pass

    doStreamDestroy = doEventDestroy = doGraphDestroy = doGraphExecDestroy = _only_noted
    doEventRecord = doEventSynchronize = doStreamWaitEvent = doMemPoolSetAttribute = _only_noted
    doFuncSetCacheConfig = doThreadExchangeStreamCaptureMode = _only_noted

    def doEventQuery(self, event):
        if self.is_busy:
            raise Refused(NOT_READY)

    def doStreamSynchronize(self, stream):
        if stream in self.capturing:
            raise Refused(WHILE_CAPTURING)

    def doStreamIsCapturing(self, stream):
        return stream in self.capturing

    def doStreamBeginCapture(self, stream, mode):
        self.capturing[stream] = []

    def doStreamEndCapture(self, stream):
        return self.capturing.pop(stream)

    def doGraphInstantiate(self, graph, flags):
        return graph

    def doGraphLaunch(self, graph, stream):
        for launch in graph:
            self.run(launch)

    def doModuleLoadData(self, code):
        return code

    def doModuleGetFunction(self, code, symbol):
        limit = (48 << 10) - STATIC_SHARED
        return SimpleNamespace(code=code, symbol=symbol, context=self.contexts[-1], limit=limit)

    def doFuncGetAttribute(self, name, function):
        return STATIC_SHARED

    def doFuncSetAttribute(self, function, name, value):
        function.limit = value

    def doLaunchKernelEx(self, config, function, table, extra):
        if function.context != self.contexts[-1] or config.sharedMemBytes > function.limit:
            raise Refused(INVALID_VALUE)
        # A real driver learns the number of arguments from the cubin.
        pointers = (ctypes.POINTER(ctypes.c_uint64) * 128).from_address(table)
        if function.code in (copies.COPY.code, copies.PUT.code):
            is_put = function.code == copies.PUT.code
            source = ctypes.addressof(pointers[2].contents) if is_put else pointers[2][0]
            return self.doMemcpyDtoDAsync(pointers[0][0], source, pointers[1][0], config.hStream)
        attributes = config.attrs[: config.numAttrs]
        pdl = any(x.value.programmaticStreamSerializationAllowed for x in attributes)
        shape = config.gridDimX, config.blockDimX, config.sharedMemBytes, pdl
        launch = Launch(function, *shape, config.hStream, [x[0] for x in pointers])
        self.launches.append(launch)
        if launch.stream in self.capturing:
            self.capturing[launch.stream].append(launch)
        else:
            self.run(launch)


def check_small_copies():
    """In, across and out, by the kernels and just past what they take. Neighbours stay intact."""
    backend, random = targets.backend_for("cuda"), np.random.default_rng(0)
    for size in 1, 4, 12, 1000, copies.MAX_BYTES, copies.MAX_BYTES + 4:
        for start in 4, 5:
            want = random.integers(0, 256, size + 9, np.uint8)
            first, second = backend.copy(want), backend.copy(want)
            want[start:][:size] = (new := random.integers(0, 256, 2 * size, np.uint8)[::2])
            backend.assign(first[start : start + size], new)
            backend.assign(second[start : start + size], first[start : start + size])
            assert backend.fetch(second[start : start + size]).read() == new.tolist()
            assert backend.fetch(second).read() == want.tolist()


def forget():
    """Makes the run time start afresh, as in a new process."""
    api.driver.cache_clear()
    device._made.cache_clear()
