"""Checks that speculative decoding changes no reply.

python -m tests.campaigns.speculation cpu MODEL [DRAFT]    200 prompts, greedy and seeded
python -m tests.campaigns.speculation cpu forced [FAMILY...]    long drafts, refused anywhere
python -m tests.campaigns.speculation cpu mixes    overlapping requests, on a host or as on a device
python -m tests.campaigns.speculation cpu heads [FAMILY...]    multi-token heads, compiled
python -m tests.campaigns.speculation cpu gguf LLAMA_CPP    the same, from its converter's files

MODEL may also be a family of tests/support/families.py, such as qwen3.5, with random weights. Its
draft is then itself in Q4_0, and runs as if it cost nothing, so that there are many guesses.
"""

import random
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.bench.speculation import CODE, TEXT
from fusewright.checkpoints.find import find
from fusewright.engine.speculation.guesses import Guess
from fusewright.engine.speculation.lookup import Lookup
from tests.campaigns.verdict import report
from tests.support import drafts, engines, families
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


def check_forced(name, folder, **options):
    """Each draft is the true reply, often with one token changed. Later prompts then resume it."""
    model = fw.load_model(families.save(folder, families.network(name)), **options)
    length, source, known = min(model.max_seq_len, 300), random.Random(0), []
    on, off = (engines.fresh(model, draft=x, max_seq_len=length) for x in ("lookup", "none"))

    def guess(_, tokens, most, __):
        rest = next((x[len(tokens) :] for x in known if x[: len(tokens)] == tokens), [])
        draft = [*rest, *[5] * most][: source.randint(0, most)]
        if draft and source.random() < 0.6:
            draft[source.randrange(len(draft))] = source.randrange(64)
        return Guess(draft, [1.0] * len(draft))

    wrong = accepted = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lookup, "guess", guess)
        for seed in range(10):
            sizes = source.choices([1, 9, 31, 32, 50], k=source.choice([1, 1, 3]))
            batch = [source.choices(range(3, 64), k=x) for x in sizes]
            given = {"max_tokens": source.choice([20, 60, 999]), "temperature": 1, "seed": seed}
            given |= {"logprobs": 2, "stop": None if seed % 3 else ["A", "B"]}
            want = off.generate(batch, **given)
            known[:] = [x + y.token_ids for x, y in zip(batch, want, strict=True)]
            got = on.generate(batch, **given)
            for prompt in *known, *batch:
                for each, replies in (on, got), (off, want):
                    replies += [each.generate([*prompt, 7, 7][:length], max_tokens=1, logprobs=2)]
            for x, y in zip(got, want, strict=True):
                wrong += (x, x.logprobs, x.cached_tokens) != (y, y.logprobs, y.cached_tokens)
                accepted += x.accepted_tokens
    print(f"{name}: {wrong} replies differ; {accepted} guesses were accepted")
    return bool(wrong or not accepted)


def check_mixes(folder):
    for kind in "plain", "hybrid":
        model, draft = drafts.pair(kind, folder)
        for source, runs_ahead in product(["lookup", draft], [False, True]):
            with pytest.MonkeyPatch.context() as patch:
                drafts.check_mix(model, source, runs_ahead, patch)
        print(f"{kind}: no reply differs")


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
    if name in ("forced", "mixes", "heads", "gguf", *families.FAMILIES):
        engines.guess_freely(pytest.MonkeyPatch())
    options, llama_cpp = {"target": target, "invariant": True}, None
    if name == "gguf":
        llama_cpp, *rest = rest
        sys.path[:0] = [f"{llama_cpp}/gguf-py", llama_cpp]
        for loaded in [x for x in sys.modules if x.partition(".")[0] == "gguf"]:
            del sys.modules[loaded]
    with tempfile.TemporaryDirectory() as folder:
        if name == "mixes":
            return check_mixes(Path(folder))
        if name == "forced":
            return sum(
                check_forced(x, Path(folder, x), **options) for x in rest or families.FAMILIES
            )
        if name in ("heads", "gguf"):
            return sum(check_head(x, Path(folder, x), llama_cpp, **options) for x in rest or HEADS)
        if name in families.FAMILIES:
            name = families.save(Path(folder), families.network(name))
            rest = [fw.load_model(name, quantization="Q4_0", target=target)]
        return compare(fw.load_model(name, draft=rest[0] if rest else None, **options))


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
