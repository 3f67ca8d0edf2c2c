"""`ForwardContext`: the inputs, weights and states of one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from fusewright.checkpoints.lookup import Lookup
from fusewright.ir.dtypes import BF16, F16, F32, DType
from fusewright.models.lora import StacksGetter
from fusewright.models.quantized_cache import CacheFormat
from fusewright.models.ranges import MAX_BOUND, Ranges
from fusewright.models.state import States
from fusewright.models.uses import Uses
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.pointwise import maximum
from fusewright.tensor.reductions import matmul

T = TypeVar("T")

HEADROOM = 256.0
"""An operand that could overflow float16 is divided by this. Its usual values stay normal."""
MIN_SCALE = 2.0**-100
SHARDED_ROLES = "up", "down"


class WeightGetter(Protocol):
    def __call__(self, name: str, *shape: int, role: str, is_exact: bool) -> Tensor: ...


class Ranks(NamedTuple):
    """The ranks of tensor parallelism, as one of them sees them."""

    total: int = 1
    is_first: bool = True
    all_reduce: Callable[[Tensor], Tensor] = lambda part: part
    """From one rank's part of a sum to the whole."""


@dataclass(frozen=True)
class ForwardContext:
    """What a network is traced with. Prefill and decode are the same pass at other sizes.

    Activations are float32 [tokens, ...], for the tokens of all sequences. Only a matmul's operands
    may be narrower. The layer functions also record a bound on each result in `ranges`.
    """

    tokens: Tensor
    """int32 [tokens]."""
    positions: Tensor
    """int32 [tokens]: each token's position in its sequence."""
    logit_indices: Tensor
    """int32 [n]: the tokens that need logits."""
    states: States
    stored: Lookup
    """Says which weights the checkpoint has, and is told which of them it may hold as one."""
    declare: WeightGetter
    adapters: StacksGetter
    ranges: Ranges
    cache_format: CacheFormat | None
    """How the KV cache is quantized, if it is."""
    is_narrow: bool
    """Whether the weights are quantized or have 16 bits, so that the KV cache may be float16."""
    prefers_fp16: bool
    """Whether the target multiplies float16 faster than float32."""
    is_long: bool
    """Whether sequences may be longer than the network's `short_length`."""
    ranks: Ranks = field(default_factory=Ranks)
    is_replicated: bool = False
    residuals: list[Tensor] = field(default_factory=list)
    """The residual stream after each branch. Equal layers between these are compiled once."""
    has_head: bool = False
    """Whether the last hidden states are to be kept, for a multi-token head."""
    uses: Uses = field(default_factory=Uses)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def weight(self, name: str, *shape: int, role: str = "", is_exact: bool = False) -> Tensor:
        """The checkpoint's tensor of this name. A matrix is [..., outputs, inputs].

        `quantization` applies to every matrix, unless it `is_exact`. The `role` is "embedding",
        "head", "up" or "down". A branch of the residual goes "up" into heads or hidden columns, and
        "down" from them. Under tensor parallelism a rank gets only its shard of those two, and asks
        for a "down" weight by the number of inputs that it has.
        """
        weight = self.declare(name, *shape, role=self.role(role), is_exact=is_exact)
        return self.uses.named(weight, name)

    @property
    def hidden_dtype(self) -> DType:
        """The type in which they are kept."""
        return BF16 if self.is_narrow else F32

    def role(self, role: str) -> str:
        return "" if self.is_replicated and role in SHARDED_ROLES else role

    def matmul(self, x: Tensor, weight: Tensor, experts: Tensor | None = None) -> Tensor:
        """`x @ weight.mT` in float32, or `x @ weight[experts].mT`."""
        y = self._fastest_matmul(x, weight if experts is None else weight[experts])
        return self.uses.product(y, x, weight, experts)

    def exact_matmul(self, x: Tensor, name: str, outputs: int) -> Tensor:
        """`x` times a small matrix, such as a router's. Neither is ever rounded."""
        weight = self.weight(name, outputs, x.shape[-1], is_exact=True)
        return self.uses.product(matmul(x, weight.T, dtype=F32), x, weight, None)

    def _fastest_matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """Where that is faster, `x` takes the weight's type.

        For float16 it must then be proved to fit, or else each row is scaled by its own peak.
        """
        dtype = weight.dtype if self.prefers_fp16 else F32
        if dtype != F16 or self.ranges.fits_float16(x):
            return matmul(x.astype(dtype), weight.mT, dtype=F32)
        scale: Tensor | float = HEADROOM
        if not self.ranges.fits_float16(x, HEADROOM):
            scale = maximum(abs(x).max(axis=-1, keepdims=True) / MAX_BOUND, MIN_SCALE)
        return matmul((x / scale).astype(F16), weight.mT, dtype=F32) * scale

    def select_for_logits(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [n, ...], so that the head runs only where needed."""
        return x[Trusted(self.logit_indices)]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What several layers use, such as RoPE's tables. Only the first of them makes it."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def sharded_if(self, *sizes: int) -> ForwardContext:
        """The context for a branch that every rank runs whole, unless the ranks divide `sizes`."""
        return replace(self, is_replicated=any(x % self.ranks.total for x in sizes))

    def kept(self, x: Tensor) -> Tensor:
        """A tensor that is needed again after an all-reduce, and must not be computed again."""
        return self.ranges.same(materialize(x), x) if self.ranks.total > 1 else x
