"""Traces one rank's forward pass, and cuts it at each residual into ordinary programs.

The compiler knows nothing of collectives. Where a branch joins the residual, the tracer ends a
stage with the rank's part of the sum, and starts the next with a new argument for the whole. Rank 0
alone adds the residual and the biases into its part, so the all-reduce gives the next stage its
input with no further launch. One Llama layer makes three stages:

    stage 0   x = embed(tokens); part = attention(norm(x)), plus x on rank 0     all-reduce
    stage 1   x = the sum;       part = mlp(norm(x)), plus x on rank 0           all-reduce
    stage 2   x = the sum;       logits = head(norm(x))
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from fusewright.checkpoints.checkpoint import Checkpoint, Shape, StoredArray, StoredWeight
from fusewright.checkpoints.lora import Loras, StoredStacks
from fusewright.checkpoints.rank_shard import RankShard, resized
from fusewright.engine.tracing import ModelTracer, placeholder
from fusewright.errors import Error
from fusewright.formats.define import Format
from fusewright.formats.mixes import Quantization
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Compute, Input, Node, Program, Update, ordered
from fusewright.ir.subgraph import extracted, needed_for
from fusewright.models.context import SHARDED_ROLES, Ranks
from fusewright.models.lora import Stacks
from fusewright.models.network import Network
from fusewright.tensor.arrange import concat
from fusewright.tensor.core import Tensor
from fusewright.tensor.trace import spec_of


class RankStage(NamedTuple):
    program: Program
    bind: dict[int, StoredArray]
    states: list[int]
    outputs: list[str]
    """The names of its first results. Later stages take them as arguments of those names."""


class RankTracer(ModelTracer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: Quantization | None,
        rank: int,
        count: int,
        loras: Loras | None = None,
        kv_cache: str | None = None,
    ):
        super().__init__(checkpoint, quantization, loras, kv_cache)
        self._rank, self._count, self._ranks = rank, count, Ranks(count, rank == 0, self._cut)
        self._cuts: list[dict[str, Node]] = []
        """The named outputs of each stage so far."""
        self._encoded = cache(_encoded)

    def stages(
        self, network: Network, prefers_fp16: bool, is_long: bool = False
    ) -> list[RankStage]:
        if self._count > 1 and not network.can_split:
            problem = "names a network that was not written for tensor parallelism"
            hint = "load it in one process, or register a network that has `can_split = True`"
            raise network.config.error("model_type", problem, hint)
        for name, size in network.sharded_sizes.items():
            if size % self._count:
                most = math.gcd(*network.sharded_sizes.values())
                problem = f"is {size}, which cannot be split over {self._count} ranks"
                hint = f"choose a number of ranks that divides {most}"
                raise network.config.error(name, problem, hint)
        whole = self.trace(network, prefers_fp16, is_long)
        logits, best, *updated = whole.results
        cuts = [*self._cuts, {"logits": logits, "best": best}]
        # A tensor that several stages need and that the model materializes, such as RoPE's sines
        # and cosines, is computed by the first of them and passed on.
        maker: dict[Node, int] = {}
        passed_on: dict[Node, str] = {}
        for number, outputs in enumerate(cuts):
            for node in ordered(outputs.values()):
                is_kept = isinstance(node, Compute) and node.pinned
                if is_kept and maker.setdefault(node, number) != number:
                    name = passed_on.setdefault(node, f"kept{len(passed_on)}")
                    cuts[maker[node]][name] = node
        given = ({x: y for x, y in passed_on.items() if maker[x] < i} for i in range(len(cuts)))
        return [self._stage(whole, *x, updated) for x in zip(cuts, given, strict=True)]

    def _stage(
        self,
        whole: Program,
        outputs: Mapping[str, Node],
        given: Mapping[Node, str],
        updated: Sequence[Node],
    ) -> RankStage:
        """Copies the nodes behind `outputs` into a program. Earlier stages compute `given`."""
        # Nothing reads a recurrent state once it is written, so its write goes with its read.
        read = set(needed_for(outputs.values(), given))
        written = [x for x in updated if isinstance(x, Update) and x.base in read]
        program, arguments = extracted(whole, [*outputs.values(), *written], given)
        places = {i: x.position for i, x in enumerate(arguments) if isinstance(x, Input)}
        bind = {i: self.bind[x] for i, x in places.items() if x in self.bind}
        states = [i for i, x in places.items() if x in self.states]
        return RankStage(program, bind, states, [*outputs])

    def _cut(self, part: Tensor) -> Tensor:
        """Ends a stage at `part`, and gives later stages' argument for the sum of all parts."""
        name = f"sum{len(self._cuts)}"
        self._cuts.append({name: part.node})
        return self._argument(name, spec_of(part))

    def _weight(self, name: str, *shape: int, role: str, is_exact: bool) -> Tensor:
        # The network asks for a "down" weight by the width of this rank's activations.
        inputs = shape[-1] * (self._count if role == "down" else 1)
        return super()._weight(name, *shape[:-1], inputs, role=role, is_exact=is_exact)

    def _adapters(
        self, outputs: Mapping[str, int], inputs: int, role: str, beside: DType
    ) -> Stacks | None:
        inputs *= self._count if role == "down" else 1
        return super()._adapters(outputs, inputs, role, beside)

    def _shards(self, stacks: StoredStacks, role: str) -> StoredStacks:
        """A change is linear in the inputs, so the layer's own all-reduce also sums its parts."""
        shard = RankShard(self._rank, self._count, of_inputs=True)  # That is, the last axis.
        if role == "up":
            return stacks._replace(b={name: shard.of(x) for name, x in stacks.b.items()})
        return stacks._replace(a=shard.of(stacks.a)) if role == "down" else stacks

    def _declare(self, weight: StoredWeight, role: str, format: Format | None) -> Tensor:
        """Declares only this rank's shard of an "up" or "down" weight."""
        if role not in SHARDED_ROLES or self._count == 1:
            return super()._declare(weight, role, format)
        shard = RankShard(self._rank, self._count, role == "down")
        whole = self._quantized_weight(weight, format)
        if whole is weight:
            # A damaged tensor is reported with its stored shape, and not with its shard's.
            weight.decode({name: placeholder(x.shape, x.dtype) for name, x in weight.parts.items()})
        elif format and not self._can_quantize_shard_alone(weight, shard, format):
            # The whole matrix is quantized and then sliced. Repacking keeps only the slice.
            matrix, axis = self._bind_and_decode(whole), shard.axis(weight)
            after = [slice(None)] * (-1 - axis)
            pieces = [matrix[..., x.start : x.stop, *after] for x in shard.ranges(weight)]
            return concat(pieces, axis)
        return super()._declare(shard.of(weight), role, format)

    def _can_quantize_shard_alone(
        self, weight: StoredWeight, shard: RankShard, format: Format
    ) -> bool:
        """Whether no scale spans ranks, so that quantizing a shard gives a shard of each array."""
        axis, dtype = shard.axis(weight), weight.parts["values"].dtype
        size = math.gcd(*map(len, shard.ranges(weight)))
        refusal = shard.refusal(weight, f"groups in {format.name}")
        try:
            held, counts = self._encoded(format, resized(weight.shape, axis, size), dtype)
        except Error:
            raise refusal from None
        if held[axis] != size:
            raise refusal
        _, totals = self._encoded(format, weight.shape, dtype)
        return [x * weight.shape[axis] // size for x in counts] == totals


def _encoded(format: Format, shape: Shape, dtype: DType) -> tuple[Shape, list[int]]:
    """A matrix's shape once it is padded to whole groups, and the size of each of its arrays."""
    parts = format.encode(placeholder(shape, dtype).mT)
    return format.decode(parts).mT.shape, [math.prod(x.shape) for x in parts]
