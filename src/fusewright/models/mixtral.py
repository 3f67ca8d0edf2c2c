"""Mixtral and Granite MoE: Llama's layers, with a few of many experts in place of the MLP."""

from __future__ import annotations

from typing import Any, ClassVar

from fusewright.checkpoints.config import Settings
from fusewright.ir.dtypes import F32
from fusewright.models.llama import Granite, Llama, Mistral
from fusewright.models.step import Step
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import silu
from fusewright.tensor.ranking import MOST_PASSES
from fusewright.tensor.reductions import matmul, softmax, topk

MOST_EXPERTS = 4096


class _Experts(Llama):
    def __init__(self, config: Settings):
        super().__init__(config)
        self.experts = config.count("num_local_experts", 8, most=MOST_EXPERTS)
        self.chosen = config.count("num_experts_per_tok", 2, most=min(self.experts, MOST_PASSES))

    def mlp(self, step: Step, x: Tensor, name: str) -> Tensor:
        router = step.weight(f"{name}.gate.weight", self.experts, self.width, role="router")
        logits, ids = topk(matmul(x, router.T, dtype=F32), self.chosen)

        def expert(x: Tensor, kind: str, outputs: int) -> Tensor:
            shape, role = (self.experts, outputs, x.shape[-1]), "down" if kind == "down" else "up"
            weights = step.weight(f"{name}.experts.{kind}_proj.weight", *shape, role=role)
            return matmul(step.operand(x, weights), weights[ids].mT, dtype=F32)

        gate, up = (expert(x[..., None, None, :], kind, self.hidden) for kind in ("gate", "up"))
        results = expert(silu(gate) * up, "down", self.width)[..., 0, :]
        return (results * softmax(logits)[..., None]).sum(axis=-2)


class Mixtral(_Experts, Mistral):
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    }


class GraniteMoe(_Experts, Granite):
    pass
