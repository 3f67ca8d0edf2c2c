"""A PEFT adapter. One that lies beside a model's weights is merged, as in transformers."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fusewright.checkpoints import tensor_files
from fusewright.checkpoints.checkpoint import Shape, StoredArray
from fusewright.checkpoints.config import Settings
from fusewright.checkpoints.files import read_json
from fusewright.checkpoints.tensor_files import Tensors
from fusewright.checkpoints.towers import OTHER_TOWERS, placed_names, plain_name
from fusewright.errors import Error
from fusewright.ir.dtypes import F32, Array, is_float

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_HINT = "merge the adapter with PEFT's merge_and_unload, or move it out of the folder"
_REFUSED = (
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_INITIALIZATIONS = ["true", "false", "gaussian", "eva", "orthogonal"]
"""Other initializations, such as PiSSA, also change the base weights, and are refused."""
_HEAD = re.compile(r"^(lm_head|embed_out)(?=\.)")
"""GPT-NeoX's head has either name, by the version of transformers."""
_FACTOR = re.compile(
    r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB])|magnitude_vector(?:\.weight)?)"
)

Factors: TypeAlias = dict[str, StoredArray]
"""One module's "A" and "B", and DoRA's "lengths"."""


class Adapter:
    """LoRA, with rsLoRA's scale, DoRA's magnitudes, and any tensors that were saved whole."""

    def __init__(self, folder: Path, hint: str = _HINT):
        self.config = config = Settings(read_json(folder / CONFIG), folder / CONFIG)
        config.choice("peft_type", ["lora"])
        config.choice("init_lora_weights", _INITIALIZATIONS, "true")
        if name := next(filter(config.values.get, _REFUSED), None):
            raise config.error(name, "is not supported", hint)
        if not (file := next((folder / x for x in WEIGHTS if (folder / x).exists()), None)):
            problem = f"{folder} has {CONFIG}, but no {WEIGHTS[0]}"
            raise Error(problem, hint=f"add that file, or remove {CONFIG}")
        self.file = file

    def tensors(self, head: str) -> tuple[dict[str, Factors], dict[str, StoredArray]]:
        """The factors of each module, and the tensors that were saved whole."""
        modules: dict[str, Factors] = {}
        whole = {}
        for name, stored in tensor_files.read(self.file).items():
            if isinstance(stored, Error):
                raise stored
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if OTHER_TOWERS.match(name := _HEAD.sub(head, name)):
                continue
            if found := _FACTOR.fullmatch(name):
                modules.setdefault(found[1], {})[found[2] or found[3] or "lengths"] = stored
            else:
                whole[name] = stored
        return modules, whole

    def applied(self, base: Tensors) -> Tensors:
        """The tensors that the adapter changes. Each is merged when it is read."""
        modules, whole = self.tensors("embed_out" if "embed_out.weight" in base else "lm_head")
        if odd := next((x for name, x in whole.items() if name not in base), None):
            raise odd.error("is no part of LoRA, and replaces none of the model's", _HINT)
        changed: Tensors = {**whole}
        for module, factors in modules.items():
            names = f"{module}.weight", *placed_names(plain_name(f"{module}.weight"))
            name = next((x for x in names if x in base), names[0])
            w = changed.get(name, base.get(name))
            if not (isinstance(w, StoredArray) and len(w.shape) == 2 and is_float(w.dtype)):
                problem = "which the model does not hold as a matrix of floats"
                raise Error(f"{self.file} adapts {name[:200]}, {problem}", hint=_HINT)
            changed[name] = self._merged(module, w, factors)
        return changed

    def rank(self, factors: Factors, outputs: int, inputs: int, matrix: str) -> int:
        """Checks that the factors fit a matrix. Their own rank counts, and not the settings'."""
        rank = (*factors["A"].shape, 1)[0] or 1 if "A" in factors else 1
        expected: dict[str, Shape] = {"A": (rank, inputs), "B": (outputs, rank)}
        if self.config.flag("use_dora"):
            expected["lengths"] = (outputs,)
        if {role: x.shape for role, x in factors.items()} != expected:
            held = ", ".join(map(str, factors.values()))
            raise Error(f"{self.file}: {held}, but {CONFIG} and {matrix} call for {expected}")
        return rank

    def scale(self, module: str, rank: int) -> float:
        alphas, alpha = self.config.section("alpha_pattern"), self.config.number("lora_alpha", 8)
        for key in alphas.values:
            if self.config.pattern("alpha_pattern", rf"(.*\.)?({key})").fullmatch(module):
                alpha = alphas.number(key)
                break
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)

    def _merged(self, module: str, matrix: StoredArray, factors: Factors) -> StoredArray:
        """`W + scale * B @ A`. DoRA then scales each row to the length that it has learned."""
        # An embedding's factors make the transpose of its table, as do those of GPT-2's layers.
        is_transposed = any("lora_embedding" in x.name for x in factors.values())
        is_transposed |= self.config.flag("fan_in_fan_out") and module != "lm_head"
        outputs, inputs = matrix.shape[:: -1 if is_transposed else 1]
        scale = self.scale(module, self.rank(factors, outputs, inputs, str(matrix)))

        def read() -> Array:
            values = {role: np.asarray(x).astype(F32) for role, x in factors.items()}
            whole, change = np.asarray(matrix).astype(F32), scale * values["B"] @ values["A"]
            rows = whole.T if is_transposed else whole
            rows += change
            if "lengths" in values:
                rows *= (values["lengths"] / np.linalg.norm(rows, axis=1))[:, None]
            return whole

        return replace(matrix, name=f"{module}.weight with its adapter", read=read)
