"""The greatest position of a sequence, for RoPE that chooses its frequencies by that.

transformers computes `torch.max(position_ids) + 1`, and compares it with the length that the model
was trained for. A step here mixes sequences and keeps their keys, so one choice must serve them
all. As in the model files, `max_seq_len` makes it. A trace takes the choice for the shortest of
some lengths, and learns from the comparisons how far that choice holds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partialmethod
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class Longest:
    """A length plus `offset`. It can only be moved and compared, so no result can hold it."""

    lengths: range
    offset: int = -1
    changes: list[int] = field(default_factory=list)
    """The lengths at which a comparison would come out otherwise than at the first."""

    def __add__(self, number: int) -> Longest:
        return replace(self, offset=self.offset + operator.index(number))

    def _compare(self, test: Callable[[Any, float], Any], number: float) -> torch.Tensor:
        lengths = np.arange(self.lengths.start, self.lengths.stop)
        holds = test(lengths + self.offset, float(number))
        self.changes.extend(lengths[holds != holds[0]][:1].tolist())
        return torch.tensor(bool(holds[0]))

    __lt__, __le__ = partialmethod(_compare, operator.lt), partialmethod(_compare, operator.le)
    __gt__, __ge__ = partialmethod(_compare, operator.gt), partialmethod(_compare, operator.ge)
    __eq__ = partialmethod(_compare, operator.eq)
    __ne__ = partialmethod(_compare, operator.ne)

    def __bool__(self) -> bool:
        return bool(self != 0)
