"""A Hugging Face model's weights, under GGUF's names and in its layouts."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fusewright.checkpoints.checkpoint import StoredArray, StoredWeight, regrouped
from fusewright.checkpoints.gguf_dialect import DIALECTS, TENSORS, GgufForm, gguf_names
from fusewright.ir.dtypes import F32, Array, is_half
from fusewright.writers.source import Inventory

_FIRST_STACK = ", from 0"
_IN_FLOAT32 = re.compile(
    r"(_norm|ffn_gate_inp(_shexp)?|ssm_conv1d|shortconv\.conv|indexer\.proj|_ape|_tid2eid)\.weight$"
    r"|\bhc_|output_hc_|(?<!\.weight)$"
)


def is_float32(name: str, shape: Sequence[int]) -> bool:
    """Whether llama.cpp wants a tensor in floats, as all but the operands of large matmuls."""
    return max(shape[:-1], default=1) == 1 or bool(_IN_FLOAT32.search(name))


def converted(inventory: Inventory, form: GgufForm, head_size: int) -> dict[str, StoredArray]:
    """Each weight that the network asks for is written alone if GGUF has a name for it, and
    otherwise as part of the module that holds it. So the source's own joins do not matter.
    """
    dialect = DIALECTS[form.architecture][1]
    table, changes = TENSORS | dict(dialect.tensors) | dict(form.tensors), dict(form.changes)
    if dialect.permutes_heads:
        changes[r"\.[qk]_proj\."] = regrouped(-1, 2, head_size // 2, 1)
    asked = {x.removesuffix(_FIRST_STACK): y.weight for x, y in inventory.asked.items()}
    holders: dict[str, list[str]] = {}
    for whole, joint in inventory.joints.items():
        for part in joint.parts:
            holders.setdefault(part, []).append(whole)
    tensors: dict[str, StoredArray] = {}
    for name, weight in asked.items():
        module, _, suffix = name.rpartition(".")
        wholes, pieces, groups = holders.get(module, []), [weight], 1
        chosen = [x for x in wholes if x.rpartition(".")[2] in form.joined]
        if chosen or (wholes and not gguf_names(name, table)):
            parts, groups = inventory.joints[whole := (chosen or wholes)[0]]
            name, pieces = f"{whole}.{suffix}", [asked[f"{x}.{suffix}"] for x in parts]
        if not (own := next(iter(gguf_names(name, table)), None)):
            is_mixed = ", from " in name
            problem = "has another type than other experts" if is_mixed else "has no name in GGUF"
            raise weight.parts["values"].error(problem)
        steps = [change for pattern, change in changes.items() if re.search(pattern, name)]
        tensors[own] = tensors.get(own) or _tensor(own, pieces, groups, steps)
    return _with_head(tensors, inventory, form)


def _tensor(
    name: str, pieces: list[StoredWeight], groups: int, steps: list[Callable[[Array], Array]]
) -> StoredArray:
    def made(get: Callable[[StoredArray], Any]) -> Array:
        each: list[Any] = [x.view(get(x.parts["values"])) for x in pieces]
        whole = each[0]
        if len(each) > 1:
            runs = [x.reshape(groups, -1, *x.shape[1:]) for x in each]
            whole = np.concatenate(runs, axis=1).reshape(-1, *whole.shape[1:])
        whole = whole[..., 0] if name.endswith(".bias") and whole.ndim > 1 else whole
        return np.asarray(reduce(lambda x, step: step(x), steps, whole))

    # A matrix is only moved about, so one whose entries take no bytes shows the shape for free.
    shape = made(lambda x: np.zeros(x.shape, F32 if len(x.shape) == 1 else np.dtype([]))).shape
    first = pieces[0].parts["values"]
    is_uniform = len({x.parts["values"].dtype for x in pieces}) == 1
    is_kept = is_uniform and is_half(first.dtype) and not is_float32(name, shape)
    dtype = first.dtype if is_kept else F32
    read = partial(made, lambda x: np.asarray(x).astype(dtype, copy=False))
    return StoredArray(first.file, name, shape, dtype, read)


def _with_head(
    tensors: dict[str, StoredArray], inventory: Inventory, form: GgufForm
) -> dict[str, StoredArray]:
    """A head that equals the embedding is left out, wherever llama.cpp allows that."""
    embedding, *_ = (x.weight for x in inventory.asked.values() if x.role == "embedding")
    if all(x.weight.equals(embedding) for x in inventory.asked.values() if x.role == "head"):
        tensors.pop(head := "output.weight", None)
        if form.needs_head:
            tensors[head] = replace(tensors["token_embd.weight"], name=head)
    return tensors
