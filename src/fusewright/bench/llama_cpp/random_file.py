"""A GGUF file of a published model's shape, with random weights in Q4_0."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from fusewright import progress
from fusewright.bench.llama_cpp.shapes import SHAPES, ModelShape
from fusewright.bench.weights import random_array
from fusewright.checkpoints.checkpoint import Shape
from fusewright.checkpoints.gguf_roles import CONTROL, NORMAL
from fusewright.errors import Error, unknown
from fusewright.ir.dtypes import F16, F32, U8, Array

BLOCK, BLOCK_BYTES, CODE_SPREAD = 32, 18, 4.6


def write(path: Path, like: str) -> None:
    if not (model := SHAPES.get(like.lower())):
        raise unknown("shape", like, SHAPES)
    if path.exists():
        raise Error(f"{path} exists already", hint="time it as it is, or name a new file")
    import gguf

    writer, shapes = gguf.GGUFWriter(path, model.architecture), dict(_shapes(model))
    _add_settings(writer, model)
    _add_vocabulary(writer, model.vocabulary)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if _is_quantized(shape) else "F32"]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, F32, size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for seed, name in enumerate(progress.track(f"Writing {path}", shapes)):
            writer.write_tensor_data(_values(name, shapes[name], seed))
        writer.close()
    except OSError as error:
        path.unlink(missing_ok=True)
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def _is_quantized(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] % BLOCK == 0


def _shapes(model: ModelShape) -> Iterator[tuple[str, Shape]]:
    width = model.keys["embedding_length"]
    for name in "token_embd", *["output"] * (not model.is_tied):
        yield f"{name}.weight", (model.vocabulary, width)
    yield "output_norm.weight", (width,)
    for i, layer in enumerate(model.layers):
        yield from ((f"blk.{i}.{name}", shape) for name, shape in layer.items())


def _values(name: str, shape: Shape, seed: int) -> Array:
    """Norms and taps keep their inputs' size. A state's rate of decay is stored negated."""
    if _is_quantized(shape):
        return _blocks(shape, seed)
    return np.full(
        shape, -0.1 if name.endswith("ssm_a") else 1 / math.sqrt(math.prod(shape[1:])), F32
    )


def _blocks(shape: Shape, seed: int) -> Array:
    """Q4_0 blocks that keep an input's variance. Scales of both signs cancel the codes' mean."""
    blocks = random_array((math.prod(shape) // BLOCK, BLOCK_BYTES), U8, seed)
    scale = 1 / (CODE_SPREAD * math.sqrt(shape[1]))
    blocks.view(F16)[:, 0] = np.where(blocks[:, 0] & 1, scale, -scale)
    return blocks


def _add_settings(writer: Any, model: ModelShape) -> None:
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in {**model.keys, "block_count": len(model.layers)}.items():
        adders[type(value)](f"{model.architecture}.{key}", value)


def _add_vocabulary(writer: Any, size: int) -> None:
    """Adds two special tokens, the 256 bytes, and made-up words."""
    marks = ["<|begin_of_text|>", "<|end_of_text|>"]
    words = ("Ġ" + "".join(x) for n in range(1, 5) for x in product(ascii_lowercase, repeat=n))
    tokens = [*marks, *sorted(ByteLevel.alphabet())]
    tokens += islice(words, size - len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([CONTROL if x in marks else NORMAL for x in tokens])
    writer.add_token_merges(["Ġ a"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
