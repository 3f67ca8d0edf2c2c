"""What a Python function reads beside its arguments, and whether any of it has changed.

A trace bakes in every global, closure cell, attribute and array that the function read. So all that
it can reach is walked once: the globals and module attributes that its code names, its cells and
defaults, and on through helpers, containers, instances and their classes. Each mutable place is
noted with what it held, and an array with a copy of its bytes. A call then only compares. An object
that cannot be looked into, such as a random generator, counts as changed at every call.
"""

from __future__ import annotations

import dis
import enum
import functools
import numbers
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import is_
from pathlib import PurePath
from typing import Any

import numpy as np

from fusewright.ir.arrays import is_torch

MOST_OBJECTS = 20_000
"""Past these, tracing again is quicker than comparing."""

_LIBRARIES = sys.stdlib_module_names | {"fusewright", "numpy", "ml_dtypes", "torch", "scipy"}
"""Their code and classes are taken not to change. What their objects hold may."""
_CONSTANTS = (
    *(
        numbers.Number,
        str,
        bytes,
        range,
        slice,
        enum.Enum,
        PurePath,
        np.generic,
        np.dtype,
        np.ufunc,
    ),
    *(types.NoneType, types.EllipsisType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType),
)
_LOOK_UPS = frozenset({"getattr", "globals", "vars", "__dict__", "eval"})
"""Code that names one of these may read any name."""
_ABSENT = object()

Reader = Callable[[], Sequence[Any]]


class Captured:
    def __init__(self, fn: Callable[..., Any]):
        self._places: list[tuple[Reader, Sequence[Any]]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._arrays: list[Callable[[], bool]] = []
        self._is_opaque = False
        self._names: set[str] = set()
        self._modules: dict[types.ModuleType, set[str]] = {}
        """With the names that have been looked up in each."""
        seen, pending = dict[int, Any](), [fn]
        while not self._is_opaque and (pending or (pending := self._module_attributes())):
            if not isinstance(value := pending.pop(), _CONSTANTS) and id(value) not in seen:
                seen[id(value)] = value
                pending += self._inside(value)
                self._is_opaque |= len(seen) + len(pending) > MOST_OBJECTS

    @property
    def is_current(self) -> bool:
        return (
            not self._is_opaque
            and all(_same(read(), held) for read, held in self._places)
            and all(_same(now, held) for now, held in self._lists)
            and all(is_unchanged() for is_unchanged in self._arrays)
        )

    def accept_logs(self) -> None:
        """What the function itself has just appended to a list is no change to its input."""
        for now, held in self._lists:
            held += now[len(held) :]

    def _watch(self, read: Reader) -> Sequence[Any]:
        self._places.append((read, held := read()))
        return held

    def _entries(self, scope: dict[str, Any], names: Iterable[str]) -> Sequence[Any]:
        names = list(names)
        held = self._watch(lambda: [scope.get(name, _ABSENT) for name in names])
        return [x for x in held if x is not _ABSENT]

    def _inside(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.ModuleType):
            self._modules[value] = set()
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            if not _is_library(value.__module__):
                yield from value.__bases__
                held = self._watch(lambda: [*vars(value).values()])
                yield from (
                    x for name, x in zip(vars(value), held, strict=True) if _is_own(name, x)
                )
        elif isinstance(
            value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType
        ):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif is_torch(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            self._arrays += _comparisons(value)
        elif type(value).__module__.startswith("fusewright."):
            yield getattr(value, "__dict__", {}).get("__wrapped__")
        else:
            yield from self._instance(value)

    def _function(self, fn: types.FunctionType) -> Iterator[Any]:
        yield vars(fn)
        yield from self._watch(lambda: [*_cells(fn), fn.__defaults__, fn.__kwdefaults__])
        if _is_library(fn.__globals__.get("__name__")):
            return
        self._watch(lambda: [fn.__code__])
        names, imports = _names_in(fn.__code__)
        self._names |= names
        if "globals" in names or "eval" in names:
            names |= {x for x in fn.__globals__ if not x.startswith("__")}
        yield from self._entries(fn.__globals__, names)
        yield from self._entries(sys.modules, imports)

    def _module_attributes(self) -> list[Any]:
        """Modules travel as values, so a name in any function may be an attribute of any."""
        found: list[Any] = []
        for module, known in self._modules.items():
            names = self._names
            if not _is_library(module.__name__) and not names.isdisjoint(_LOOK_UPS):
                names = {x for x in vars(module) if not x.startswith("__")}
            elif _is_library(module.__name__):
                names = names & vars(module).keys()
            if new := [x for x in names - known if not x.startswith("__")]:
                known.update(new)
                found += self._entries(vars(module), new)
        return found

    def _instance(self, value: Any) -> Iterator[Any]:
        kind, is_open = type(value), True
        if isinstance(value, list):
            self._lists.append((value, held := list(value)))
            yield from held
        elif isinstance(value, dict | types.MappingProxyType):
            yield from self._watch(lambda: [*value, *value.values()])
        elif isinstance(value, set | deque):
            yield from self._watch(lambda: [*value])
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        else:
            is_open = kind is object or _is_library_function(value) or _is_torch_constant(value)
        slots = [x for c in kind.__mro__ if "__slots__" in vars(c) for x in _slots(c)]
        if slots:
            yield from self._watch(lambda: [_slot(x, value) for x in slots])
        if hasattr(value, "__dict__"):
            yield from self._watch(lambda: [vars(value)])
        self._is_opaque |= not (is_open or slots or hasattr(value, "__dict__"))
        yield getattr(value, "__self__", None) if _is_library_function(value) else kind


def _same(now: Sequence[Any], held: Sequence[Any]) -> bool:
    return len(now) == len(held) and all(map(is_, now, held))


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_library_function(value: Any) -> bool:
    """Such as one that Cython made, or one of NumPy's dispatchers."""
    named = callable(value) and hasattr(value, "__name__")
    return named and _is_library(getattr(value, "__module__", None))


def _is_torch_constant(value: Any) -> bool:
    return type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")


def _is_own(name: str, member: Any) -> bool:
    """Not what Python or a decorator notes in a class, such as its annotations."""
    return callable(member) or not name.startswith(("__", "_abc_", "_field"))


def _cells(fn: types.FunctionType) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def _slots(kind: type) -> list[Any]:
    return [x for x in vars(kind).values() if isinstance(x, types.MemberDescriptorType)]


def _slot(descriptor: Any, value: Any) -> Any:
    with suppress(AttributeError):
        return descriptor.__get__(value)


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and attributes that some code may read, and the modules that it imports."""
    names = {*code.co_names}
    imports = {x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"}
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        more, imported = _names_in(inner)
        names |= more
        imports |= imported
    return frozenset(names), frozenset(imports)


def _comparisons(array: Any) -> list[Callable[[], bool]]:
    """Nothing for an array that nobody can write to."""
    if is_torch(array):
        torch = sys.modules["torch"]
        if array.is_meta or array.layout != torch.strided:
            return []

        def bits() -> Any:
            return (
                array.detach().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
            )

        kind, copy = (array.shape, array.dtype, array.device), bits().clone()
        return [lambda: (array.shape, array.dtype, array.device) == kind and bits().equal(copy)]
    if _is_frozen(array):
        return []
    layout, held = (array.shape, array.dtype), array.tobytes()

    def is_unchanged() -> bool:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return (array.shape, array.dtype) == layout and held.startswith(data)

    return [is_unchanged]


def _is_frozen(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    with suppress(TypeError):
        return array is None or memoryview(array).readonly
    return False
