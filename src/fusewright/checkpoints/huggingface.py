"""A folder with config.json, and weights in safetensors or torch's pickles, whole or in shards."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fusewright.checkpoints import quantized, tensor_files
from fusewright.checkpoints.checkpoint import Checkpoint, Shape, Stored, Weight, read_json, rows
from fusewright.checkpoints.config import Settings
from fusewright.errors import Error

WHOLE = ("model.safetensors", "pytorch_model.bin")
_BESIDE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

# Experts are asked for as stacks, `mlp.experts.gate_proj` and so on. They may lie one by one...
_EACH_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}
# ...or in stacks where gate and up share a tensor.
_STACKS = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
_ROUTERS = (
    "mlp.gate",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)


class Folder(Checkpoint):
    def __init__(self, path: Path):
        self.path, values = path, read_json(path / "config.json")
        self.config, self._method = Settings(values, path / "config.json"), None
        beside = next((name for name in _BESIDE if (path / name).exists()), None)
        if values.get("quantization_config") is not None:
            self._method = quantized.method_of(self.config.section("quantization_config"))
        elif beside:
            values[beside] = read_json(path / beside)  # So that it counts toward the identity.
            self._method = quantized.method_of(
                Settings(values[beside], path / beside), _BESIDE[beside]
            )
        self.files = self._find_files()

    def _find_files(self) -> list[Path]:
        for name in WHOLE:
            if (self.path / name).is_file():
                return [self.path / name]
            if (index := self.path / f"{name}.index.json").exists():
                homes = Settings(read_json(index), index).section("weight_map").values
                shards = {
                    self.path / Path(str(home)).name: tensor for tensor, home in homes.items()
                }
                for shard, tensor in shards.items():
                    if not shard.is_file():
                        raise Error(
                            f"{shard} is missing, and {index.name} puts the tensor {tensor} there"
                        )
                return sorted(shards)
        # Quantizers once named their one file after its settings.
        if len(others := list(self.path.glob("*.safetensors"))) == 1 and self._method:
            return others
        raise Error(
            f"{self.path} has no {' or '.join(WHOLE)}", hint="save the model's weights there"
        )

    @cached_property
    def _tensors(self) -> tensor_files.Tensors:
        readers = (
            tensor_files.in_safetensors if x.suffix == ".safetensors" else tensor_files.in_pickle
            for x in self.files
        )
        return {
            name: x
            for read, file in zip(readers, self.files, strict=True)
            for name, x in read(file).items()
        }

    def lacks(self, name: str) -> Error:
        where = self.files[0] if len(self.files) == 1 else f"every shard in {self.path}"
        return Error(f"{where} lacks the tensor {name}, which config.json calls for")

    def _find(self, name: str, required: bool = True) -> Stored | None:
        found = self._tensors.get(name, self.lacks(name) if required else None)
        if isinstance(found, Error):
            raise found
        return found

    def weight(self, name: str, shape: Shape) -> Weight:
        if found := re.fullmatch(r"(.*\.)mlp\.experts\.(\w+)_proj\.weight", name):
            return self._experts(found[1], found[2], shape)
        if name.endswith("mlp.gate.weight"):
            names = (name.replace("mlp.gate", router) for router in _ROUTERS)
            name = next(filter(self._holds, names), name)
        if self._method and name not in self._tensors and self._holds(name):
            prefix = name.removesuffix("weight")
            return self._method.weight(
                lambda part, required: self._find(prefix + part, required), shape
            )
        stored = self._find(name)
        assert stored
        return Weight({"values": stored}, shape)

    def _holds(self, name: str) -> bool:
        packed = self._method and name.endswith(".weight") and self._method.format.fields
        return name in self._tensors or any(
            name.removesuffix("weight") + x in self._tensors for x in packed or ()
        )

    def _experts(self, layer: str, role: str, shape: Shape) -> Weight:
        count, outputs, inputs = shape
        for both, down in _STACKS:
            if layer + down in self._tensors or layer + both in self._tensors:
                if role == "down":
                    return self.weight(layer + down, shape)
                whole = self.weight(layer + both, (count, 2 * outputs, inputs))
                return replace(whole, view=rows(outputs * (role == "up"), outputs))
        pattern = f"{layer}block_sparse_moe.experts.{{}}.{_EACH_EXPERT[role]}.weight"
        if self._holds((other := f"{layer}mlp.experts.{{}}.{role}_proj.weight").format(0)):
            pattern = other
        return _stacked([self.weight(pattern.format(i), shape[1:]) for i in range(count)])


def _stacked(weights: list[Weight]) -> Weight:
    first = weights[0]

    def kinds(weight: Weight) -> object:
        return weight.options, {name: (x.shape, x.dtype) for name, x in weight.parts.items()}

    def stack(name: str, like: Stored) -> Stored:
        arrays = [weight.parts[name] for weight in weights]
        return replace(
            like,
            shape=(len(arrays), *like.shape),
            read=lambda: np.stack([*map(np.asarray, arrays)]),
        )

    if odd := next((x for x in weights if kinds(x) != kinds(first)), None):
        raise odd.mismatch(", stored like the first expert")
    parts = {name: stack(name, like) for name, like in first.parts.items()}
    return replace(first, parts=parts, shape=(len(weights), *first.shape))
