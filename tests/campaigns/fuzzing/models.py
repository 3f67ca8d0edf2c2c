"""Checkpoints, changed and then read as far as loading goes before it compiles."""

import ast
from functools import cache, partial
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright.engine import text
from fusewright.engine.chat.prompts import Chat
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.engine.tracing import ModelTracer
from tests.campaigns.fuzzing import tiny
from tests.campaigns.fuzzing.mutations import changed_bytes, changed_tree, rounds
from tests.support.engines import text_pieces, until_stop


@cache
def words_in(*patterns):
    """The names that these modules of the product spell out."""
    paths = sorted(x for pattern in patterns for x in Path(fw.__file__).parent.glob(pattern))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    found = {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    return sorted(x for x in found if x and " " not in x)


def converse(checkpoint):
    tokenizer = checkpoint.tokenizer
    sorted(checkpoint.end_tokens)
    text_pieces(tokenizer, text.encoded(tokenizer, "hello é\t<s>"), range(250, 262))
    if checkpoint.template:
        chat = Chat(checkpoint.template, tokenizer)
        chat.prompt([{"role": "user", "content": "hello </s>"}])
        until_stop(chat.stops, ["a", "b"])


def read(path, talks_first=False):
    source = ModelSource.of(path, LoadOptions(None, None, None))
    repr(source.checkpoint.identity)
    if talks_first:
        converse(source.checkpoint)
    tracer = ModelTracer(source.checkpoint, None)
    tracer.trace(source.network, prefers_fp16=False)
    for stored in tracer.bind.values():
        assert np.array(stored).shape == stored.shape


def _case(rng, folder, files, words):
    names = [name for name in files if not name.endswith(".bin")]
    weights = [1 if "tokenizer" in x or "generation" in x else 3 for x in names]
    damaged = []
    for _ in rounds(rng):
        (name,) = rng.choices(names, weights)
        if rng.random() < 0.15:
            damaged.append(rng.choice(list(files)))
        else:
            files[name] = changed_tree(rng, files[name], words)
    for name, tree in files.items():
        header, data = tiny.encoded(name, tree)
        whole = header + data
        for _ in range(damaged.count(name)):
            whole = changed_bytes(rng, whole, len(header))
        if rng.random() < 0.003:
            (folder / name).mkdir()
        elif rng.random() > 0.003:
            (folder / name).write_bytes(whole)
    return partial(read, folder, talks_first=rng.random() < 0.7)


def gguf(rng, folder):
    vocabulary, matrices = rng.choice(["gpt2", "llama"]), rng.choice([0, 1, 2, 3, 6, 8, 20, 30, 39])
    files = tiny.gguf(rng.choice(list(tiny.KINDS)), vocabulary, matrices, rng.choice([1, 1, 2]))
    prefix = next(iter(files.values()))["keys"]["general.architecture"]
    words = words_in("checkpoints/gguf*.py")
    keys = [f"{x}.{word}" for x in (prefix, "tokenizer.ggml") for word in words]
    return _case(rng, folder, files, words + keys)


def huggingface(rng, folder):
    kind, method = rng.choice(list(tiny.KINDS)), rng.choice(list(tiny.METHODS))
    files = tiny.huggingface(kind, method, rng.choice([1, 2]))
    if method == "gptq" and rng.random() < 0.3:
        files["quantize_config.json"] = files["config.json"].pop("quantization_config")
    sources = "checkpoints/checkpoint.py", "checkpoints/quantized/*.py", "models/*.py"
    types = ["F16", "BF16", "F32", "F64", "I8", "U8", "I32", "U32", "I64", "BOOL"]
    return _case(rng, folder, files, words_in(*sources) + types * 4)


def mlc(rng, folder):
    files = tiny.mlc(rng.choice(list(tiny.KINDS)), rng.choice(["q4f16_0", "q4f16_1", "q0f16"]))
    others = ["q3f16_1", "q4f32_1", "q4bf16_0", "q0f32", "bfloat16", "int32", "uint8", "bool"]
    return _case(rng, folder, files, words_in("checkpoints/mlc.py", "models/*.py") + others * 4)
