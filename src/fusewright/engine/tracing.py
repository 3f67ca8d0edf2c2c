"""Traces a network's forward pass into a program, whose weights are arguments to be bound.

The program is `(inputs, states and weights...) -> (logits, their arg-max, updated states...)`.
`forward.py` lists the inputs. A state or a weight becomes an argument when the network first asks
for it. A quantized weight becomes one argument for each of its arrays, and its format's `decode` is
traced as part of the program, to be fused into the matmul.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint, Shape, StoredArray, StoredWeight
from fusewright.checkpoints.lookup import Lookup
from fusewright.checkpoints.lora import HEAD, Loras, StoredStacks
from fusewright.eager.quantize import OutOfRange, peak, quantize
from fusewright.engine.weight_stats import CheckpointStats
from fusewright.errors import Error
from fusewright.formats import mlc
from fusewright.formats.define import Format, format_named
from fusewright.formats.mixes import Mix, Outline, Quantization
from fusewright.ir import dtypes
from fusewright.ir.dtypes import F16, F32, I32, Array, DType
from fusewright.ir.graph import Input, Node, Program
from fusewright.ir.index import LARGEST_SIZE
from fusewright.ir.signature import Parameter
from fusewright.models.context import ForwardContext, Ranks
from fusewright.models.decoder import Decoder
from fusewright.models.lora import MAX_WRITTEN_OUT, Stacks
from fusewright.models.multi_token import MultiTokenHead
from fusewright.models.network import Network
from fusewright.models.quantized_cache import CACHE_FORMATS
from fusewright.models.ranges import Ranges
from fusewright.models.state import TOKENS, States
from fusewright.models.uses import Uses
from fusewright.tensor.core import Tensor
from fusewright.tensor.indexing import Trusted
from fusewright.tensor.nodes import traced
from fusewright.tensor.pointwise import where
from fusewright.tensor.templates import Template
from fusewright.tensor.trace import Spec, dim, spec, spec_of

END_ROLES = "embedding", "head"
MAX_FLOAT16 = 65504
EIGHT_BITS = format_named("Q8_0")
_AS_IT_IS = "leave `quantization` out to run it as it is"


class ModelTracer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: Quantization | None,
        loras: Loras | None = None,
        kv_cache: str | None = None,
    ):
        self._checkpoint, self._quantization = checkpoint, quantization
        self._loras, self._adapted = loras or Loras(), set[str]()
        self._stored, self._ranks = Lookup(checkpoint, self._loras.each), Ranks()
        self._ends: dict[str, StoredWeight] = {}
        self._cache_format = CACHE_FORMATS[kv_cache] if kv_cache else None
        self._parameters: list[Parameter] = []
        self._decoded: dict[tuple[str, ...], Tensor] = {}
        self._templates: dict[object, Template] = {}
        self._stats, self._prefers_fp16 = CheckpointStats(self._stored, self._loras), False
        self._embedding: StoredWeight | None = None
        self.bind: dict[int, StoredArray] = {}
        """By position, the checkpoint's array for each argument that is a weight."""
        self.states: list[int] = []
        """The positions of the arguments that are states, which are donated."""
        self.cuts: list[Node] = []
        """The residual stream after each branch."""
        self.uses = Uses()
        # A matrix's arrays are repacked soon after each other, so it is quantized once.
        self._quantized = lru_cache(4)(_quantize)

    def trace(
        self, network: Network, prefers_fp16: bool, is_long: bool = False, has_head: bool = False
    ) -> Program:
        sizes = {"tokens": TOKENS, "positions": TOKENS}
        sizes |= {name: dim(name, min=1) for name in ("wanted", "sampled")}
        given, positions, wanted, sampled = (
            self._argument(name, spec([size], I32)) for name, size in sizes.items()
        )
        ids = where(given < 0, sampled[Trusted(-1 - given)], given)
        checkpoint, self._prefers_fp16 = self._checkpoint, prefers_fp16
        self._outline = outline_of(network)
        states = States(self._argument, self._state, positions)
        ctx = ForwardContext(
            *(ids, positions, wanted, states),
            *(self._stored, self._weight, self._adapters, Ranges(self._stats)),
            cache_format=self._cache_format,
            is_narrow=self._is_narrow(network.hidden_size),
            prefers_fp16=prefers_fp16,
            is_long=is_long,
            ranks=self._ranks,
            has_head=has_head,
            uses=self.uses,
        )
        logits = traced(network, ctx)
        _require_logits(network, logits, wanted)
        self.cuts = [x.node for x in ctx.residuals]
        if not isinstance(network, MultiTokenHead):  # It reads only a few of the tensors.
            self._checkpoint.finish()
        for lora in self._loras.each:
            lora.require_applied(self._adapted, self._ends)
        best = logits[:, : checkpoint.active_vocabulary].argmax(axis=-1)
        results = tuple(x.node for x in (logits, best, *states.updated))
        return Program(type(network).__name__, tuple(self._parameters), results, True)

    def _is_narrow(self, width: int) -> bool:
        if not (format := self._quantization):
            return self._checkpoint.is_narrow
        if isinstance(format, Mix):
            return True
        decoded = format.decode(format.encode(placeholder((width, width), F32)))
        return not format.has_own_type or dtypes.is_half(decoded.dtype)

    def _argument(self, name: str, described: Spec) -> Tensor:
        position = len(self._parameters)
        self._parameters.append(Parameter(name, *described))
        return Tensor(Input(shape=described.shape, dtype=described.dtype, position=position))

    def _state(self, name: str, described: Spec) -> Tensor:
        self.states.append(len(self._parameters))
        return self._argument(name, described)

    def _weight(self, name: str, *shape: int, role: str, is_exact: bool) -> Tensor:
        weight = self._stored.weight(name, shape)
        if role in END_ROLES:  # Many files hold a tied matrix twice.
            self._ends[f"{HEAD}.weight" if role == "head" else name] = weight
            self._embedding = self._embedding or weight
            weight = self._embedding if weight.equals(self._embedding) else weight
        format = None if is_exact else self._target_format(weight, role)
        if (key := tuple(stored.name for stored in weight.parts.values())) not in self._decoded:
            self._decoded[key] = self._declare(weight, role, format)
        tensor = weight.view(self._decoded[key])
        is_multiplied = role != "embedding" and not is_exact
        return tensor.astype(F16) if is_multiplied and self._is_float16(weight, format) else tensor

    def _adapters(
        self, outputs: Mapping[str, int], inputs: int, role: str, beside: DType
    ) -> Stacks | None:
        names = {HEAD if role == "head" else x: x for x in outputs}
        sizes = {x: outputs[names[x]] for x in names}
        if not (ranks := self._loras.ranks(sizes, inputs)):
            return None
        self._adapted.update(ranks)
        is_written_out = not self._prefers_fp16 and max(ranks.values()) <= MAX_WRITTEN_OUT
        dtype = F16 if dtypes.is_half(beside) else F32  # It halves what a step reads.
        stacks = self._loras.stacks(sizes, inputs, dtype)
        (a, gains, b), bound = self._shards(stacks, role), self._bind_and_decode
        each = {names[x]: (self._in_blocks if is_written_out else bound)(y) for x, y in b.items()}
        return Stacks(bound(a), bound(gains), each, is_written_out)

    def _in_blocks(self, b: StoredWeight) -> Tensor:
        """Only a matmul's weight is repacked, so this keeps together what an epilogue reads."""
        stored, (adapters, rank, outputs) = b.parts["values"], b.shape
        width = math.gcd(outputs, 32)
        shape = adapters, outputs // width, rank, width

        def read() -> Array:
            return np.asarray(stored).reshape(adapters, rank, -1, width).swapaxes(1, 2).copy()

        blocks = StoredWeight({"values": replace(stored, shape=shape, read=read)}, shape)
        return self._bind_and_decode(blocks).swapaxes(1, 2).reshape(b.shape)

    def _shards(self, stacks: StoredStacks, role: str) -> StoredStacks:
        return stacks

    def _is_float16(self, weight: StoredWeight, target: Format | None) -> bool:
        """A block format names no type for a matmul, so it is float16, which tensor cores take.

        On a target that multiplies in float16, a stored weight that overflows it stays float32.
        """
        format = weight.format or target
        if not format or format.has_own_type:
            return False
        is_stored = self._prefers_fp16 and weight.format is not None
        return not is_stored or self._stats.peak(weight) <= MAX_FLOAT16

    def _target_format(self, weight: StoredWeight, role: str) -> Format | None:
        """The format that the user's `quantization` gives this weight, if it applies to it."""
        if self._quantization is None or len(weight.shape) < 2:
            return None
        if isinstance(chosen := self._quantization, Mix):
            name = next(iter(weight.parts.values())).name
            return chosen.format_for(name, weight.shape[-1], role in END_ROLES, self._outline)
        if role in END_ROLES and not weight.format:
            return _format_for_ends(chosen, weight.shape[-1])
        return chosen

    def _declare(self, weight: StoredWeight, role: str, format: Format | None) -> Tensor:
        """Adds a weight's arrays to the arguments, and gives the tensor that they hold."""
        return self._bind_and_decode(self._quantized_weight(weight, format))

    def _quantized_weight(self, weight: StoredWeight, format: Format | None) -> StoredWeight:
        """The weight in its target format. Its arrays are computed when they are first read."""
        first = next(iter(weight.parts.values()))
        is_plain = first.shape == weight.shape and dtypes.is_float(first.dtype)
        if weight.format is None and not is_plain:
            raise weight.mismatch(" of floats")
        if format is None or (weight.format and weight.format.name == format.name):
            return weight
        if weight.format:
            hint = f"{_AS_IT_IS}, or load a float checkpoint"
            raise first.error(f"is {weight.format.name} already", hint)
        source = placeholder(first.shape, first.dtype)

        def part(number: int) -> Array:
            return self._quantized(first, format)[number]

        parts = (
            replace(first, shape=x.shape, dtype=x.dtype, read=partial(part, i), members=())
            for i, x in enumerate(format.encode(source.mT))
        )
        named = dict(zip(format.arrays, parts, strict=False))
        return StoredWeight(named, weight.shape, format, padding=LARGEST_SIZE)

    def _bind_and_decode(self, weight: StoredWeight) -> Tensor:
        parts = {}
        for name, stored in weight.parts.items():
            self.bind[len(self._parameters)] = stored
            parts[name] = self._argument(f"{stored.name}:{name}", spec_of(stored))
        if not (weight.format and weight.format.values_per_block) or weight.options:
            return weight.decode(parts)

        def decode(*arrays: Tensor) -> Tensor:
            return weight.decode(dict(zip(parts, arrays, strict=True)))

        kind = weight.format, weight.shape, weight.padding, *map(spec_of, parts.values())
        if kind not in self._templates:
            self._templates[kind] = Template("dequantize", decode, [*parts.values()])
        return self._templates[kind](*parts.values())


def outline_of(network: Network) -> Outline:
    def count(*names: str) -> int:
        stated = (network.config.values.get(x) for x in names)
        return next((x for x in stated if type(x) is int and x > 0), 0)

    heads = count("num_attention_heads", "n_head") or 1
    experts = count("num_local_experts", "num_experts", "n_routed_experts")
    layers = len(network.layers) if isinstance(network, Decoder) else 0
    layers = layers or count("num_hidden_layers", "n_layer")
    return Outline(layers, experts, heads // (count("num_key_value_heads") or heads))


def _require_logits(network: Network, logits: object, wanted: Tensor) -> None:
    described = spec((*wanted.shape, network.vocabulary), F32)
    if not isinstance(logits, Tensor) or spec_of(logits) != described:
        shape = list(described.shape)
        problem = f"must return float32 logits of the shape {shape}, but gave {logits!r}"
        hint = "apply the head to `ctx.select_for_logits(x)`"
        raise Error(f"{type(network).__name__} {problem}", hint=hint)


def _format_for_ends(format: Format, width: int) -> Format | None:
    """The format of the embedding and the head, which get at least 8 bits for a weight.

    A head's rows often share a large part, which softmax cancels but which takes up the range of a
    group's codes. Four bits then lose the differences between rows, which are the predictions.
    """
    if format.name == mlc.FLOAT_ENDS:
        return None
    parts = format.encode(placeholder((width, width), F32))
    stored = sum(math.prod(x.shape) * x.dtype.itemsize for x in parts)
    return format if stored >= math.prod(format.decode(parts).shape) else EIGHT_BITS


def _quantize(matrix: StoredArray, format: Format) -> tuple[Array, ...]:
    values = np.asarray(matrix).swapaxes(-1, -2)
    try:
        # Matmuls take blocks as float16, though their scales reach further.
        if format.values_per_block and MAX_FLOAT16 < (found := peak(values)) < math.inf:
            raise matrix.error(
                f"holds {found:.3g}, which is too large for {format.name}", _AS_IT_IS
            )
        return quantize(values, format)
    except OutOfRange as error:
        hint = _AS_IT_IS if format is EIGHT_BITS else error.advice
        raise matrix.error(f"cannot be quantized: {error.problem}", hint) from None


def placeholder(shape: Shape, dtype: DType) -> Tensor:
    """A tensor with no values, for finding the shapes that tensor code makes."""
    return Tensor(Input(shape=spec(shape, dtype).shape, dtype=dtype, position=0))
