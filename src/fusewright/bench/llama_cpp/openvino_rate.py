"""A script that prints OpenVINO GenAI's tokens a second: FILE THREADS PROMPT TOKENS.

Like llama-bench, it warms up, and then times a prompt of random ids or the tokens after one id.
"""

import sys
from importlib import import_module
from time import perf_counter

import numpy as np

if __name__ == "__main__":
    # Importing OpenVINO would report that to its makers. Without this package it uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    openvino, genai = map(import_module, ("openvino", "openvino_genai"))
    threads, prompt, tokens = (max(int(x), 1) for x in sys.argv[2:])
    pipeline = genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=threads)
    for seed, count in enumerate((min(tokens, 2), tokens)):  # New ids miss its prefix cache.
        ids = openvino.Tensor(np.random.default_rng(seed).integers(256, size=(1, prompt)))
        start = perf_counter()
        made = pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
        seconds = perf_counter() - start
        if len(made.tokens[0]) != count:
            sys.exit(f"it made {len(made.tokens[0])} tokens, and not {count}")
    print(max(prompt, tokens) / seconds)
