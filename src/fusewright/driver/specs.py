"""The specs of a plan's kernels, from which a profile counts the work that a call does."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from fusewright.ir.expr import walk
from fusewright.ir.spec import KernelSpec, exprs_in


class Specs:
    """In a cached model they stay pickled until they are asked for, so that it starts no later."""

    def __init__(self, held: Sequence[KernelSpec] | bytes = ()):
        self._held = held

    def __call__(self) -> Sequence[KernelSpec]:
        return pickle.loads(self._held)[1] if isinstance(self._held, bytes) else self._held

    def __reduce__(self) -> tuple[Any, ...]:
        specs = self()
        # With children first, pickle need not recurse into a long expression.
        exprs = list(walk(*(e for spec in specs for e in exprs_in(spec.parts))))
        return Specs, (pickle.dumps((exprs, specs)),)
