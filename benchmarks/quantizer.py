"""The time and the memory that `fusewright quantize` takes at a published model's shape.

python benchmarks/quantizer.py 8B [--layers 4] [-- --size 4.5GB --target cuda]

The weights are random, and the cache starts empty. Each line of progress gets its time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fusewright.bench.gpu.random_llama import SHAPES


def write_model(folder: Path, config: dict) -> None:
    """All layers have the same values, and a file each."""
    width, wide, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, shared = (config[f"num_{x}_heads"] * size for x in ("attention", "key_value"))
    shapes = {f"self_attn.{x}_proj": (shared, width) for x in "kv"}
    shapes |= {"self_attn.q_proj": (heads, width), "self_attn.o_proj": (width, heads)}
    shapes |= {"mlp.gate_proj": (wide, width), "mlp.up_proj": (wide, width)}
    shapes |= {"mlp.down_proj": (width, wide)}
    shapes |= {f"{x}_layernorm": (width,) for x in ("input", "post_attention")}
    shapes |= {f"self_attn.{x}_norm": (size,) for x in "qk" if config["model_type"] == "qwen3"}
    noise = (np.random.default_rng(0).standard_normal(10_000_019) / 50).astype("float16")
    layer = {
        x: np.resize(noise, shape) + np.float16(len(shape) == 1) for x, shape in shapes.items()
    }
    table = np.resize(noise, (config["vocab_size"], width))
    files = [{"model.embed_tokens": table, "lm_head": table[::-1].copy()}]
    files[0]["model.norm"] = layer["input_layernorm"]
    for i in range(config["num_hidden_layers"]):
        files.append({f"model.layers.{i}.{name}": x for name, x in layer.items()})
    for i, arrays in enumerate(files):
        save_file({f"{name}.weight": x for name, x in arrays.items()}, folder / f"{i}.safetensors")
    places = {f"{name}.weight": f"{i}.safetensors" for i, x in enumerate(files) for name in x}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def main(
    shape: str, flags: Annotated[list[str] | None, typer.Argument()] = None, layers: int = 0
) -> None:
    with tempfile.TemporaryDirectory() as place:
        (folder := Path(place, "model")).mkdir()
        write_model(folder, SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {}))
        words = "-m", "fusewright", "quantize", folder, "-o", f"{place}/out.gguf", *(flags or ())
        variables, start = os.environ | {"FUSEWRIGHT_CACHE": f"{place}/cache"}, time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, *words], env=variables, **pipes) as process:
            for line in process.stdout:
                print(f"{time.perf_counter() - start:6.0f} s  {line}", end="", flush=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"The peak was {peak} MiB of the host's memory.")
    sys.exit(process.returncode)


if __name__ == "__main__":
    typer.run(main)
