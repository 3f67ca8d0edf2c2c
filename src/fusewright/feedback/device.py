"""Runs small functions of tensor code on arrays that stay on one target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.backends.interface import Asynchronous, Memory
from fusewright.backends.targets import backend_for
from fusewright.driver.compile import compile
from fusewright.driver.executable import Executable
from fusewright.ir.dtypes import F32, DType
from fusewright.ir.graph import Program
from fusewright.tensor.trace import dim, spec, trace


class Device:
    def __init__(self, target: str, threads: int | None = None):
        self.target, self.threads = target, threads
        self.backend = backend_for(target, threads)
        self.chunk = 1 << (26 if isinstance(self.backend, Asynchronous) else 22)
        """How many weights to work on at once. Each takes some ten temporaries."""
        self._compiled: dict[Hashable, Executable] = {}

    def __call__(
        self, function: Callable[..., Any], shapes: str, *args: Any, out: Any = None, **fixed: Any
    ) -> Any:
        """Calls `function(*args, **fixed)`, which is compiled once for all the sizes it names.

        `shapes` is such as "n k*32, k*32", where `k*32` is a multiple of 32. An argument whose
        shape is `=` is compiled for the shape that it has.
        """
        each = [*zip(map(str.split, shapes.split(",")), args, strict=True)]
        described = tuple((tuple(x.shape if s == ["="] else s), x.dtype) for s, x in each)
        placed = [self.put(x) if isinstance(x, np.ndarray) else x for x in args]
        if (key := (function, described, *fixed.items())) not in self._compiled:
            specs = (spec([*map(_size, shape)], dtype) for shape, dtype in described)
            self._compiled[key] = self.compile(trace(lambda *x: function(*x, **fixed), *specs))
        return self._compiled[key](*placed, out=out)

    def compile(self, program: Program, donate: Sequence[int] = ()) -> Executable:
        return compile(program, target=self.target, threads=self.threads, donate=donate)

    def put(self, array: Any) -> Memory:
        with self.backend.active():
            view = self.backend.view(array)
            return self.backend.copy(array) if view is None else view

    def empty(self, shape: Sequence[int], dtype: DType = F32) -> Memory:
        with self.backend.active():
            return self.backend.empty(shape, dtype)


def _size(name: int | str) -> Any:
    if isinstance(name, int) or name.isdecimal():
        return int(name)
    symbol, _, step = name.partition("*")
    return dim(symbol, multiple_of=int(step or 1))
