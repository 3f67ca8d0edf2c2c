"""Which of torch's own decompositions bring a graph down to the table."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from fusewright.frontends.aten import ops  # noqa: F401
from fusewright.frontends.aten.table import LOWERINGS

_BELOW_THE_CORE = """
    _log_softmax native_group_norm _native_batch_norm_legit_no_training native_batch_norm elu
    leaky_relu hardtanh _fused_rms_norm linalg_vector_norm reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d _adaptive_avg_pool2d
    _native_batch_norm_legit _native_batch_norm_legit_functional"""


@cache
def decompositions() -> dict[Any, Any]:
    """Those to core ATen and a few more, but for what the table has: attention must stay whole.

    So must what draws random numbers, because its decomposition draws others than eager torch.
    """
    more = get_decompositions([getattr(torch.ops.aten, x) for x in _BELOW_THE_CORE.split()])
    known = {**more, **core_aten_decompositions()}
    kept = {op: rule for op, rule in known.items() if op not in LOWERINGS and not _is_random(op)}
    return kept | {torch.ops.aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Eager torch draws no numbers to drop everything."""
    drops_all = p == 1 and train is not False
    return (x * 0, torch.zeros_like(x, dtype=torch.bool)) if drops_all else NotImplemented


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
