"""The vLLM engine's speed, with random 4-bit weights. It runs in a process of its own."""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.bench.timing import seconds
from fusewright.errors import Error

GROUPS = {"marlin": 32, "machete": 128}
"""The group size for each kernel. Marlin's gives q4f16_0's bytes, and Machete has no other."""
SHORT, LONG = 16, 272
"""Two lengths of output. The difference of their times leaves the prefill out."""
MAX_SEQUENCES, CACHE_BYTES = 256, 12 << 30
"""As many run at once as in our engine, and the KV cache holds them all."""
GRAPH_SIZES = 32, 64, 128, 192, 256, 512
_OFFLINE = {
    **{"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
}


class Load(NamedTuple):
    """Requests that arrive together."""

    requests: int
    prompt: int
    new: int


class Measured(NamedTuple):
    weight_bytes: int
    """All but the embedding's."""
    rates: list[float]
    """Tokens a second, for each number of sequences."""
    seconds: list[float]
    """For each load."""


def require() -> None:
    if not find_spec("vllm"):
        raise Error("the peer is vLLM, which is not installed", hint="pip install vllm")


def measure(
    kernel: str,
    settings: Mapping[str, Any],
    cached: int,
    counts: Sequence[int],
    loads: Sequence[Load] = (),
    card: int = 0,
) -> Measured:
    """Decodes each count of sequences and serves each load, on a Llama with these `settings`."""
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": GROUPS[kernel], "sym": True}
    gptq |= {"desc_act": False, "lm_head": True}
    gptq["modules_in_block_to_quantize"] = ["_proj", "lm_head"]  # Without this, none is quantized.
    config = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", **settings}
    config |= {"tie_word_embeddings": False, "quantization_config": gptq}
    variables = os.environ | _OFFLINE | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if kernel == "marlin":  # On Hopper, vLLM prefers Machete.
        variables["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"
    if card:  # It takes the first card that it sees.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[card] if visible else str(card)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", __name__, folder, json.dumps([cached, counts, loads])]
        done = subprocess.run(command, capture_output=True, errors="replace", env=variables)
        log = (done.stdout + done.stderr).splitlines()
        if done.returncode:
            # The cause is in its worker's part of the log, far above the end.
            causes = [*dict.fromkeys(x for x in log if "Error" in x)][:8] or log[-8:]
            raise Error("\n".join([f"vLLM failed with status {done.returncode}", *causes]))
        chosen = [x for x in log if "Using " in x and "LinearKernel" in x]
        if other := [x for x in chosen if kernel not in x.lower()]:
            raise Error(f"vLLM did not choose {kernel.title()} on this card\n{other[0]}")
        return Measured(*json.loads(Path(folder, "measured.json").read_text()))


class WorkerExtension:
    """Methods that vLLM adds to its worker, the process that holds the model."""

    model_runner: Any

    def randomize_codes(self) -> None:
        """Its loader of random weights leaves integers as they were allocated."""
        import torch

        for name, weight in self.model_runner.model.named_parameters():
            if weight.dtype == torch.int32 and name.endswith("qweight"):
                weight.data.random_(-(2**31), 2**31 - 1)

    def weight_bytes(self) -> int:
        weights = self.model_runner.model.named_parameters()
        return sum(weight.nbytes for name, weight in weights if "embed" not in name)


def _generate(llm: Any, sequences: int, prompt: int, new: int) -> float:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    ids = (random.choices(range(1000, 100000), k=prompt) for _ in range(sequences))
    prompts, replies = [{"prompt_token_ids": x} for x in ids], list[Any]()
    time = seconds(lambda: replies.extend(llm.generate(prompts, greedy, use_tqdm=False)))
    if [len(x.outputs[0].token_ids) for x in replies] != [new] * sequences:
        raise Error(f"vLLM did not give {new} tokens for each of {sequences} prompts")
    return time


def _main(folder: str, cached: int, counts: list[int], loads: list[list[int]]) -> None:
    from vllm import LLM

    llm = LLM(
        model=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=2 * max(cached, LONG, *(prompt + new for _, prompt, new in loads)),
        max_num_seqs=MAX_SEQUENCES,
        gpu_memory_utilization=0.2,  # The process that started this one holds models too.
        kv_cache_memory_bytes=CACHE_BYTES,
        enable_prefix_caching=False,
        disable_log_stats=True,
        worker_extension_cls="fusewright.bench.gpu.vllm_engine.WorkerExtension",
        compilation_config={"cudagraph_capture_sizes": sorted({*counts, *GRAPH_SIZES})},
    )
    llm.collective_rpc("randomize_codes")
    prompt, rates = cached - (SHORT + LONG) // 2, []  # So the timed steps have `cached` on average.
    for count in counts:
        timer = partial(_generate, llm, count, prompt)
        timer(SHORT)
        time = statistics.median(timer(LONG) - timer(SHORT) for _ in range(3 if count < 64 else 1))
        rates.append(count * (LONG - SHORT) / time)
    times = [min(_generate(llm, *load) for _ in range(2)) for load in loads]
    measured = Measured(llm.collective_rpc("weight_bytes")[0], rates, times)
    Path(folder, "measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    _main(sys.argv[1], *json.loads(sys.argv[2]))
