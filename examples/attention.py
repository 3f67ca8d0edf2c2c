"""RoPE, shared key heads, a computed mask, attention and a transpose, as one launch."""

import fusewright as fw


def attention(rotation, q, k, v, key_position, query_limit, lengths):
    batch, seq = v.shape[:2]
    cos, sin = rotation[:, None, :, 0], rotation[:, None, :, 1]
    even, odd = q[..., 0], q[..., 1]
    q = fw.stack([even * cos - odd * sin, even * sin + odd * cos], -1).astype(v.dtype)
    q, k, v = (x.reshape(batch, seq, x.shape[2], 128).swapaxes(1, 2) for x in (q, k, v))
    k, v = fw.repeat(k, 4, axis=1), fw.repeat(v, 4, axis=1)
    visible = (key_position < query_limit[:, None]) & (
        fw.arange(seq) < lengths[:, None, None, None]
    )
    scores = fw.where(visible, q @ k.mT * 128**-0.5, -fw.inf)
    return (fw.softmax(scores) @ v).swapaxes(1, 2)


def program():
    shapes = (4, "seq", 32, 64, 2), (4, "seq", 8, 64, 2), (4, "seq", 8, 128)
    return fw.trace(
        attention,
        fw.spec(("seq", 64, 2)),  # Complex numbers, as pairs.
        *(fw.spec(shape, "float16") for shape in shapes),
        *(fw.spec((size,), "int64") for size in ("seq", "seq", 4)),
    )
