"""What an export takes for granted, beyond sizes and types. `torch.compile` has guards for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusewright.errors import Error

_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}


def autocasts() -> list[torch.dtype | None]:
    devices = "cpu", "cuda"
    return [torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in devices]


def makeup(root: torch.nn.Module) -> list[object]:
    """All of a module that a trace follows, less the tensors that each call looks up by name."""
    found: list[object] = []
    first: dict[int, int] = {}
    pending: list[torch.nn.Module | None] = [root]
    while pending:
        found += type(module := pending.pop()), first.setdefault(id(module), len(found))
        if module is None or found[-1] != len(found) - 2:
            continue
        found += *module._modules, *module._forward_hooks, *module._forward_pre_hooks
        pending += module._modules.values()
        # Tied weights are one input.
        for name, x in (*module._parameters.items(), *module._buffers.items()):
            found += name, x is None or first.setdefault(id(x), len(found))
        for name in (own := vars(module)).keys() - _TORCHS_OWN:
            if not isinstance(own[name], torch.Tensor):
                found += name, _frozen(own[name])
    return found


def _frozen(value: Any, depth: int = 3) -> object:
    if isinstance(value, dict | list | tuple) and depth:
        return [
            _frozen(x, depth - 1) for x in (value.items() if isinstance(value, dict) else value)
        ]
    return repr(value) if isinstance(value, int | float | str) else id(value)


def require_apart(inputs: Sequence[Any], written: Collection[int], names: Sequence[str]) -> None:
    """An export reads every input as it was before any is updated."""
    if not written:
        return
    spans = [(*_span(x), i) for i, x in enumerate(inputs) if torch.is_tensor(x) and x.numel()]
    reaching: list[tuple[int, int]] = []
    for start, stop, i in sorted(spans):
        reaching = [x for x in reaching if x[0] > start]
        for changed, other in (x for _, j in reaching for x in ((i, j), (j, i))):
            if changed in written:
                problem = f"`{names[changed]}` is updated in place, but shares memory with"
                raise Error(f"{problem} `{names[other]}`", hint="pass a clone of one")
        reaching.append((stop, i))


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
