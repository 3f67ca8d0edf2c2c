"""Checks that speculative decoding changes no reply.

python -m tests.campaigns.speculation cpu MODEL [DRAFT]    200 prompts, greedy and seeded
python -m tests.campaigns.speculation cpu heads [FAMILY...]    multi-token heads, compiled
python -m tests.campaigns.speculation cpu gguf LLAMA_CPP    the same, from its converter's files

MODEL may also be a family of tests/support/families.py, such as qwen3.5, with random weights. Its
draft is then itself in Q4_0, and runs as if it cost nothing, so that there are many guesses.
"""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.bench.speculation import CODE, TEXT
from fusewright.checkpoints.find import find
from tests.campaigns.verdict import report
from tests.support import engines, families
from tests.support.heads import HEADS, Head

PROMPTS, TOKENS, BATCH = 200, 32, 4
EXTRAS = [{}, {}, {"top_p": 0.9, "min_p": 0.02}, {"repetition_penalty": 1.1}, {"stop": "ing "}]


def prompts(model, source):
    """Each starts to repeat a part of itself."""
    ids = [x % model._vocabulary for x in model.tokenizer.encode(TEXT + CODE).ids]
    while True:
        part = ids[(start := source.randrange(len(ids) - 30)) : start + source.randrange(8, 30)]
        yield part + part[: source.randrange(6)]


def compare(model):
    source, wrong, drafted, accepted = random.Random(0), 0, 0, 0
    coming = prompts(model, source)
    for number in range(PROMPTS // BATCH):
        batch = [next(coming) for _ in range(BATCH)]
        options = {"max_tokens": TOKENS, "logprobs": 0, **source.choice(EXTRAS)}
        options |= {"temperature": 0.7, "seed": number} if number % 2 else {}
        want = model.generate(batch, speculate=False, cache_salt="plain", **options)
        got = [model.generate(batch[0], **options), *model.generate(batch[1:], **options)]
        for x, y in zip(got, want, strict=True):
            wrong += (x, x.logprobs, x.finish_reason) != (y, y.logprobs, y.finish_reason)
            drafted, accepted = drafted + x.drafted_tokens, accepted + x.accepted_tokens
    print(f"{wrong} of {PROMPTS} replies differ; {accepted} of {drafted} guesses were accepted")
    return wrong or not accepted


def converted(folder):
    """The file has no vocabulary, so it gets the folder's tokenizer."""
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    found = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    kind, file = conversion.get_model_class(found), folder.with_suffix(".gguf")

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "set_vocab", set_vocab)
        kind(folder, gguf.LlamaFileType.ALL_F32, file).write()
    return file


def check_head(name, folder, llama_cpp, **options):
    head = Head(name, folder)
    with pytest.MonkeyPatch.context() as patch:
        if llama_cpp:
            patch.setattr("fusewright.checkpoints.gguf.Gguf.text", find(head.folder).text)
        path = converted(head.folder) if llama_cpp else head.folder
        model = fw.load_model(path, draft="mtp", max_seq_len=99, **options)
        reply, errors = head.errors(model, patch)
        # With a head it is another executable, whose bits must not differ.
        load = partial(fw.load_model, path, quantization="Q8_0", **options)
        each = (load(draft=x).generate([5, 6], max_tokens=40, logprobs=3) for x in ("mtp", "none"))
        differ = next(each).logprobs != next(each).logprobs
    found = {"head": max(errors), "Q8_0 with and without": float(differ)}
    return report(f"{name}, {reply.accepted_tokens} accepted,", found)


def main(target, name, *rest):
    if name in ("heads", "gguf", *families.FAMILIES):
        engines.guess_freely(pytest.MonkeyPatch())
    options, llama_cpp = {"target": target, "invariant": True}, None
    if name == "gguf":
        llama_cpp, *rest = rest
        sys.path[:0] = [f"{llama_cpp}/gguf-py", llama_cpp]
        for loaded in [x for x in sys.modules if x.partition(".")[0] == "gguf"]:
            del sys.modules[loaded]
    with tempfile.TemporaryDirectory() as folder:
        if name in ("heads", "gguf"):
            return sum(check_head(x, Path(folder, x), llama_cpp, **options) for x in rest or HEADS)
        if name in families.FAMILIES:
            name = families.save(Path(folder), families.network(name))
            rest = [fw.load_model(name, quantization="Q4_0", target=target)]
        return compare(fw.load_model(name, draft=rest[0] if rest else None, **options))


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
