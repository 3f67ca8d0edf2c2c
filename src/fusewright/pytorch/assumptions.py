"""What an export takes for granted, beyond sizes and types. `torch.compile` has guards for it."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fusewright.errors import Error
from fusewright.pytorch.makeup import SCALARS, Makeup

_READS = {
    getattr(torch.Tensor, name)
    for name in ("item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__complex__")
}


def surroundings() -> object:
    """torch's own settings that change what a module computes."""
    devices = "cpu", "cuda"
    casts = [torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in devices]
    return casts, torch.get_default_dtype()


def identities(inputs: Sequence[Any]) -> list[int]:
    """For each tensor, the first position that holds it. A module may ask whether `a is b`."""
    first: dict[int, int] = {}
    return [first.setdefault(id(x), i) for i, x in enumerate(inputs) if torch.is_tensor(x)]


class Observer(TorchFunctionMode):  # type: ignore[misc]
    """Notes what `forward` learns from tensors in Python, because no graph holds that."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_offsets = False
        self.operands: dict[int, object] = {}
        """By identity."""
        self._read: list[tuple[torch.Tensor, str]] = []

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads_offsets |= fn is torch.Tensor.storage_offset
        for x in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
            self.operands[id(x)] = x
            # torch takes a tensor of one element wherever it takes a number.
            if not isinstance(x, FakeTensor) and (fn in _READS or x.numel() == 1):
                with torch.utils._python_dispatch._disable_current_modes():
                    self._read.append((x, repr(x.tolist())))
        return fn(*args, **kwargs or {})

    def still_holds(self) -> bool:
        return all(repr(x.tolist()) == seen for x, seen in self._read)


@contextmanager
def around_forward(
    module: torch.nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> Iterator[None]:
    """Each gets the call's positional and keyword arguments."""
    with (
        module.register_forward_pre_hook(
            lambda _, args, named: before(args, named), with_kwargs=True, prepend=True
        ),
        module.register_forward_hook(
            lambda _, args, named, result: after(args, named), with_kwargs=True
        ),
    ):
        yield


@contextmanager
def no_python_draws(makeup: Makeup) -> Iterator[None]:
    """A random number from Python or NumPy would be a constant of the graph."""

    def generators() -> object:
        return random.getstate(), repr(np.random.get_state())

    before = generators()
    yield
    # Another thread may draw too.
    if "random" in makeup.names | makeup.variables and generators() != before:
        hint = "draw with torch, as in torch.rand"
        raise Error("cannot export a module that draws from `random` or `numpy.random`", hint=hint)


def changes(before: Makeup, after: Makeup) -> list[str]:
    """The paths of the numbers, strings and tensors that differ."""

    def differs(old: Any, new: Any) -> bool:
        if isinstance(new, (torch.SymInt, torch.SymFloat, *SCALARS)):
            return type(old) is not type(new) or repr(old) != repr(new)
        return torch.is_tensor(new) and new is not old

    return [path for path, new in after.values.items() if differs(before.values.get(path), new)]


def require_stateless(module: torch.nn.Module, export: Callable[[], Any]) -> None:
    """Refuses a module whose calls pass Python values on to the next, which no export repeats.

    It traces two calls in a row. What only the first changes is a cache, unless it is a flag. What
    the second changes too is state, unless it is only a record, which is never read back.
    """
    seen, observer = [], Observer()

    def again(args: Any, named: Any) -> None:
        seen.append(Makeup(module))
        args, named = pytree.tree_map_only(torch.Tensor, torch.clone, (args, named))
        with observer:
            module.forward(*args, **named)
        seen.append(Makeup(module))

    with around_forward(module, lambda *_: seen.append(Makeup(module)), again):
        export()
    start, first, second = seen[0], seen[-2], seen[-1]
    filled = changes(start, first)
    flags = filled if all(isinstance(first.values[path], bool) for path in filled) else []
    moving = changes(first, second)
    for path in (*flags, *moving, *(x for x in filled if _has_a_sibling(x, moving))):
        value = first.values.get(path)
        if torch.is_tensor(value):
            is_read = id(value) in observer.operands
        else:
            is_named = (
                path.endswith("]") or path.rpartition(".")[2] in second.names | second.variables
            )
            is_read = value is not None and is_named and path in (*flags, *moving)
        if is_read:
            cause = f"each call changes `{path}` in Python, for the next call to read"
            hint = 'keep it in a buffer, or use torch.compile(module, backend="fusewright")'
            raise Error(f"cannot export {type(module).__name__}: {cause}", hint=hint)


def _has_a_sibling(path: str, others: Sequence[str]) -> bool:
    """A list that grows, such as a KV cache, gains another path at each call."""
    container, bracket, _ = path.rpartition("[")
    return bool(bracket) and any(x.startswith(container + bracket) for x in others)
