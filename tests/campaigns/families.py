"""Compiles every family, and compares each way of running it with transformers.

python -m tests.campaigns.families TARGET[,Q8_0][,built][,ranks] [NAME ...]
python -m tests.campaigns.families convert LLAMA_CPP_SOURCE [NAME ...]

The second writes the GGUF files that the tests read, with llama.cpp's own converter.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright.bench.batch import Batch
from fusewright.ir.arrays import to_numpy
from tests import ROOT
from tests.campaigns.verdict import report
from tests.support import deepseek4, families, ranks
from tests.support.checkpoints import interpreted
from tests.support.families import FAMILIES, IDS
from tests.support.one_step import distance

GGUF_SAMPLES = ROOT / "tests/models/gguf"
NOT_IN_GGUF = """
    qwen3-moe-dense-layer gemma-3-scaled gpt-oss-clamped llama-4-chunked lfm2-biased
    deepseek-v3-no-query-latent nemotron-3-latent granite-4-dense
    qwen4 qwen4-moe deepseek-v4-short-groups
""".split()
"""These have settings that the converter does not write, or it does not take their family."""
FUSED_QKV = "smollm3", "qwen3.5-moe"
_OLDER_KINDS = {families.LINEAR: "mamba", families.FULL: "attention"}


def through_the_engine(model, network=None):
    """By way of running, the distance from the logits of `network`, or else from prefill's."""
    prefill = model.logits(IDS)
    want = families.logits(network, IDS) if network else prefill
    batch = Batch(model._forward.compiled, 3, len(IDS))
    batch.prefill(0, IDS[:29])
    decoded = np.concatenate([batch.decode({0: x}) for x in IDS[29:36]])
    batch.prefill(1, IDS[:5])
    mixed = batch.step({1: IDS[5:40], 0: IDS[36:37], 2: IDS[:2]}, all_logits=True).logits
    found = {"prefill": distance(prefill, want), "decode": distance(decoded, want[29:36])}
    found["mixed"] = distance(to_numpy(mixed), want[[*range(5, 40), 36, 0, 1]])
    return found | {"prefix hit": _after_a_prefix_hit(model, want)}


def _after_a_prefix_hit(model, want):
    model.generate([*IDS[:64], 1, 2, 3], max_tokens=1)
    reply = model.generate(IDS[:70], max_tokens=1, logprobs=5)
    assert reply.cached_tokens >= 64 or not model._about.invariant
    top = [x for _, x in reply.logprobs[0].top]
    return distance(np.array(top), np.sort(want[69] - np.logaddexp.reduce(want[69]))[:-6:-1])


def check(name, folder, target, ways, launched):
    network = families.network(name)
    folder, want = families.save(folder / "model", network), families.logits(network, IDS)
    options = {"target": target, "max_seq_len": 100, "activations": "float"}
    if "Q8_0" in ways:
        model = fw.load_model(folder, quantization="Q8_0", **options)
        exact = interpreted(folder, IDS, "Q8_0", is_long=True)
        # A router may choose otherwise after any rounding, so the median token counts.
        rows = [distance(*x) for x in zip(model.logits(IDS), exact, strict=True)]
        return {"Q8_0 / 10": float(np.median(rows)) / 10}
    if "built" in ways:
        out = folder.with_name("built")
        build = "build", folder, "-o", out, f"--target={target}", "--max-seq-len=100"
        subprocess.run([sys.executable, "-m", "fusewright", *build], check=True)
        return through_the_engine(fw.load_model(out), network)
    if "ranks" in ways:
        assert set(loaded := launched(ranks.load, name, folder, **options)) == {loaded[0]}, loaded
        decoded = launched(ranks.decoded, name, IDS, 30)[0][0]
        prefill = launched(ranks.call, name, "logits", IDS)[0]
        return {"prefill": distance(prefill, want), "decode": distance(decoded, want[30:])}
    return through_the_engine(fw.load_model(folder, **options), network)


def convert(source, names):
    """The files have no vocabulary. The configs get the older keys that the converter wants."""
    sys.path[:0] = [f"{source}/gguf-py", source]
    for loaded in [x for x in sys.modules if x.partition(".")[0] == "gguf"]:
        del sys.modules[loaded]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    def without_vocabulary(kind):
        kind.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        for each in kind.__subclasses__():
            without_vocabulary(each)

    table = GGUF_SAMPLES / "logits.npz"
    logits = dict(np.load(table)) if table.exists() else {}
    for name in names or [x for x in FAMILIES if x not in NOT_IN_GGUF]:
        with tempfile.TemporaryDirectory() as folder:
            folder = families.save(Path(folder), network := families.network(name))
            if name == "deepseek-v4":
                deepseek4.republish(folder, network, has_fp8=False)
            logits[name] = families.logits(network, IDS[:30])[-4:]
            config = json.loads((folder / "config.json").read_text())
            if config["model_type"] == "granitemoehybrid":
                config["layer_types"] = [_OLDER_KINDS[x] for x in config["layer_types"]]
            (folder / "config.json").write_text(json.dumps(config))
            found = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
            kind = conversion.get_model_class(found)
            without_vocabulary(ModelBase)
            kind.no_mtp, file = True, GGUF_SAMPLES / f"{name}.gguf"
            kind(
                folder,
                gguf.LlamaFileType.MOSTLY_F16,
                file,
                model_name=name,
                fuse_qkv=name in FUSED_QKV,
            ).write()
    np.savez(table, **logits)


def main(how, *names):
    if how == "convert":
        return convert(names[0], names[1:])
    (target, *ways), wrong = how.split(","), 0
    with ExitStack() as stack:
        launched = stack.enter_context(ranks.launched(2)) if "ranks" in ways else None
        for name in names or FAMILIES:
            with tempfile.TemporaryDirectory() as folder:
                errors = check(name, Path(folder), target, ways, launched)
            wrong += report(name, errors)
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
