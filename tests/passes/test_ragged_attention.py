"""A flat list of tokens over a block table shares tiles of keys, whatever the order of its ids."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda import compiler
from fusewright.backends.cuda.kernels import attention_configs
from fusewright.backends.targets import backend_for
from tests.support.arrays import assert_close, random, softmax, wide

KV_HEADS, SIZE, PAGE, SEQUENCES, BLOCKS = 2, 32, 16, 4, 21
TABLE = np.random.default_rng(0).permutation(SEQUENCES * BLOCKS).reshape(SEQUENCES, -1)
TABLE = TABLE.astype("int32")
POOLS = [random((SEQUENCES * BLOCKS, PAGE, KV_HEADS, SIZE), "float16", seed) for seed in (1, 2)]
STEPS = {
    "decode": ([2, 0, 3], [300, 0, 17]),
    "draft": ([1] * 3, [320, 321, 322]),
    "mixed": ([1, 3, *[0] * 37, 2, 2, *[1] * 5], [9, 335, *range(240, 277), 4, 5, *range(10, 15)]),
    "shuffled": ([0, 0, 1, 0, 0, 2, 0, 0, 3] * 2, np.arange(18) * 97 % 336),
}


def attend(xp, q, k, v, visible):
    k, v = (xp.repeat(x, q.shape[-3] // KV_HEADS, -3) for x in (k, v))
    return (softmax if xp is np else fw.softmax)(xp.where(visible, q @ k.mT / 4, -np.inf)) @ v


def gathered(q, k, v, table, seq, pos, xp=fw, window=None):
    k, v = (x[table[seq]].reshape(q.shape[0], -1, KV_HEADS, SIZE).swapaxes(1, 2) for x in (k, v))
    back = pos[:, None, None, None] - xp.arange(k.shape[2])
    visible = (back >= 0) & (back < window) if window else back >= 0
    return attend(xp, q[:, :, None], k, v, visible)[:, :, 0]


def heads_first(q, k, v, table, seq, pos):
    k, v = (x.transpose(2, 0, 1, 3)[:, table[seq]] for x in (k, v))
    k, v = (fw.repeat(x.reshape(KV_HEADS, q.shape[0], -1, SIZE), 3, 0) for x in (k, v))
    scores = fw.einsum("thd,htjd->htj", q, k) / 4
    weights = fw.softmax(fw.where(fw.arange(k.shape[2]) <= pos[:, None], scores, -fw.inf))
    return fw.einsum("htj,htjd->thd", weights, v)


def masked(q, k, v, table, seq, pos):
    k, v = (x[table].reshape(-1, KV_HEADS, SIZE).swapaxes(0, 1) for x in (k, v))
    slot, first = fw.arange(k.shape[1]), seq[:, None] * (table.shape[1] * PAGE)
    visible = (slot >= first) & (slot <= first + pos[:, None])
    return attend(fw, q.swapaxes(0, 1), k, v, visible).swapaxes(0, 1)


def traced(function, heads, dtype="float32"):
    pool = fw.spec(("pages", PAGE, KV_HEADS, SIZE), "float16")
    table, ids = fw.spec(("sequences", "blocks"), "int32"), fw.spec(("tokens",), "int32")
    return fw.trace(function, fw.spec(("tokens", heads, SIZE), dtype), pool, pool, table, ids, ids)


def arguments(step, heads, dtype="float32"):
    seq, pos = (np.array(x, "int32") for x in STEPS[step])
    return random((len(seq), heads, SIZE), dtype), *POOLS, TABLE, seq, pos


def reference(q, k, v, *indices, window=None):
    return gathered(*map(wide, (q, k, v)), *indices, np, window)


def with_unused_slots_spoiled(q, k, v, table, seq, pos):
    """Slots past each sequence's end hold NaN, and its unused entries of the table -1."""
    k, v, table = k.copy(), v.copy(), table.copy()
    for each in range(SEQUENCES):
        end = pos[seq == each].max(initial=-1) + 1
        unused = np.arange(end, BLOCKS * PAGE)
        for pool in (k, v):
            pool[table[each, unused // PAGE], unused % PAGE] = np.nan
        table[each, -(-end // PAGE) :] = -1
    return q, k, v, table, seq, pos


def test_any_order_of_sequences_is_right(target):
    heads, window = KV_HEADS, 40
    program = traced(lambda *x: gathered(*x, window=window), heads, "float16")
    executable = fw.compile(program, target=target, strict=True)
    for step in STEPS:
        args = arguments(step, heads, "float16")
        assert_close(executable(*with_unused_slots_spoiled(*args)), reference(*args, window=window))
        kinds = [kernel.kind for kernel in executable.explain(*args).kernels]
        assert kinds == ["attention"] * (1 if "cpu" in target or len(args[0]) <= 16 else 2)


def test_the_cuda_kernel_takes_the_tokens_that_share_no_tile(cuda_cpp, monkeypatch):
    """With so few blocks, each has several tokens to test, and in the second step to compute."""
    monkeypatch.setattr(attention_configs, "SPARSE_BLOCKS", 0)
    executable = fw.compile(traced(gathered, 8, "float16"), target="cuda", strict=True)
    for step in "mixed", "shuffled":
        args = arguments(step, 8, "float16")
        assert_close(executable(*with_unused_slots_spoiled(*args)), reference(*args))


def test_many_tokens_get_taller_tiles(cuda_cpp, monkeypatch):
    monkeypatch.setattr(compiler, "TALL_TILE_TOKENS", 40)
    executable = fw.compile(traced(gathered, 8, "float16"), target="cuda", strict=True)
    for step, rows in ("shuffled", 64), ("mixed", 128 if backend_for("cuda").gpu.has_wgmma else 64):
        args = arguments(step, 8, "float16")
        assert f"Flash attention: {rows} rows" in executable.explain(*args).kernels[0].code
    assert_close(executable(*with_unused_slots_spoiled(*args)), reference(*args))


@pytest.fixture(scope="module")
def dense():
    def function(q, k, v, pos):
        return attend(fw, q, k, v, fw.arange(k.shape[1]) <= pos[:, None]).swapaxes(0, 1)

    cache = fw.spec((KV_HEADS, "keys", SIZE), "float16")
    specs = fw.spec((6, "tokens", SIZE)), cache, cache, fw.spec(("tokens",), "int32")
    return fw.compile(fw.trace(function, *specs), target="cpu")


@pytest.mark.parametrize("spelling", [gathered, heads_first, masked])
def test_a_cpu_gives_the_bits_of_dense_attention(spelling, dense):
    executable = fw.compile(traced(spelling, 6), target="cpu", strict=True)
    for step in STEPS:
        q, k, v, table, seq, pos = args = arguments(step, 6)
        got = executable(*with_unused_slots_spoiled(*args))
        assert_close(got, reference(*args))
        for each in np.unique(seq):
            own = (x[table[each]].reshape(-1, KV_HEADS, SIZE).swapaxes(0, 1) for x in (k, v))
            want = dense(q[seq == each].swapaxes(0, 1), *own, pos[seq == each])
            np.testing.assert_array_equal(got[seq == each], want)
    assert any("share their tiles" in x for x in executable.explain(*args).kernels[0].notes)
    fw.verify(executable, *args)


def test_an_id_out_of_range_is_reported():
    q, k, v, table, seq, pos = arguments("mixed", 6)
    seq[7] = SEQUENCES
    with pytest.raises(fw.Error, match="out of"):
        fw.compile(traced(gathered, 6), target="cpu")(q, k, v, table, seq, pos)


def test_keys_that_depend_on_the_token_itself_are_not_shared():
    def scaled(q, k, v, table, seq, pos, xp=fw):
        k, v = (x[table[seq]].reshape(q.shape[0], -1, KV_HEADS, SIZE) for x in (k, v))
        v = v * xp.arange(q.shape[0]).astype(q.dtype)[:, None, None, None]
        return attend(xp, q[:, :, None], k.swapaxes(1, 2), v.swapaxes(1, 2), True)

    q, k, v, *indices = args = arguments("mixed", 2)
    executable = fw.compile(traced(scaled, 2), target="cpu", strict=True)
    assert_close(executable(*args), scaled(*map(wide, (q, k, v)), *indices, np))


def test_gathered_keys_that_must_be_written_are_reported():
    def append(q, k, v, table, seq, pos):
        k = k.at[table[0, 0], 0].set(q[0, :KV_HEADS])
        keys, values = (x[table[0]].reshape(-1, KV_HEADS, SIZE) for x in (k, v))
        keys = keys.at[pos].set(q[:, :KV_HEADS])
        return attend(fw, q.swapaxes(0, 1), keys.swapaxes(0, 1), values.swapaxes(0, 1), True)

    with pytest.raises(fw.FusionError, match="a copy of keys or values"):
        fw.compile(traced(append, 6), target="cpu", strict=True)


def test_ragged_sigmoid_attention_stores_no_scores():
    def sigmoid(q, k, v, table, seq, pos, xp=fw):
        k, v = (x[table[seq]].reshape(q.shape[0], -1, KV_HEADS, SIZE) for x in (k, v))
        k, v = (xp.repeat(x.swapaxes(1, 2), 3, 1) for x in (k, v))
        visible = xp.arange(k.shape[2]) <= pos[:, None, None, None]
        return xp.where(visible, 1 / (1 + xp.exp(q[:, :, None] @ k.mT)), 0) @ v

    program, args = traced(lambda *args: sigmoid(*args), 6), arguments("mixed", 6)
    exe = fw.compile(program, target="cpu", strict=True)
    assert_close(exe(*args), sigmoid(*map(wide, args[:3]), *args[3:], np), 1e-4)
    assert exe.explain(*args).launches == 1
