"""How far one model's predictions are from another's."""

from __future__ import annotations

from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import exp, where
from fusewright.tensor.reductions import logsumexp


def log_probabilities(logits: Tensor) -> Tensor:
    return logits - materialize(logsumexp(logits, -1))[:, None]


def divergences(exact: Tensor, logits: Tensor) -> Tensor:
    """[tokens]: the KL divergence of `logits` from the log-probabilities `exact`."""
    chances = exp(exact)
    return where(chances > 0, chances * (exact - log_probabilities(logits)), 0).sum(-1)
