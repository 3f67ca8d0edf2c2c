"""What 8-bit activations cost: mean KL divergence from float activations on the same GGUF file.

python benchmarks/divergence.py MODEL.gguf TEXT --llama-perplexity PATH
python benchmarks/divergence.py MODEL.gguf TEXT --target cuda --activations fp8

The float logits are written as llama-perplexity's base file, so that both engines are measured
against one reference, on the second half of each chunk of the text.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import typer

import fusewright as fw

CHUNK = 512
FLOOR = -16.0
"""llama-perplexity leaves out tokens whose log-probability is below this."""


def log_probabilities(model: fw.Model, chunk: np.ndarray) -> np.ndarray:
    logits = model.logits(chunk)[CHUNK // 2 : -1].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def as_base(rows: np.ndarray) -> bytes:
    """Each row is a float32 step and least value, and then an even number of 16-bit codes."""
    step = -FLOOR / 65535
    codes = np.rint((np.maximum(rows, FLOOR) - FLOOR) / step).astype(np.uint16)
    heads = np.tile(np.float32([step, FLOOR]).view(np.uint16), (len(rows), 1))
    return np.hstack([heads, np.pad(codes, ((0, 0), (0, rows.shape[1] % 2)))]).tobytes()


def main(
    model: Path,
    text: Path,
    llama_perplexity: Path | None = None,
    chunks: int = 4,
    target: str = "cpu",
    activations: str = "int8",
) -> None:
    exact, usual = (
        fw.load_model(model, target=target, activations=x) for x in ("float", activations)
    )
    ids = exact.tokenizer.encode(text.read_text()).ids[: chunks * CHUNK]
    if len(ids) < chunks * CHUNK:
        raise typer.BadParameter(f"{text} has {len(ids)} tokens, too few for {chunks} chunks")
    with tempfile.NamedTemporaryFile() as base:
        vocabulary, terms = exact.logits(ids[:1]).shape[1], []
        base.write(b"_logits_" + np.int32([CHUNK, vocabulary, chunks, *ids]).tobytes())
        for chunk in np.reshape(ids, (chunks, CHUNK)):
            want, got = log_probabilities(exact, chunk), log_probabilities(usual, chunk)
            terms += list((np.exp(want) * (want - got)).sum(-1, where=want > FLOOR))
            base.write(as_base(want))
        base.flush()
        print(f"fusewright {np.mean(terms):.6f} ± {np.std(terms) / len(terms) ** 0.5:.6f}")
        if llama_perplexity:
            options = "-c", str(CHUNK), "--kl-divergence", "--kl-divergence-base", base.name
            command = llama_perplexity, "-m", model, *options
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            found = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", done.stdout + done.stderr)
            print("llama.cpp  {} ± {}".format(*found.groups()) if found else done.stdout)


if __name__ == "__main__":
    typer.run(main)
