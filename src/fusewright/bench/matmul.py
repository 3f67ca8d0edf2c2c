"""The matmul that both targets are timed on."""

from __future__ import annotations

import numpy as np

from fusewright.driver.compile import compile
from fusewright.driver.executable import Executable
from fusewright.formats.define import dequantize
from fusewright.ir.dtypes import F16, U32, Array
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import spec, trace

DEPTH, COLUMNS = 4096, 12288


def matmul(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
    return x @ dequantize((words, scales), "q4f16_0")


class Problem:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self.words = self._random.integers(0, 1 << 32, (DEPTH // 8, COLUMNS), U32)
        self.scales = self._random.uniform(0.005, 0.015, (DEPTH // 32, COLUMNS)).astype(F16)
        self.nbytes = self.words.nbytes + self.scales.nbytes

    def name(self, rows: int) -> str:
        return f"{DEPTH} x {COLUMNS} q4f16_0, {rows} row{'s' if rows > 1 else ''}"

    def input(self, rows: int) -> Array:
        return self._random.standard_normal((rows, DEPTH)).astype(F16)

    def decoded(self) -> Array:
        codes = self.words[:, None] >> np.arange(0, 32, 4, dtype=U32)[:, None] & 15
        groups = codes.astype(np.float32).reshape(-1, 32, COLUMNS) - 7
        return np.asarray(groups * self.scales[:, None]).reshape(DEPTH, COLUMNS)

    def copies(self, nbytes: int, target: str, threads: int | None = None) -> list[Executable]:
        """Executables with weights of their own, so many that no cache holds them."""
        program = trace(matmul, spec(("rows", DEPTH), F16), self.words, self.scales)
        bind = {"words": self.words, "scales": self.scales}
        return [
            compile(program, target=target, bind=bind, threads=threads, strict=True)
            for _ in range(-(-nbytes // self.nbytes))
        ]
