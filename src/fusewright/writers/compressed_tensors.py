"""Writes a Hugging Face folder in compressed-tensors' `pack-quantized` layout, which vLLM reads."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import Checkpoint, StoredArray
from fusewright.checkpoints.files import read_json
from fusewright.checkpoints.huggingface import RESCALED, HuggingFaceFolder
from fusewright.checkpoints.towers import OTHER_TOWERS
from fusewright.errors import Error, unknown
from fusewright.formats.bits import fields, merged, pack_fields, runs
from fusewright.formats.define import Field, Format, u8
from fusewright.formats.search import Levels, best_scale, emphasis, inverse
from fusewright.ir.dtypes import F32, I32, I64, U8, Array, DType, is_half
from fusewright.tensor.arrange import materialize
from fusewright.tensor.core import Tensor
from fusewright.tensor.pointwise import round_to
from fusewright.writers.casting import block_shape, cast, checked_blocks
from fusewright.writers.safetensors import Entry, Shards
from fusewright.writers.source import Inventory, network_of

KINDS = {"W4A16": 4, "W8A16": 8}
"""The bits of a code, by the name of the scheme."""
GROUPS = 128, 64, 32
_COPIED = """
    generation_config.json tokenizer* special_tokens_map.json added_tokens.json vocab.json
    merges.txt tekken.json chat_template.* additional_chat_templates/*.jinja *processor_config.json
    *.py LICENSE*
""".split()
_TOO_NARROW = re.compile(r"\.in_proj_(a|b|ba)\.weight$")
"""A delta net's gates, which have one output for each head: too few for vLLM's kernels."""
_AS_GGUF = "write a .gguf file"


@cache
def group_format(bits: int, size: int, dtype: DType) -> Format:
    """One group as a block: a positive scale, and its codes in order, counted from the lowest."""
    zero = 1 << bits - 1
    levels = Levels(range(-zero, zero))

    class Group:
        scale = Field((dtype,), (1,))
        codes = u8[size * bits // 8]

        def decode(self) -> Tensor:
            return (merged(fields(self.codes, bits)).astype(F32) - zero) * self.scale.astype(F32)

        @staticmethod
        def encode(values: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
            best = best_scale(values, emphasis(values, importance), levels, is_signed=False)
            scale = materialize(round_to(best, dtype).astype(F32))
            codes = levels.code(values * inverse(scale))
            return scale, pack_fields(runs(codes, 8 // bits), bits, U8)

    layout = {name: vars(Group)[name] for name in ("scale", "codes")}
    return Format(f"W{bits}A16_G{size}", Group, layout, size)


class CompressedTensorsOutput:
    """An `Output` whose path is a folder. Each quantized matrix has its `format`."""

    def __init__(self, source: Checkpoint, kind: str, is_rescaled: bool):
        network = network_of(source)
        if not isinstance(source, HuggingFaceFolder):
            problem = "compressed-tensors is written only from a Hugging Face folder"
            raise Error(f"{source.path} is a GGUF file, and {problem}", hint=_AS_GGUF)
        if kind.upper() not in KINDS:
            raise unknown("compressed-tensors type", kind, KINDS)
        self.checkpoint: Checkpoint = source
        self.kind, self.is_rescaled = kind.upper(), is_rescaled or source.is_rescaled
        inventory = Inventory(source, network)
        self.tensors: Mapping[str, StoredArray] = source.stored_arrays()
        self._linear = {x.name: x for x in self._linear_weights(inventory)}
        if not self._linear:
            raise Error(f"{source.path} has no matrix with a multiple of {GROUPS[-1]} inputs")
        self._uses = {
            x.weight.parts["values"].name: (y, x.role) for y, x in inventory.asked.items()
        }
        """For a stored tensor, its name in transformers' network, and its role."""
        ends = [x.weight for x in inventory.asked.values() if x.role == "head"]
        embedding, *_ = (x.weight for x in inventory.asked.values() if x.role == "embedding")
        self._has_own_head = not all(map(embedding.equals, ends))
        matrices = self._linear.values()
        self._group = next(n for n in GROUPS if all(x.shape[1] % n == 0 for x in matrices))
        dtype = max(matrices, key=lambda x: x.nbytes).dtype
        self._scale_type = dtype if is_half(dtype) else F32
        self.format = group_format(KINDS[self.kind], self._group, self._scale_type)

    def _linear_weights(self, inventory: Inventory) -> Iterator[StoredArray]:
        for weight, role, is_exact in inventory.asked.values():
            if is_exact or role in ("embedding", "head") or len(weight.shape) < 2:
                continue
            stack = weight.parts["values"]
            for stored in (self.tensors[x.name] for x in stack.members or [stack]):
                if len(stored.shape) > 2:
                    problem = "holds several experts, and compressed-tensors needs them one by one"
                    raise stored.error(problem, _AS_GGUF)
                if stored.shape[1] % GROUPS[-1] == 0 and not _TOO_NARROW.search(stored.name):
                    yield stored

    def may_quantize(self, name: str) -> bool:
        return name in self._linear

    def size(self, formats: Mapping[str, Format]) -> int:
        copied = sum(x.stat().st_size for x in self._copied())
        return copied + len(self._config(formats)) + self._shards(formats).size

    def write(
        self, path: Path, formats: Mapping[str, Format], read: Callable[[str], Array]
    ) -> None:
        def arrays() -> Iterator[Array]:
            for name, stored in self.tensors.items():
                if name in formats:
                    yield from self._packed(stored, checked_blocks(stored, self.format, read(name)))
                else:
                    yield cast(stored, read(name), stored.dtype)

        path.mkdir(exist_ok=True)
        self._shards(formats).write(path, arrays())
        (path / "config.json").write_bytes(self._config(formats))
        for file in self._copied():
            (copy := path / file.relative_to(self.checkpoint.path)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

    def _packed(self, stored: StoredArray, blocks: Array) -> Iterator[Array]:
        groups = blocks.reshape(len(blocks), -1, self.format.block_bytes)
        yield np.ascontiguousarray(groups[..., self._scale_type.itemsize :])
        yield np.ascontiguousarray(groups[..., : self._scale_type.itemsize])
        yield np.array(stored.shape, I64)

    def _shards(self, formats: Mapping[str, Format]) -> Shards:
        def entries(name: str, stored: StoredArray) -> dict[str, Entry]:
            if name not in formats:
                return {name: Entry(stored.shape, stored.dtype)}
            if formats[name] is not self.format or not self.may_quantize(name):
                raise stored.error(f"cannot be {formats[name].name} in a {self.kind} model")
            (outputs, _), inputs = block_shape(stored, self.format), stored.shape[1]
            return {
                f"{name}_packed": Entry((outputs, inputs * KINDS[self.kind] // 32), I32),
                f"{name}_scale": Entry((outputs, inputs // self._group), self._scale_type),
                f"{name}_shape": Entry((2,), I64),
            }

        return Shards([entries(*x) for x in self.tensors.items()])

    def _copied(self) -> list[Path]:
        found = (x for pattern in _COPIED for x in self.checkpoint.path.glob(pattern))
        return sorted({x for x in found if x.is_file()})

    def _config(self, formats: Mapping[str, Format]) -> bytes:
        values = read_json(self.checkpoint.path / "config.json")
        values.pop("transformers_weights", None)
        if self._has_own_head and values.get("tie_word_embeddings"):
            values["tie_word_embeddings"] = False  # A merged adapter may change only one of them.
        weights = {"num_bits": KINDS[self.kind], "type": "int", "symmetric": True}
        weights |= {"strategy": "group", "group_size": self._group, "dynamic": False}
        group: dict[str, Any] = {"targets": ["Linear"], "weights": weights}
        values["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"format": "pack-quantized"}},
            "ignore": self._ignored(formats),
        }
        return json.dumps(
            values | ({RESCALED: True} if self.is_rescaled else {}), indent=2
        ).encode()

    def _ignored(self, formats: Mapping[str, Format]) -> list[str]:
        """The modules that may be `Linear` and stay in floats.

        Loaders may rename a module, so it is listed as stored and as transformers calls it. Those
        of a multimodal model have still more names, and are matched by patterns.
        """
        found = ["lm_head", r"re:.*\.lm_head$"]
        for name, stored in self.tensors.items():
            usual, role = self._uses.get(name, (name, ""))
            if len(stored.shape) != 2 or name in formats or role == "embedding":
                continue
            module = name.removesuffix(".weight")
            if tower := OTHER_TOWERS.match(name):
                found.append(rf"re:(.*\.)?{tower[2]}\..*")
            elif "language_model." in name and "lm_head" not in name:
                inner = module.rpartition("model.")[2]
                found.append(rf"re:.*language_model\.(model\.)?{re.escape(inner)}$")
            else:
                found += [module, usual.removesuffix(".weight")]
        return [*dict.fromkeys(found)]
