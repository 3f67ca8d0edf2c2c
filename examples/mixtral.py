"""A mixture-of-experts transformer, in six launches a layer for one token.

Attention is not causal, there is no cache, and experts lie as [out, in, expert].
"""

import fusewright as fw

HEADS, CHOSEN = 6, 2


def norm(x, weight):
    return x * fw.rsqrt(fw.square(x).mean(-1, keepdims=True) + 1e-5) * weight


def rope(x, positions):
    size = x.shape[-1]
    angles = positions[:, :, None, None] * 10000.0 ** (fw.arange(0, size, 2) / -size)
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], fw.cos(angles), fw.sin(angles)
    return fw.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def attention(x, positions, *weights):
    size = x.shape[-1] // HEADS
    q, k, v = ((x @ w).reshape(*positions.shape, w.shape[1] // size, size) for w in weights[:3])
    q, k = rope(q, positions), rope(k, positions)
    k, v = (fw.repeat(each, HEADS // k.shape[2], axis=2) for each in (k, v))
    scores = fw.einsum("bihd,bjhd->bhij", q, k) * size**-0.5
    return fw.einsum("bhij,bjhd->bihd", fw.softmax(scores), v).reshape(x.shape) @ weights[3]


def experts(x, router, up, gate, down):
    shares, ids = fw.topk(fw.softmax(x @ router.T), CHOSEN)
    inner = [fw.einsum("btk,nkbts->btsn", x, w[..., ids]) for w in (up, gate)]
    outer = fw.einsum("btsk,nkbts->btsn", fw.silu(inner[0]) * inner[1], down[..., ids])
    return (outer * shares[..., None]).sum(2)


def mixtral(tokens, positions, embedding, last_norm, output, *stacks):
    x = embedding[tokens]
    for first_norm, second_norm, *weights in zip(*stacks, strict=True):
        x = x + attention(norm(x, first_norm), positions, *weights[:4])
        x = x + experts(norm(x, second_norm), *weights[4:])
    return norm(x, last_norm) @ output


def program(layers=3, vocabulary=101, width=96, shared=32, inner=160, count=5):
    ends = (vocabulary, width), (width,), (width, vocabulary)
    stacks = [(width,), (width,), *((width, n) for n in (width, shared, shared, width))]
    stacks += [(count, width), (inner, width, count), (inner, width, count), (width, inner, count)]
    ids = fw.spec(("batch", "seq"), "int64")
    return fw.trace(
        mixtral, ids, ids, *map(fw.spec, ends), *(fw.spec((layers, *x)) for x in stacks)
    )
