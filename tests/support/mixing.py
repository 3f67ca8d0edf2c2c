"""Random requests that overlap, each of which must get the reply that it gets alone."""

import random

import numpy as np

from fusewright.models.state import PAGE


def ids(seed, count):
    return np.random.default_rng(seed).integers(6, 260, count).tolist()


def one_sequence(model):
    """The least budget."""
    pools = model._options.pools.items()
    return sum((x.first + 1) * model._forward.page_bytes[kind] for kind, x in pools)


def requests(source):
    """Prompts that often extend or branch off earlier ones, with their options."""
    prompts = [ids(source.randrange(3), 70)]
    while True:
        before = source.choice(prompts)
        start = before[: source.choice([0, len(before), source.randrange(len(before) + 1)])]
        prompt = start + ids(source.randrange(1000), source.choice([0, 1, 5, PAGE, 90]))
        prompts.append(prompt := prompt[: source.choice([2 * PAGE, 300])] or [7])
        options = {"max_tokens": source.choice([1, 2, 40, 100]), "logprobs": 0}
        if source.random() < 0.5:
            options |= {"temperature": 1.0, "seed": source.randrange(9)}
        if source.random() < 0.2:
            options |= {"stop": source.choice("abc"), "presence_penalty": 0.5}
        yield prompt, options, prompts


def mix(model, alone, seed, count, same):
    """Streams arrive, are read and are closed at random. Gives how many tokens the cache spared."""
    source, streams, cached = random.Random(seed), {}, 0
    coming = requests(source)
    while count or streams:
        if count and source.random() < 0.15:
            (prompt, options, prompts), count = next(coming), count - 1
            streams[model.stream(prompt, **options)] = prompt, options
            if source.random() < 0.1:
                same(model.logits(prompt), alone.logits(prompt))
        if not streams:
            continue
        stream = source.choice([*streams])
        if source.random() < 0.01:
            stream.close()
            del streams[stream]
        elif next(stream, None) is None:
            (prompt, options), got = streams.pop(stream), stream.reply
            want = alone.generate(
                prompt, cache_salt=str(source.random()), speculate=False, **options
            )
            assert (got, got.token_ids, got.finish_reason) == (
                want,
                want.token_ids,
                want.finish_reason,
            )
            same(*([x.logprob for x in each.logprobs] for each in (got, want)))
            prompts.append((prompt + got.token_ids)[:300])
            cached += got.cached_tokens
        usage = model.usage()
        assert usage.held_bytes <= usage.allocated_bytes <= usage.budget_bytes
    assert model.usage()[:3] == (0, 0, 0)
    return cached
