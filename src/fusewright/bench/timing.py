"""Timing rivals in turn, and what comes of it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusewright.errors import Error
from fusewright.ir.dtypes import Array


class Result(NamedTuple):
    name: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    """Both are rates, so more is better."""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turn(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Each timer's median, after a round to warm up. Taking turns spreads drift evenly."""
    times = [[timer() for timer in timers] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*times[1:], strict=True)]


def verify(name: str, got: Array, want: Array) -> None:
    error = np.linalg.norm(got.astype(want.dtype) - want) / np.linalg.norm(want)
    if not error < 2e-3:
        raise Error(f"{name} is wrong, with a relative error of {error:.2g}")
