"""A folder with config.json, and weights in safetensors or torch's pickles, whole or in shards."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from pathlib import Path

from fusewright.checkpoints import quantized, tensor_files
from fusewright.checkpoints.checkpoint import (
    Checkpoint,
    Shape,
    Stored,
    Weight,
    section,
    stacked,
)
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import read_json, shard_in
from fusewright.concurrency import cached_property
from fusewright.errors import Error, SourceWarning

WHOLE = ("model.safetensors", "pytorch_model.bin")
_BESIDE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

# Experts are asked for as stacks, `mlp.experts.gate_proj` and so on. They may lie one by one...
_EACH_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}
# ...or in stacks where gate and up share a tensor.
_STACKS = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
_ROUTERS = (
    "mlp.gate",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
_IDLE = re.compile(
    r"(inv_freq|attention\.(masked_)?bias|weight_shape|^(lm_head|embed_out)\.weight)$"
)
"""Buffers that older versions of transformers saved, and copies of a tied head."""


class Folder(Checkpoint):
    def __init__(self, path: Path):
        self.path, values = path, read_json(path / "config.json")
        self.config, self._method = Settings(values, path / "config.json"), None
        beside = next((name for name in _BESIDE if (path / name).exists()), None)
        if values.get("quantization_config") is not None:
            self._method = quantized.method_of(self.config.section("quantization_config"))
        elif beside:
            values[beside] = read_json(path / beside)  # So that it counts toward the identity.
            settings = Settings(values[beside], path / beside)
            self._method = quantized.method_of(settings, _BESIDE[beside])
        self.files = self._find_files()
        self._read: set[str] = set()

    @property
    def is_quantized(self) -> bool:
        return self._method is not None

    def _find_files(self) -> list[Path]:
        for name in WHOLE:
            if (self.path / name).is_file():
                return [self.path / name]
            if (index := self.path / f"{name}.index.json").exists():
                homes = Settings(read_json(index), index).section("weight_map").values
                each = {str(home): tensor for tensor, home in homes.items()}
                shards = {shard_in(index, homes[tensor], tensor) for tensor in each.values()}
                if not shards:
                    raise Error(f"{index} has no weight_map")
                return sorted(shards)
        # Quantizers once named their one file after its settings.
        if len(others := list(self.path.glob("*.safetensors"))) == 1 and self._method:
            return others
        hint = "save the model's weights there"
        raise Error(f"{self.path} has no {' or '.join(WHOLE)}", hint=hint)

    @cached_property
    def _tensors(self) -> tensor_files.Tensors:
        return {name: x for file in self.files for name, x in tensor_files.read(file).items()}

    def lacks(self, name: str) -> Error:
        where = self.files[0] if len(self.files) == 1 else f"every shard in {self.path}"
        return Error(f"{where} lacks the tensor {name}, which config.json calls for")

    def _find(self, name: str, required: bool = True) -> Stored | None:
        found = self._tensors.get(name, self.lacks(name) if required else None)
        if isinstance(found, Error):
            raise found
        self._read.add(name)
        return found

    def finish(self) -> None:
        unread = [x for x in self._tensors if x not in self._read and not _IDLE.search(x)]
        if self._method:  # AutoGPTQ once gave every matrix a bias of zeros.
            unread = [x for x in unread if not x.endswith(".bias")]
        if unread:
            more = f" and {len(unread) - 1} more" * (len(unread) > 1)
            problem = f"{self.path} has the tensor {unread[0][:200]}{more}"
            problem += ", which config.json has no use for"
            warnings.warn(SourceWarning(problem, hint="check that they match"), stacklevel=1)

    def weight(self, name: str, shape: Shape) -> Weight:
        if found := re.fullmatch(r"(.*\.)mlp\.experts\.(\w+)_proj\.weight", name):
            return self._experts(found[1], found[2], shape)
        if name.endswith("mlp.gate.weight"):
            names = (name.replace("mlp.gate", router) for router in _ROUTERS)
            name = next(filter(self.holds, names), name)
        if name == "embed_out.weight" and self.holds("lm_head.weight"):
            name = "lm_head.weight"
        if self._method and name not in self._tensors and self.holds(name):
            prefix = name.removesuffix("weight")
            return self._method.weight(lambda x, required: self._find(prefix + x, required), shape)
        stored = self._find(name)
        assert stored
        return Weight({"values": stored}, shape)

    def holds(self, name: str) -> bool:
        packed = self._method and name.endswith(".weight") and self._method.format.fields
        parts = (name.removesuffix("weight") + x for x in packed or ())
        return any(x in self._tensors for x in (name, *parts))

    def _experts(self, layer: str, role: str, shape: Shape) -> Weight:
        count, outputs, inputs = shape
        for both, down in _STACKS:
            if layer + down in self._tensors or layer + both in self._tensors:
                if role == "down":
                    return self.weight(layer + down, shape)
                whole = self.weight(layer + both, (count, 2 * outputs, inputs))
                return section(whole, [outputs, outputs], role == "up")
        pattern = f"{layer}block_sparse_moe.experts.{{}}.{_EACH_EXPERT[role]}.weight"
        if self.holds((other := f"{layer}mlp.experts.{{}}.{role}_proj.weight").format(0)):
            pattern = other
        return _stacked([self.weight(pattern.format(i), shape[1:]) for i in range(count)])


def _stacked(weights: list[Weight]) -> Weight:
    first = weights[0]

    def kinds(weight: Weight) -> object:
        return weight.options, {name: (x.shape, x.dtype) for name, x in weight.parts.items()}

    if odd := next((x for x in weights if kinds(x) != kinds(first)), None):
        raise odd.mismatch(", stored like the first expert")
    parts = {name: stacked([weight.parts[name] for weight in weights]) for name in first.parts}
    return replace(first, parts=parts, shape=(len(weights), *first.shape))
