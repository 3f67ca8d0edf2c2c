"""Experts that predate transformers' interface for them, with each token's experts gathered by id.

These modules sort the tokens by expert and loop over the groups, whose sizes depend on data. The
functions here take the place of those methods. The routers, the weights and all else stay the
module's own.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch


def gather_experts(root: torch.nn.Module) -> None:
    for module in root.modules():
        for name, method in _METHODS.get(type(module).__name__, {}).items():
            setattr(module, name, MethodType(method, module))


def _through(x: torch.Tensor, matrices: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """[tokens, 1 or top_k, inputs] through the chosen of [experts, outputs, inputs]."""
    rows = x.expand(*ids.shape, -1).reshape(-1, 1, x.shape[-1])
    return torch.bmm(rows, matrices[ids.reshape(-1)].mT).view(*ids.shape, -1)


def _mixed(results: torch.Tensor, gates: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return (results * gates[..., None]).sum(1).view(*like.shape[:2], -1)


def _dbrx(self: Any, x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    mlp, rows = self.mlp, x.reshape(-1, 1, self.hidden_size)
    shape = -1, self.ffn_hidden_size, self.hidden_size
    gate, up = (_through(rows, weight.view(shape), ids) for weight in (mlp.w1, mlp.v1))
    return _mixed(_through(mlp.activation_fn(gate) * up, mlp.w2.view(shape).mT, ids), gates, x)


def _jet_up(self: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, Any]]:
    rows = x.reshape(-1, x.shape[-1])
    logits = self.router.layer(rows)
    best, ids = logits.topk(self.router.top_k, dim=1)
    y = _through(rows[:, None], self.input_linear.weight, ids)
    return y[None], logits, (ids, best.softmax(1))


def _jet_down(self: Any, x: torch.Tensor, choice: tuple[Any, Any]) -> torch.Tensor:
    ids, gates = choice
    return _mixed(_through(x[0], self.output_linear.weight, ids), gates, x) + self.bias


def _jet_mlp(self: Any, x: torch.Tensor) -> torch.Tensor:
    both, _, choice = _jet_up(self, x)
    gate, up = both.chunk(2, dim=-1)
    return _jet_down(self, self.activation(gate) * up, choice)


_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "DbrxExperts": {"forward": _dbrx},
    "JetMoeMoE": {"forward": _jet_mlp},
    "JetMoeMoA": {"map": _jet_up, "reduce": _jet_down},
}
