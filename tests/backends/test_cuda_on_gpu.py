"""The run time for NVIDIA's GPUs on a real one: with no torch, and beside torch, CuPy and JAX."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.backends.cuda.runtime import api, base, context, device, memory
from fusewright.driver.executable import runner_of
from fusewright.ir.dtypes import U8
from tests import ROOT
from tests.support import checkpoints
from tests.support.arrays import assert_close, packed, random, softmax, unpacked, wide
from tests.support.cuda_driver import check_small_copies
from tests.support.lean_start import started

pytestmark = pytest.mark.gpu
X = random((300, 500))
SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;);
}"""


@pytest.fixture
def torch_is(monkeypatch):
    """Takes whether the run time sees that torch has started CUDA."""

    def set_to(active):
        torch.cuda.init()
        for module in (context, device, base):
            monkeypatch.setattr(module, "torch_is_active", lambda: active)

    return set_to


@pytest.fixture(params=["with torch", "without torch"])
def either_way(request, torch_is):
    torch_is(request.param == "with torch")


@pytest.fixture
def cupy(either_way):
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(either_way, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def compiled(fn, *args, **options):
    return fw.compile(fw.trace(fn, *args), target="cuda", **options)


def quantized_matmul():
    parts = packed(4096, 512)
    rows = fw.spec(("rows", 4096), "float16")
    program = fw.trace(lambda x, *w: x @ fw.dequantize(w, "q4f16_0"), rows, *parts)
    return program, dict(enumerate(parts, 1)), unpacked(*parts)


def test_a_model_runs_with_no_torch_and_starts_warm_with_no_triton(tmp_path):
    folder = checkpoints.save(tmp_path / "model")
    cold, warm = (started("real", folder, tmp_path / "cache") for _ in range(2))
    assert (cold["target"], cold["imported"], warm["imported"]) == ("cuda:0", ["triton"], [])
    torch.cuda.init()
    model = fw.load_model(folder, quantization="q4f16_0", target="cuda")
    want = model.generate("Hi", max_tokens=12, temperature=0.8, seed=0)
    assert cold["result"] == warm["result"] == want


def test_a_stored_file_runs_with_no_torch(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or an H200")
    ran = started("real", ROOT / "tests/stored/1/cuda/sm_90.fw", tmp_path)
    assert ran["imported"] == ["triton"] and np.allclose(ran["result"], 1)


def run_script(script, *args, **variables):
    subprocess.run([sys.executable, "-c", script, *args], env=os.environ | variables, check=True)


def test_torch_may_start_in_the_middle_of_a_stream_of_text(tmp_path):
    script = """if True:
        import sys, fusewright as fw
        model = fw.load_model(sys.argv[1], target="cuda")
        want = model.generate("Hi", max_tokens=20, temperature=0)
        pieces = model.stream("Hi", max_tokens=20, temperature=0)
        first = next(pieces)
        assert "torch" not in sys.modules
        import torch
        with torch.cuda.stream(torch.cuda.Stream()):
            assert first + "".join(pieces) == want
            assert model.generate("Hi", max_tokens=20, temperature=0) == want
    """
    run_script(script, checkpoints.save(tmp_path))


def test_a_forked_child_is_refused(either_way):
    executable = compiled(lambda x, w: x * w, X, X, bind={1: X})
    if not (child := os.fork()):
        try:
            executable(X)
        except fw.Error as error:
            os._exit("before this process forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(executable(X), X * X)


def test_new_threads_may_call_and_record_at_once(either_way):
    program, bind, matrix = quantized_matmul()
    executable = fw.compile(program, target="cuda", bind=bind)
    runner = runner_of(executable)

    def work(seed):
        x = random((1 + seed, 4096), "float16", seed)
        replay, (result,) = runner.record(runner.backend.copy(x))
        for _ in range(20):
            replay()
            assert np.array_equal(executable(x), result.tolist())
        assert_close(executable(x), wide(x) @ matrix)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_small_copies(either_way):
    check_small_copies()


def test_a_bad_index_and_too_little_memory_are_reported(either_way):
    gather = compiled(lambda x, ids: x[ids], X, np.arange(2))
    with pytest.raises(fw.Error, match="index 700 is out of range for size 300"):
        gather(X, np.array([0, 700]))
    with pytest.raises(fw.Error, match=f"out of memory: {4 << 40} more bytes"):
        compiled(lambda x: x[:, None] * x, fw.spec("n"))(np.ones(1 << 20, np.float32))
    assert np.array_equal(gather(X, np.array([5, 1])), X[[5, 1]])


def test_weights_from_before_torch_outlast_their_use_on_its_stream(torch_is):
    torch_is(False)
    executable = compiled(lambda x, w: x * w, X, X, bind={1: X})
    pool = device.device_numbered(0).pool
    torch_is(True)
    x = torch.from_numpy(X).cuda()
    executable(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        got = executable(x)
    del executable
    gc.collect()
    for each in [pool.empty(X.shape, X.dtype) for _ in range(4)]:
        api.ok(api.driver().cuMemsetD8Async(each.address, 0, each.nbytes, 0))
    torch.cuda.synchronize()
    assert np.array_equal(got.cpu(), X * X)


def test_memory_may_be_collected_during_the_callers_capture(torch_is):
    torch_is(False)
    runner = runner_of(compiled(lambda x, w: x * w, X, X, bind={1: X}))
    doomed = [runner, runner.record(runner.backend.copy(X))]
    del runner
    torch_is(True)
    kept, x = compiled(lambda x: x + 1, X), torch.from_numpy(X).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doomed.clear()
        gc.collect()
        got = kept(x)
    graph.replay()
    assert np.array_equal(got.cpu(), X + 1)


def test_a_card_with_no_pools(monkeypatch, torch_is):
    torch_is(False)
    monkeypatch.setattr(memory, "attribute", lambda number, name: 0)
    card = device.device_numbered(0)
    card.fill(placed := memory.Pool(card.context).empty([X.nbytes], U8), X)
    assert np.asarray(placed).tobytes() == X.tobytes()


def test_a_file_that_is_saved_with_no_card_runs_on_one(tmp_path):
    script = """if True:
        import sys, fusewright as fw
        from tests.campaigns.cards import matmul
        program, bind = matmul("q4f16_0", "float16")
        executable = fw.compile(program, target=sys.argv[1], bind=bind)
        assert executable.target == sys.argv[1]
        executable.save(sys.argv[2])
    """
    from tests.campaigns.cards import matmul

    target = "cuda:sm_{}{}".format(*torch.cuda.get_device_capability())
    run_script(script, target, tmp_path / "saved", CUDA_VISIBLE_DEVICES="")
    program, bind = matmul("q4f16_0", "float16")
    loaded, here = fw.load(tmp_path / "saved"), fw.compile(program, target=target, bind=bind)
    for rows in (1, 5, 300):
        x = random((rows, 2048), "float16")
        assert_close(loaded(x), here(x), 1e-5)


TYPES = pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "bool", "int8", "uint32"]
)


@TYPES
def test_cupy_arrays_of_any_layout(cupy, dtype):
    data = random((7, 5), dtype)
    executable, x = compiled(lambda x: x[::-1], fw.spec(("m", "n"), dtype)), cupy.asarray(data)
    for piece in (lambda x: x, lambda x: x[1:], lambda x: x.T, lambda x: x[::-2, 1:]):
        got = executable(piece(x))
        assert type(got) is cupy.ndarray and np.array_equal(got.get(), piece(data)[::-1])
    assert runner_of(executable).backend.view(x[1:]).address == x[1:].data.ptr
    for out in (cupy.empty_like(x), cupy.empty((5, 7), dtype).T):
        assert executable(x, out=out) is out and np.array_equal(out.get(), data[::-1])


def test_a_call_keeps_its_place_in_cupys_stream(cupy):
    executable, spin = compiled(lambda x: x + 1, X), cupy.RawKernel(SPIN, "spin")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(X.shape, "float32")
        (executable(x) * 2).fill(0)
        spin((1,), (1,), (np.int64(200_000_000),))
        x.fill(4)
        assert (executable(x).get() == 5).all()
        with cupy.cuda.Stream.null:
            spin((1,), (1,), (np.int64(200_000_000),))
        doubled = executable(x) * 2
        x.fill(7)
        assert not stream.done and (doubled.get() == 10).all()


def test_cupy_arrays_may_be_donated_bound_and_verified(cupy):
    x, w = cupy.asarray(X), cupy.asarray(X)
    assert compiled(lambda x: x.at[0].set(0), X, donate=0)(x) is x and not x[0].any()
    executable = compiled(lambda x, w: x * w, X, X, bind={1: w})
    assert np.array_equal(executable(X), X * X)
    fw.verify(executable, w)
    assert np.array_equal(fw.jit(fw.negative, target="cpu")(w).get(), -X)
    with pytest.raises(fw.Error, match=f"out of memory: {4 << 40} more bytes"):
        compiled(lambda x: x[:, None] * x, fw.spec("n"))(cupy.ones(1 << 20, "float32"))


def test_pinned_memory_may_change_once_the_call_returns(cupy):
    import cupyx

    executable, x = compiled(lambda x, y: x + y, X, X), cupy.zeros(X.shape, "float32")
    (pinned := cupyx.empty_pinned(X.shape, "float32"))[...] = X
    executable(x, pinned)
    cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(200_000_000),))
    got = executable(x, pinned)
    pinned.fill(0)
    assert np.array_equal(got.get(), X)


@TYPES
def test_jax_arrays(jax, dtype):
    data = random((7, 5), dtype)
    x = jax.numpy.asarray(data)
    executable = compiled(lambda x: (x[::-1], x[0, 0], x[:0]), data)
    results = executable(x)
    executable(jax.numpy.zeros_like(x))
    for got, want in zip(results, (data[::-1], data[0, 0], data[:0]), strict=True):
        assert isinstance(got, jax.Array) and got.devices() == x.devices()
        assert got.dtype == dtype and np.array_equal(got, want)
    assert runner_of(executable).backend.view(x).address == x.unsafe_buffer_pointer()


def test_a_call_waits_for_jax_and_never_writes_to_its_arrays(jax):
    slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, x: x + 1, x))
    zeros = jax.numpy.zeros((2048, 2048))
    executable = compiled(lambda x: x.at[0].set(0), zeros, donate=0)
    for _ in range(2):
        got = executable(x := slowly(zeros))
        assert (x == 3000).all() and (got[1:] == 3000).all() and not got[0].any()
    with pytest.raises(fw.Error, match="`out` is read-only"):
        executable(x, out=zeros)
    assert np.array_equal(fw.jit(fw.negative, target="cpu")(x), -x)
    assert np.array_equal(compiled(lambda x, w: x * w, x, x, bind={1: got})(x), x * got)


@pytest.mark.parametrize("shifts", [(1, 0), (0, 1), (4, 2)])
def test_decode_attention_on_slices_that_are_not_aligned(shifts):
    def sliced(x, shift):
        flat = torch.zeros(x.size + shift, dtype=torch.float16, device="cuda")
        return flat[shift:].view(x.shape).copy_(torch.from_numpy(x))

    q, k, v = (random((2, n, 64), "float16", i) for i, n in enumerate((1, 700, 700)))
    exe = fw.compile(fw.trace(lambda q, k, v: fw.softmax(q @ k.mT / 8) @ v, q, k, v), target="cuda")
    got = exe(sliced(q, shifts[0]), sliced(k, shifts[1]), sliced(v, 0))
    assert_close(got.cpu().numpy(), softmax(wide(q) @ wide(k).mT / 8) @ wide(v), 4e-3)
