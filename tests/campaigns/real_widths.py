"""A few layers of each family at its published widths, with random weights, beside the CPU.

python -m tests.campaigns.real_widths TARGET [NAME ...]

Tiny models do not reach a GPU's limits on registers and shared memory. With a target such as
cuda:sm_86, it only compiles.
"""

import sys
import time
import zlib
from pathlib import Path

import numpy as np

from fusewright.backends.targets import backend_for, backend_for_build
from fusewright.bench.batch import Batch
from fusewright.checkpoints.checkpoint import Checkpoint, StoredArray, StoredWeight
from fusewright.checkpoints.config import Settings
from fusewright.engine.options import LoadOptions
from fusewright.engine.source import ModelSource
from fusewright.ir.dtypes import F16
from fusewright.models import architecture

LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
COMMON = {"vocab_size": 1024, "num_hidden_layers": 2, "intermediate_size": 2048}
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
# fmt: off
CONFIGS = {
    "deepseek_v3": {"hidden_size": 2048, "num_attention_heads": 32, "first_k_dense_replace": 1, **EXPERTS},
    "gemma4_text": {"hidden_size": 1536, "num_key_value_heads": 1, "vocab_size_per_layer_input": 1024, "sliding_window": 64},
    "gemma2": {"hidden_size": 2304, "sliding_window": 64},
    "qwen3_5_moe_text": {"hidden_size": 2048, "num_attention_heads": 16, "layer_types": [LINEAR, FULL], "shared_expert_intermediate_size": 512, **EXPERTS},
    "gpt_oss": {"hidden_size": 2880, "num_attention_heads": 64, **EXPERTS, "intermediate_size": 576},
    "nemotron_h": {"hidden_size": 2688, "num_attention_heads": 32, "num_key_value_heads": 2, "mamba_num_heads": 64, "hybrid_override_pattern": "M*-"},
    "granitemoehybrid": {"hidden_size": 1536, "num_attention_heads": 12, "num_local_experts": 0, "mamba_n_heads": 48, "mamba_d_state": 128},
    "lfm2": {"hidden_size": 2048, "num_attention_heads": 32, "full_attn_idxs": [1]},
    "olmo3": {"hidden_size": 4096, "num_attention_heads": 32, "layer_types": [LOCAL, FULL], "sliding_window": 64},
    "glm_moe_dsa": {"hidden_size": 2048, "num_attention_heads": 32, "first_k_dense_replace": 2, "index_topk": 128},
    "qwen4_text": {"hidden_size": 2048, "num_attention_heads": 16, "layer_types": [LINEAR, FULL], "indexer_budget": 128},
}
# fmt: on
IDS = (np.arange(300) * 37 % 1000).tolist()


class Random(Checkpoint):
    def __init__(self, name):
        self.path, self.files = Path(name), []
        self.config = Settings(COMMON | CONFIGS[name] | {"model_type": name}, self.path)

    def weight(self, name, shape):
        def read():
            values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, "f4") - 0.5
            is_matrix = len(shape) > 1 and shape[-1] > 1
            return (values * 3 / shape[-1] ** 0.5 if is_matrix else values / 2 + 0.5).astype(F16)

        return StoredWeight({"values": StoredArray(self.path, name, shape, F16, read)}, shape)


def logits(source, target):
    backend = backend_for(target)
    model = source.model(source.executable(backend), False)
    batch = Batch(model._forward.compiled, 3, len(IDS))
    for row, length in enumerate([290, 5, 70]):
        batch.prefill(row, IDS[:length])
    steps = [batch.decode({0: 7}), *(batch.decode({0: x, 1: x, 2: x}) for x in IDS[:5])]
    return {"prefill": model.logits(IDS), "decode": np.concatenate(steps)}


def main(target, *names):
    for name in names or CONFIGS:
        checkpoint, options = Random(name), LoadOptions.checked("Q8_0", activations="float")
        source = ModelSource(
            checkpoint, architecture(checkpoint.config), options.format, 512, options
        )
        if ":sm_" in target:
            start, compiled = time.process_time(), source.build(backend_for_build(target))[0]
            print(name, len(compiled.kernels), f"kernels in {time.process_time() - start:.0f} s")
            continue
        got, want = logits(source, target), logits(source, "cpu")
        for way in want:
            errors = np.linalg.norm(got[way] - want[way], axis=1) / np.linalg.norm(
                want[way], axis=1
            )
            verdict = "right" if np.isfinite(errors).all() and np.median(errors) < 1e-2 else "WRONG"
            print(name, way, verdict, f"median {np.median(errors):.0e}, most {errors.max():.0e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
