"""A parsed program. Whatever its spelling, an operation is as MLIR's generic form would have it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fusewright.errors import Error, Location
from fusewright.frontends.mlir.types import Type

DYNAMIC = -(1 << 63)
"""In a list of sizes or offsets, it stands for the next operand."""


@dataclass(eq=False)
class Value:
    name: str
    type: Type
    maker: Operation | None = None


@dataclass(eq=False)
class Region:
    """One block. Its last operation gives its results."""

    arguments: list[Value]
    operations: list[Operation]


@dataclass(eq=False)
class Operation:
    name: str
    at: Location
    operands: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    refusal: Error | None = None
    """Why a function could not be read. That matters only if it is called."""


class Unsupported(Error):
    """An operation that no table lists."""

    def __init__(self, name: str, at: Location, hint: str | None = None):
        super().__init__(f"the operation `{name[:100]}` is not supported", at=at, hint=hint)
