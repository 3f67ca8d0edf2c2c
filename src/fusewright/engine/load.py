"""`load_model`: a checkpoint compiled whole or split over ranks, or a built folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fusewright.backends.targets import backend_for
from fusewright.checkpoints import layout
from fusewright.engine import built
from fusewright.engine.model import Model
from fusewright.engine.options import LoadOptions
from fusewright.engine.parallel.load import load_rank
from fusewright.engine.source import ModelSource, Purpose
from fusewright.engine.speculation.loading import (
    DraftOption,
    checked_draft,
    compiled_with,
    opened_with,
)
from fusewright.errors import Error
from fusewright.formats.define import Format
from fusewright.saved import folder
from fusewright.shortage import shortage_reported


def load_model(
    model: str | os.PathLike[str],
    *,
    quantization: str | Format | None = None,
    target: str = "auto",
    max_seq_len: int | None = None,
    threads: int | None = None,
    activations: str | None = None,
    tensor_parallel: bool = False,
    revision: str | None = None,
    invariant: bool = False,
    cache_memory: int | str | None = None,
    kv_cache: str | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    draft: DraftOption = None,
) -> Model:
    """Loads and compiles a language model, or opens a folder that `fusewright build` made.

    `model` is a name on the Hugging Face hub, a folder or a GGUF file.

    - `quantization` is a format to quantize float weights to. None keeps them as they are.
    - `max_seq_len` counts the prompt and its continuation. It defaults to the model's own limit, or
      to 8192 if that is less.
    - `target` and `threads` are as for `fw.compile`.
    - `activations` defaults to "int8" for quantized weights on a CPU, and otherwise to "float".
    - `tensor_parallel` splits the layers over the ranks of `torch.distributed`, as `torchrun`
      starts them. Every rank then makes the same calls, and gets the same results.
    - `revision` is a branch, a tag or a commit of a model on the hub.
    - `invariant` gives a token's logits the same bits in any batch and any prefill chunk. On a CPU
      they always have them.
    - `cache_memory` is the most that the KV cache may take, in bytes or as text such as "2GB".
    - `kv_cache` quantizes the KV cache to "int8", "fp8" or "int4". None keeps it in floats.
    - `adapters` gives names to LoRA adapters in PEFT's layout, each a folder or a name on the hub.
      A call picks one with `adapter=`.
    - `draft` says how speculative decoding guesses: "lookup" in the context, "mtp" with the
      checkpoint's multi-token head, with a smaller model (a name, a path or a `Model`), or "none".
      It defaults to "lookup" where kernels are invariant, since no reply can change there.
    """
    given: dict[str, Any] = {"quantization": quantization, "max_seq_len": max_seq_len}
    given |= {"activations": activations, "revision": revision, "invariant": invariant}
    given |= {"cache_memory": cache_memory, "kv_cache": kv_cache, "adapters": adapters}
    return model_for(None, model, target, threads, tensor_parallel, draft, **given)


def model_for(
    purpose: Purpose,
    model: str | os.PathLike[str],
    target: str = "auto",
    threads: int | None = None,
    tensor_parallel: bool = False,
    draft: DraftOption = None,
    **given: Any,
) -> Model:
    """`load_model` for a caller that knows what it will do with the model."""
    if not isinstance(tensor_parallel, bool):
        hint = "torchrun sets the number of ranks"
        raise Error(
            f"tensor_parallel must be True or False, but got {tensor_parallel!r}", hint=hint
        )
    draft = checked_draft(draft, tensor_parallel)
    with shortage_reported():
        if tensor_parallel:
            share = load_rank(partial(_splittable, purpose, model, **given), target, threads)
            return opened_with(draft, share, LoadOptions(), threads)
        options = LoadOptions.checked(**given)
        if built.is_built(model):
            opened = built.open_model(model, options, target, threads)
            return opened_with(draft, opened, options, threads)
        backend = backend_for(target, threads)
        return compiled_with(draft, ModelSource.of(model, options, purpose), backend, threads)


def files_of(path: Path) -> list[Path]:
    """The files of a checkpoint or a built folder."""
    return [*layout.files_of(path), *folder.files(path)]


def _splittable(purpose: Purpose, model: str | os.PathLike[str], **given: Any) -> ModelSource:
    if built.is_built(model):
        hint = "load the checkpoint that it was built from"
        raise Error(f"{model} was built for one process, and cannot be split", hint=hint)
    return ModelSource.of(model, LoadOptions.checked(**given), purpose)
