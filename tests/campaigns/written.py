"""Has llama.cpp run the GGUF files that fusewright writes, or transformers its other folders.

python -m tests.campaigns.written LLAMA_CPP_BIN [NAME ...]
python -m tests.campaigns.written compressed-tensors [NAME ...]

A name is a tiny family, whose log probabilities are compared with transformers'. Or it is a real
model, for which the ids of a varied text are compared too.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import unicodedata
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import torch
import transformers

import fusewright as fw
from fusewright.checkpoints.find import find
from fusewright.writers.gguf import GgufOutput
from fusewright.writers.gguf_vocabulary import PROBES
from tests import ROOT
from tests.campaigns.verdict import report
from tests.support import writing
from tests.support.families import FAMILIES, IDS, rope, yarn

LIMIT, REAL_LIMIT = 0.005, 0.03
"""llama.cpp has a table for GELU, and rounds activations to bfloat16 beside such weights."""
LENGTHS = 6, 19, 27, 40, 53
INDEXER = {"index_head_dim": 64}
CHANGES = {
    "phi-3": {"sliding_window": None},  # llama.cpp ignores its window.
    "gpt-oss": yarn(1e3, 8.0, truncate=True),  # It always truncates.
    "qwen3-vl": rope(1e3, mrope_section=[3, 3, 2]),  # It turns no pair that the sections leave.
    **{x: INDEXER for x in ("deepseek-v3.2", "glm-5")},
    **{x: {"linear_key_head_dim": 16} for x in ("qwen3-next", "qwen3.5", "qwen3.5-moe")},
}
"""What llama.cpp needs to run a tiny model."""


@contextmanager
def served(programs, file):
    """Gives a function that posts to a llama-server of its own."""
    flags = "--host 127.0.0.1 --port 0 -c 128 -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup"
    log, opener = file.with_suffix(".log"), build_opener(ProxyHandler({}))
    with log.open("w") as output:
        command = [Path(programs, "llama-server"), "-m", file, "--no-jinja", *flags.split()]
        process = subprocess.Popen(command, stdout=output, stderr=output)

    def failure():
        return RuntimeError(" ".join(re.findall(r".*(?: E |ASSERT|rror).*", log.read_text())[:2]))

    def post(path, **body):
        try:
            with opener.open(Request(f"{found[1]}/{path}", json.dumps(body).encode())) as reply:
                return json.load(reply)
        except (URLError, ConnectionError):
            raise failure() from None

    try:
        while not (found := re.search(r"listening on (http://127[\d.:]+)", log.read_text())):
            if process.poll() is not None:
                raise failure()
            time.sleep(0.05)
        yield post
    finally:
        process.kill()
        process.wait()


def error(post, model, ids):
    """Of the log probabilities, relative to their spread. A router may tip, so it is a median."""
    want, errors = torch.from_numpy(writing.logits(model, ids)).log_softmax(-1).numpy(), []
    for length in LENGTHS:
        options = {"n_predict": 1, "n_probs": 50, "temperature": 0, "cache_prompt": False}
        reply = post("completion", prompt=ids[:length], ignore_eos=True, **options)
        top = reply["completion_probabilities"][0]["top_logprobs"]
        own = want[length - 1, [x["id"] for x in top]]
        errors.append(np.std(own - [x["logprob"] for x in top]) / np.std(own))
    return float(np.median(errors))


def check(programs, name, folder):
    if name in writing.WRITTEN:
        model = writing.network(name, **CHANGES.get(name, {}))
        source, ids, texts = find(writing.save(folder / "model", model)), IDS[:60], []
    else:
        source, texts = find(name), [*PROBES, (ROOT / "README.md").read_text()]
        texts = [unicodedata.normalize("NFC", x) for x in texts]  # llama.cpp leaves that out.
        model = transformers.AutoModelForCausalLM.from_pretrained(source.path, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.path)
        ids = tokenizer(texts[-1]).input_ids[:60]
    writing.write(GgufOutput(source, "F16", True), file := folder / "model.gguf")
    with served(programs, file) as post:
        each = (post("tokenize", content=x, add_special=True)["tokens"] for x in texts)
        others = [
            x[:30] for x, got in zip(texts, each, strict=True) if got != tokenizer(x).input_ids
        ]
        return error(post, model, ids), others


def check_packed(name):
    """Every matrix is wide enough for a group."""
    widths = ["intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"]
    widths += ["moe_latent_size"] * name.endswith("latent")
    config = writing.network(name).config.get_text_config()
    model = writing.network(name, **{x: 32 for x in widths if hasattr(config, x)})
    with tempfile.TemporaryDirectory() as folder:
        try:
            made = writing.compressed(Path(folder), model)
        except fw.Error as refusal:
            print(name, "refused:", refusal.problem.partition(": ")[2])
            return False
        theirs, ours = writing.packing_errors(Path(folder), model, *made)
    return report(name, {"transformers": theirs, "fusewright, with a float16 cache, / 2": ours / 2})


def main(programs, *names):
    if programs == "compressed-tensors":
        return sum(map(check_packed, names or [*writing.PLAIN, *FAMILIES]))
    wrong = 0
    for name in names or writing.WRITTEN:
        with tempfile.TemporaryDirectory() as folder:
            try:
                found, others = check(programs, name, Path(folder))
            except RuntimeError as failure:
                found, others = np.inf, [str(failure)]
        limit = LIMIT if name in writing.WRITTEN else REAL_LIMIT
        wrong += (is_wrong := found > limit or bool(others))
        print(name, "WRONG" if is_wrong else "right", f"{found:.0e}", *others, flush=True)
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
