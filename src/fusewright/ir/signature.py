"""What a program accepts, and the checks at the door that turn arguments into sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.errors import Error, Location
from fusewright.ir import dtypes
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index, Symbol

Shape: TypeAlias = tuple[Index, ...]
Sizes: TypeAlias = dict[Symbol, int]


def format_type(shape: Sequence[Any], dtype: DType) -> str:
    return f"{dtype.name}[{', '.join(map(str, shape))}]"


def symbols_in(*indices: Index) -> list[Symbol]:
    found = (atom for index in indices for atom in index.every_atom if isinstance(atom, Symbol))
    return list(dict.fromkeys(found))


def format_sizes(sizes: Mapping[Symbol, int]) -> str:
    return ", ".join(f"{symbol.name} = {value * symbol.step}" for symbol, value in sizes.items())


class Check(NamedTuple):
    """A relation between sizes that an operation needs and that tracing could not prove."""

    left: Index
    relation: str
    """`==` or `<=`."""
    right: Index
    op: str
    at: Location | None


class Parameter(NamedTuple):
    name: str
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.name}: {format_type(self.shape, self.dtype)}"

    def accept(self, value: Any, role: str = "argument") -> Any:
        """`value` as an array or a torch tensor of the right type and rank."""
        if isinstance(value, bool | int | float) and not self.shape:
            return self._scalar(value)
        if isinstance(value, np.generic):
            value = np.asarray(value)
        if not hasattr(value, "dtype") or not hasattr(value, "shape"):
            raise self.mismatch(role, f"a {type(value).__name__}", "pass a NumPy or torch array")
        if value.dtype is not self.dtype and str(value.dtype).split(".")[-1] != self.dtype.name:
            raise self.mismatch(role, f"dtype {value.dtype}", f"convert it to {self.dtype.name}")
        if len(value.shape) != len(self.shape):
            raise self.mismatch(role, f"shape {tuple(value.shape)}")
        return value

    def _scalar(self, value: float) -> Any:
        if not dtypes.is_float(self.dtype):
            low, high = dtypes.limits(self.dtype)
            if isinstance(value, float) or not low <= value <= high:
                raise self.mismatch("argument", repr(value))
        return np.asarray(value).astype(self.dtype)

    def require_solved(self, sizes: Sizes) -> None:
        if unsolved := [symbol for symbol in symbols_in(*self.shape) if symbol not in sizes]:
            message = f"the shape of `{self.name}` does not determine `{unsolved[0].name}`"
            raise Error(message, hint="make it a whole dimension of one argument")

    def mismatch(self, role: str, got: str, hint: str | None = None) -> Error:
        wanted = format_type(self.shape, self.dtype)
        return Error(f"{role} `{self.name}` must be {wanted}, but got {got}", hint=hint)


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    checks: tuple[Check, ...]
    fixed: tuple[tuple[Symbol, int], ...] = ()
    """Sizes that bound arguments have settled."""

    def accept(self, args: Sequence[Any]) -> list[Any]:
        if len(args) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            count = len(self.parameters)
            raise Error(f"`{self.name}` takes {count} arguments ({names}), but got {len(args)}")
        return [p.accept(arg) for p, arg in zip(self.parameters, args, strict=True)]

    def sizes(self, shapes: Sequence[Sequence[int]]) -> Sizes:
        """The value of each symbol, once every shape and check agrees with it."""
        sizes = solve(self.parameters, shapes, dict(self.fixed))
        for parameter in self.parameters:
            parameter.require_solved(sizes)
        for check in self.checks:
            left, right = check.left.evaluate(sizes), check.right.evaluate(sizes)
            if left > right or (check.relation == "==" and left != right):
                involved = {s: sizes[s] for s in symbols_in(check.left, check.right)}
                needs = f"{check.left} {check.relation} {check.right}"
                raise Error(f"{check.op} needs {needs}, but {format_sizes(involved)}", at=check.at)
        return sizes


def solve(parameters: Sequence[Parameter], shapes: Sequence[Sequence[int]], sizes: Sizes) -> Sizes:
    """Add to `sizes` what `shapes` determine, and refuse the shapes that contradict it."""
    pending = [
        (parameter, tuple(shape), size, got)
        for parameter, shape in zip(parameters, shapes, strict=True)
        for size, got in zip(parameter.shape, shape, strict=True)
        if size.constant != got
    ]
    while pending:
        rest = [each for each in pending if not _match(*each, sizes)]
        if len(rest) == len(pending):
            break
        pending = rest
    return sizes


def _match(
    parameter: Parameter, shape: tuple[int, ...], size: Index, got: int, sizes: Sizes
) -> bool:
    """Solve or check one dimension. False if that must wait for another."""
    unsolved = [symbol for symbol in symbols_in(size) if symbol not in sizes]
    if not unsolved:
        if size.evaluate(sizes) != got:
            known = format_sizes({symbol: sizes[symbol] for symbol in symbols_in(size)})
            raise parameter.mismatch("argument", f"shape {shape}" + (known and f" with {known}"))
        return True
    symbol = unsolved[0]
    nested = any(symbol in x.every_atom for atom in size.atoms for x in atom.operands)
    if len(unsolved) > 1 or nested or size.stride(symbol) is None:
        return False
    start = size.evaluate({**sizes, symbol: 0})
    step = size.evaluate({**sizes, symbol: 1}) - start
    if step == 0:
        return False
    value, rest = divmod(got - start, step)
    if rest or not symbol.low <= value <= symbol.high:
        low, high = symbol.low * symbol.step, symbol.high * symbol.step
        multiple = f"a multiple of {symbol.step}" if symbol.step > 1 else "a whole number"
        rule = f"`{symbol.name}` is {multiple} from {low} to {high}"
        raise parameter.mismatch("argument", f"shape {shape}", rule)
    sizes[symbol] = value
    return True
