"""What an export takes for granted, beyond sizes and types. `torch.compile` has guards for it."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import torch

from fusewright.errors import Error
from fusewright.ir.arrays import overlaps

_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}


def surroundings() -> object:
    """torch's own settings that change what a module computes."""
    devices = "cpu", "cuda"
    casts = [torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in devices]
    return casts, torch.get_default_dtype()


class Makeup:
    """All of a module that a trace follows, less the tensors that each call looks up by name."""

    def __init__(self, root: torch.nn.Module):
        self.facts: list[object] = []
        self._numbers: dict[int, int] = {}
        self._containers: list[Iterable[object]] = []
        self._add(root)
        self._held = list(chain.from_iterable(self._containers))

    def is_untouched(self) -> bool:
        """Far quicker than finding the facts again."""
        held = list(chain.from_iterable(self._containers))
        return len(held) == len(self._held) and all(map(operator.is_, held, self._held))

    def _is_new(self, value: object) -> bool:
        """Notes which are the same object, because tied weights are one input."""
        count = len(self._numbers)
        self.facts += type(value), self._numbers.setdefault(id(value), count)
        return len(self._numbers) > count

    def _add(self, module: torch.nn.Module | None) -> None:
        if not self._is_new(module) or module is None:
            return
        if isinstance(module, torch.jit.ScriptModule):
            raise Error("cannot export TorchScript", hint="pass the module as it was written")
        own, tensors = vars(module), (module._parameters, module._buffers)
        for each in module._modules, module._forward_hooks, module._forward_pre_hooks, *tensors:
            self._containers.append(each.values())
            self.facts += each
        self._containers.append(own.values())
        for name in sorted(own.keys() - _TORCHS_OWN):
            self.facts.append(name)
            if torch.is_tensor(own[name]):
                self._is_new(own[name])
            else:
                self._add_setting(own[name])
        for tensor in (x for each in tensors for x in each.values()):
            self._is_new(tensor)
        for child in module._modules.values():
            self._add(child)

    def _add_setting(self, value: Any) -> None:
        if isinstance(value, int | float | str):
            self.facts.append(repr(value))
        elif not isinstance(value, dict | list | tuple | set | deque):
            self.facts.append(id(value))
            if torch.is_tensor(value):
                self._is_new(value)
        elif self._is_new(value):
            self.facts.append(len(value))
            parts = (value, value.values()) if isinstance(value, dict) else (value,)
            self._containers += parts
            for item in chain(*parts):
                self._add_setting(item)


def require_apart(inputs: Sequence[Any], written: Collection[int], names: Sequence[str]) -> None:
    """An export reads every input as it was before any is updated."""
    if not written:
        return
    spans = [(*_span(x), i) for i, x in enumerate(inputs) if torch.is_tensor(x) and x.numel()]
    for pair in overlaps(spans):
        changed, other = pair if pair[0] in written else pair[::-1]
        if changed in written:
            problem = f"`{names[changed]}` is updated in place, but shares memory with"
            raise Error(f"{problem} `{names[other]}`", hint="pass a clone of one")


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
