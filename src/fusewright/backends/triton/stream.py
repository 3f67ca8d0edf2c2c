"""Launching steps on torch's current stream, and replaying them as one CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from fusewright.backends.interface import Fault, Kernel, Step
from fusewright.ir.dtypes import BOOL, DType
from fusewright.ir.index import LARGEST_SIZE

_ONE_AT_A_TIME = threading.Lock()
"""Neither Triton's interpreter nor the capture of a graph may run twice at once."""


class Device(NamedTuple):
    place: torch.device
    overlaps: bool
    """A launch may get ready while the one before it ends."""
    unread_fault: torch.Tensor

    @property
    def is_real(self) -> bool:
        return bool(self.place.type == "cuda")


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def pointee(dtype: DType) -> torch.dtype:
    return torch.uint8 if dtype == BOOL else torch_dtype(dtype)


class Pointer:
    """All that Triton asks of a tensor, and much cheaper to make than a view."""

    def __init__(self, address: int, dtype: torch.dtype):
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


def options(kernel: Kernel, device: Device, wide: bool = False) -> dict[str, Any]:
    constants = {"INDEX": tl.int64 if wide else tl.int32, "OVERLAP": device.overlaps}
    return {**kernel.options, **constants, "launch_pdl": device.overlaps}


def _is_wide(step: Step) -> bool:
    sizes = dict(zip(step.kernel.symbols, step.sizes, strict=True))
    return any(x.evaluate(sizes) > LARGEST_SIZE for x in step.kernel.reach)


class StreamQueue:
    scratch_bytes = 0

    def __init__(self, steps: Sequence[Step], device: Device):
        self._steps, self._device = steps, device
        self._options = [options(step.kernel, device, _is_wide(step)) for step in steps]
        self._types = [[pointee(dtype) for dtype in step.kernel.dtypes] for step in steps]
        self._checks = any(step.kernel.checks_indices for step in steps)

    def run(self, memories: Sequence[torch.Tensor]) -> Fault | None:
        # Inside the caller's graph nothing may wait, so a fault is harmless but goes unreported.
        capturing = self._device.is_real and torch.cuda.is_current_stream_capturing()
        if capturing or not self._checks:
            self._launch(memories, self._device.unread_fault)
            return None
        fault = self._new_fault()
        self._launch(memories, fault)
        return self._read(fault)

    def record(self, memories: Sequence[torch.Tensor]) -> Callable[[], Fault | None]:
        if not self._device.is_real:
            return lambda: self.run(memories)
        graph, fault = torch.cuda.CUDAGraph(), self._new_fault()
        self.run(memories)
        capture = torch.cuda.graph(
            graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
        )
        with _ONE_AT_A_TIME, capture:
            self._launch(memories, fault)

        def replay(_alive: object = memories) -> Fault | None:
            graph.replay()
            return self._read(fault) if self._checks else None

        return replay

    def _new_fault(self) -> torch.Tensor:
        """In the host's memory, so that clearing and reading it launch nothing."""
        return torch.zeros(3, dtype=torch.int64, device="cpu", pin_memory=self._device.is_real)

    def _read(self, fault: torch.Tensor) -> Fault | None:
        if self._device.is_real:
            torch.cuda.current_stream(self._device.place).synchronize()
        step, value, limit = fault.tolist()
        if not step:
            return None
        fault.zero_()
        return Fault(step - 1, value, limit)

    def _launch(self, memories: Sequence[torch.Tensor], fault: torch.Tensor) -> None:
        if self._device.is_real:
            starts = [memory.data_ptr() for memory in memories]
            self._each(lambda i, at, dtype: Pointer(starts[i] + at, dtype), fault)
            return

        def view(i: int, at: int, dtype: torch.dtype) -> torch.Tensor:
            raw = memories[i].reshape(-1).view(torch.uint8)
            return raw[at : len(raw) - (len(raw) - at) % dtype.itemsize].view(dtype)

        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            self._each(view, fault)

    def _each(self, pointer: Callable[[int, int, torch.dtype], Any], fault: torch.Tensor) -> None:
        for i, step in enumerate(self._steps):
            buffers = (
                pointer(*x, dtype) for x, dtype in zip(step.operands, self._types[i], strict=True)
            )
            step.code[(step.tasks,)](*buffers, fault, i, *step.sizes, **self._options[i])
