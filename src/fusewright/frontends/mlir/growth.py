"""How many operations a program has once calls are inlined and loops unrolled.

Most of that can be counted in the text, so that a program past the limit is refused at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.errors import Error
from fusewright.frontends.mlir.constants import Dense
from fusewright.frontends.mlir.operations import Operation, Value
from fusewright.frontends.mlir.types import Scalar

MOST_OPERATIONS, MOST_UNFORESEEN = 1_000_000, 20_000
DEEPEST_CALL = 100
SHORT_LOOP = 64
"""A loop of at most so many steps is unrolled, even if it is a reduction or may end sooner."""
LONGEST_LOOP = 4096
_TRIES = 4
"""A body may be run a few times, to find out what kind it is."""


class TooLarge(Error):
    """No other way of importing the operation would help."""

    def __init__(self, operation: Operation, problem: str, hint: str | None = None):
        super().__init__(f"{operation.name}: {problem}", at=operation.at, hint=hint)


class Growth:
    def __init__(self, symbols: Mapping[str, Operation], roots: list[Operation]):
        self._symbols, self._counts = symbols, dict[Operation, int]()
        self._foreseen = self._performed = 0
        self._repeats = 1
        """How many more times the loops that are being unrolled will come here."""
        for root in roots:
            self._foresee(root, self._count(root, 0))

    def perform(self, operation: Operation, depth: int) -> None:
        self._performed += 1
        if depth > DEEPEST_CALL:
            problem = f"calls nest more than {DEEPEST_CALL} deep"
            raise TooLarge(operation, problem, "recursion must end by itself")
        if self._performed > _TRIES * self._foreseen + MOST_UNFORESEEN:
            raise TooLarge(operation, f"recursion adds more than {MOST_UNFORESEEN:,} operations")

    def unrolled(self, loop: Operation, steps: int) -> Iterator[int]:
        """The number of each step."""
        outer, certain = self._repeats, _certain_steps(loop)
        self._foresee(loop, (self._count(loop, 0) - 1) // certain * max(steps - certain, 0))
        try:
            for number in range(steps):
                self._repeats = outer * (steps - number)
                yield number
        finally:
            self._repeats = outer

    def _foresee(self, operation: Operation, more: int) -> None:
        if self._foreseen + more * self._repeats > MOST_OPERATIONS:
            problem = f"inlined and unrolled, the program passes {MOST_OPERATIONS:,} operations"
            raise TooLarge(operation, problem)
        self._foreseen += more

    def _count(self, operation: Operation, depth: int) -> int:
        callee = self._symbols.get(str(operation.attributes.get("callee")))
        if not operation.regions and not callee:
            return 1
        if operation not in self._counts and depth <= 2 * DEEPEST_CALL:
            self._counts[operation] = 1  # For a call of itself.
            inner = [x for region in operation.regions for x in region.operations]
            once = sum([self._count(x, depth + 1) for x in inner + ([callee] if callee else [])])
            self._counts[operation] = 1 + once * _certain_steps(operation)
        return self._counts.get(operation, 1)


def _literal(value: Value) -> int | None:
    maker = value.maker
    held = maker.attributes.get("value") if maker and maker.name == "arith.constant" else None
    is_whole = isinstance(held, Dense) and held.array.dtype.kind == "i" and not held.array.ndim
    return int(held.array) if held and is_whole else None


def _certain_steps(operation: Operation) -> int:
    """For which the text shows that it will be unrolled; else 1."""
    if operation.name != "scf.for" or len(operation.operands) < 3:
        return 1
    start, stop, stride = map(_literal, operation.operands[:3])
    if start is None or stop is None or not stride:
        return 1
    steps = -((start - stop) // stride)
    ends = [x for body in operation.regions for last in body.operations[-1:] for x in last.operands]
    may_be_axis = all(x.maker and x.maker.name == "tensor.insert_slice" for x in ends)
    may_fold = steps > SHORT_LOOP and all(isinstance(x, Scalar) for x in operation.types)
    return steps if 1 <= steps <= LONGEST_LOOP and not (ends and (may_be_axis or may_fold)) else 1
