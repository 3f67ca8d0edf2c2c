"""The run time for NVIDIA's GPUs, on a stand-in for the driver. Kernels are interpreted."""

import gc
import inspect
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.backends import targets
from fusewright.backends.cuda.runtime import api, device, launch, memory
from fusewright.backends.cuda.runtime.memory import CudaArray
from fusewright.backends.torch_memory import TorchMemory
from fusewright.backends.triton.binaries import pointees
from fusewright.bench.jobs import jobs_for
from fusewright.driver.executable import runner_of
from tests import ROOT
from tests.conftest import HAS_GPU
from tests.support import checkpoints, cuda_driver, engines, foreign, host_cuda
from tests.support.arrays import assert_close, packed, random, unpacked, wide
from tests.support.cuda_driver import Driver, check_small_copies
from tests.support.foreign import CupyArray, JaxArray
from tests.support.lean_start import started

pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton does not interpret where there is a GPU")
CUPY_STREAM, SIDE_STREAM = 77, 55
X = random((3, 5))


@pytest.fixture
def driver(monkeypatch):
    foreign.install(monkeypatch, CUPY_STREAM)
    yield host_cuda.install(monkeypatch, (90, 86), 132)
    cuda_driver.forget()


@pytest.fixture
def start_torch(driver, monkeypatch):
    """From its call on, torch seems to have started CUDA, and its tensors to be on the card."""

    def start(stream):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: stream, raising=False)
        device.device_numbered(0).torch = TorchMemory(None)

    return start


def compiled(fn, *args, target="cuda", **options):
    return fw.compile(fw.trace(fn, *args), target=target, **options)


def split_k():
    """A matmul whose blocks share their sums, and its matrix."""
    parts = packed(LONG.shape[1], 16)
    program = fw.trace(lambda x, *w: x @ fw.dequantize(w, "q4f16_0"), LONG, *parts)
    executable = fw.compile(program, target="cuda", bind=dict(enumerate(parts, 1)))
    assert runner_of(executable).sized_for(LONG.shape).queue.counters
    return executable, unpacked(*parts)


LONG = random((4, 8192), "float16")


@pytest.mark.parametrize("has_pools", [True, False])
def test_a_call_gives_back_all_its_memory(driver, has_pools, monkeypatch):
    monkeypatch.setattr(memory, "SPARE_BLOCKS", 0)
    driver.has_pools = has_pools
    executable, matrix = split_k()
    before = dict(driver.allocated)
    assert_close(executable(LONG), wide(LONG) @ matrix)
    assert driver.allocated == before
    assert bool(driver.called("cuMemFreeAsync")) == has_pools
    del executable
    gc.collect()
    assert len(driver.allocated) < len(before)


def test_a_second_small_call_allocates_nothing(driver):
    executable = compiled(lambda x: x + 1, X)
    executable(X)
    driver.calls.clear()
    assert np.array_equal(executable(X * 2), X * 2 + 1)
    assert not driver.called("cuMemAllocFromPoolAsync") + driver.called("cuMemFreeAsync")


def test_arguments_of_every_layout(driver):
    executable = compiled(lambda x, y: x.at[1].set(y * 2), fw.spec(("n", 5)), X[0], donate=0)
    want, out = np.stack([X[0], X[2] * 2, X[2]]), np.zeros((5, 3), np.float32).T
    assert executable(X[::-1][::-1], X[2], out=out) is out
    assert np.array_equal(out, want)
    assert np.array_equal(executable(torch.from_numpy(X), X[2]).numpy(), want)
    assert compiled(lambda x: x + 1, fw.spec(fw.dim("n", min=0)))(X[0, :0]).shape == (0,)


def test_an_unaligned_piece_gets_a_kernel_of_its_own(driver):
    executable = compiled(lambda x: x + 1, X[1])
    placed = runner_of(executable).backend.copy(X)
    for row in (0, 1, 0):
        assert np.array_equal(executable(placed[row]), X[row] + 1)
    assert [x.function.code.unaligned for x in driver.launches] == [[], [1], []]


def test_a_bad_index_is_reported_once(driver):
    executable = compiled(lambda x, ids: x[ids], X, np.arange(2))
    with pytest.raises(fw.Error, match="index 7 is out of range for size 3"):
        executable(X, np.array([0, 7]))
    assert np.array_equal(executable(X, np.array([2, 1])), X[[2, 1]])
    assert len(driver.called("cuMemHostAlloc")) == 1


def test_pinned_memory_that_the_gpu_may_yet_write_is_left_alone(driver):
    backend = targets.backend_for("cuda")
    tokens = backend.copy(np.arange(3))
    driver.is_busy = True
    assert [backend.fetch(tokens).read() for _ in range(2)] == [[0, 1, 2]] * 2
    driver.is_busy = False
    backend.fetch(tokens)
    assert len(driver.called("cuMemHostAlloc")) == 2


def test_small_copies_take_no_copy_engine(driver):
    check_small_copies()
    placed = (backend := targets.backend_for("cuda")).copy(X)
    driver.calls.clear()
    backend.assign(placed, X * 2)
    backend.assign(placed[0], placed[1])
    assert backend.fetch(placed[0]).read() == (X[1] * 2).tolist()
    assert not [x for x in driver.calls if x[0].startswith("cuMemcpy")]


def test_a_recording_is_one_graph_that_holds_its_memory(driver):
    executable, matrix = split_k()
    runner = runner_of(executable)
    placed = runner.backend.copy(LONG)
    replay, (result,) = runner.record(placed)
    launched = len(driver.launches)
    for x in (LONG * 2, -LONG):
        runner.backend.assign(placed, x)
        replay()
        assert_close(np.asarray(result), wide(x) @ matrix)
    assert (len(driver.launches), len(driver.called("cuGraphLaunch"))) == (launched, 2)
    del replay
    assert len(driver.called("cuGraphExecDestroy")) == 1


def test_a_replay_reports_a_bad_index(driver):
    runner = runner_of(compiled(lambda x, ids: x[ids], X, np.arange(2)))
    x, ids = map(runner.backend.copy, (X, np.arange(2)))
    replay, _ = runner.record(x, ids)
    runner.backend.assign(ids, np.array([1, 9]))
    with pytest.raises(fw.Error, match="index 9 is out of range"):
        replay()


def test_verify_and_saved_files(driver, tmp_path):
    executable = compiled(lambda x, w: x @ w, X, X.T, bind={1: X.T})
    fw.verify(executable, X)
    executable.save(tmp_path / "saved")
    assert_close(fw.load(tmp_path / "saved")(X), wide(X) @ X.T)


def test_a_model_decodes_through_the_switch_to_torch(driver, start_torch, tmp_path):
    def tokens(model):
        model._engine.submit(jobs := jobs_for(model, [[5, 9]], 7, {}))
        for count in range(1, 8):
            model._engine.wait(lambda: jobs[0].writer.count >= count or jobs[0].is_done)  # noqa: B023
            yield jobs[0].sequence.tokens[1 + count]

    folder = checkpoints.save(tmp_path, num_hidden_layers=1)
    want, got = (tokens(fw.load_model(folder, target=x)) for x in ("cpu", "cuda"))
    first = [next(got), next(got)]
    driver.calls.clear()
    first.append(next(got))
    # The host waits only for the tokens of the step before the one that it has just queued.
    assert len(driver.called("cuGraphLaunch")) == len(driver.called("cuEventSynchronize")) == 1
    assert not driver.called("cuStreamSynchronize")
    start_torch(SIDE_STREAM)
    assert [*first, *got] == [*want]
    assert {x[-1] for x in driver.called("cuGraphLaunch")} == {0, SIDE_STREAM}


def test_drafts_are_verified_in_graphs(driver, tmp_path, monkeypatch):
    engines.guess_freely(monkeypatch)
    folder = checkpoints.save(tmp_path, num_hidden_layers=1)
    want = fw.load_model(folder, target="cpu", draft="none").generate([5, 9], max_tokens=6)
    got = fw.load_model(folder, target="cuda", draft=folder).generate([5, 9], max_tokens=6)
    assert got.token_ids == want.token_ids and got.accepted_tokens > 1


def test_memory_from_before_torch_is_freed_after_its_use_on_torchs_stream(driver, start_torch):
    executable = compiled(lambda x, w: x * w, X, X, bind={1: X})
    assert type(runner_of(executable).weights[0]) is CudaArray
    start_torch(SIDE_STREAM)
    driver.calls.clear()
    assert np.array_equal(executable(torch.from_numpy(X)), X * X)
    assert driver.launches[-1].stream == SIDE_STREAM
    assert not driver.called("cuMemAllocFromPoolAsync")
    ((event, stream),) = driver.called("cuEventRecord")
    del executable
    gc.collect()
    calls = [x for x in driver.calls if x[0] in ("cuStreamWaitEvent", "cuMemFreeAsync")]
    assert stream == SIDE_STREAM and calls[0] == ("cuStreamWaitEvent", 0, event, 0)
    assert calls[-1][0] == "cuMemFreeAsync"


def test_the_callers_capture_waits_for_nothing_and_has_counters_of_its_own(driver, start_torch):
    start_torch(SIDE_STREAM)
    (matmul, _), gather = split_k(), compiled(lambda x, ids: x[ids], X, np.arange(2))
    x = torch.from_numpy(LONG)
    driver.launches.clear()
    matmul(x), matmul(x)
    driver.capturing[SIDE_STREAM] = []
    matmul(x), matmul(x)
    at = len(pointees(driver.launches[0].function.code.kernel)) - 2
    first, second, *captured = (x.arguments[at] for x in driver.launches)
    assert first == second and len({first, *captured}) == 3
    gather(torch.from_numpy(X), torch.tensor([0, 7]))
    assert not driver.called("cuEventSynchronize")


@pytest.mark.parametrize("number", [0, 1])
def test_a_new_thread_keeps_its_choice_of_card(driver, number):
    def call():
        return executable(X), driver.contexts

    executable = compiled(lambda x: x + 1, X, target=f"cuda:{number}")
    with ThreadPoolExecutor(1) as thread:
        got, contexts = thread.submit(call).result()
    assert np.array_equal(got, X + 1) and contexts == [[1], []][number]
    assert driver.launches[-1].function.context == number + 1


def test_the_card_is_the_one_that_another_library_chose(driver):
    first = compiled(lambda x: x + 1, X)
    driver.cuCtxSetCurrent(2)
    second = compiled(lambda x: x * 2, X)
    assert (first.target, second.target) == ("cuda:0", "cuda:1")
    moved = runner_of(first).backend.copy(X)
    assert np.array_equal(second(first(moved)), (X + 1) * 2) and driver.contexts == [2]


def test_a_forked_child_is_refused_and_frees_nothing(driver, monkeypatch):
    executable = compiled(lambda x, w: x * w, X, X, bind={1: X})
    monkeypatch.setattr(api, "_is_started", True)
    if not (child := os.fork()):
        try:
            driver.calls.clear()
            with pytest.raises(fw.Error, match="before this process forked"):
                executable(X)
            with pytest.raises(fw.Error, match="before this process forked"):
                compiled(lambda x: x, X)
            del executable
            gc.collect()
            os._exit(len(driver.calls))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(executable(X), X * X)


@pytest.mark.parametrize("size", [1 << 14, 1 << 20])
def test_too_little_memory_gives_the_bytes(driver, size):
    executable = compiled(lambda x: x[:, None] * x, fw.spec("n"))
    with pytest.raises(
        fw.Error, match=f"cuda:0 is out of memory: {4 * size**2} more bytes"
    ) as info:
        executable(np.ones(size, np.float32))
    assert isinstance(info.value, MemoryError)


@pytest.mark.parametrize("target", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("version", "advice"),
    [
        (11080, r"supports CUDA 11\.8.*\nhint: update it to release 580, or use target"),
        (12040, r"supports CUDA 12\.4.*\nhint: .* pip install 'cuda-bindings\[all\]==12\.\*'"),
        (None, r"needs cuda-bindings\nhint: pip install 'fusewright\[gpu\]'"),
    ],
)
def test_a_card_that_cannot_be_used_is_not_passed_over(
    driver, monkeypatch, target, version, advice
):
    driver.version = version
    if not version:
        monkeypatch.setitem(sys.modules, api.BINDINGS, None)
    with pytest.raises(fw.Error, match=advice):
        targets.backend_for(target)


def test_auto_does_not_take_the_cpu_where_cuda_cannot_start_after_a_fork(driver, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(fw.Error, match="forked child"):
        patch.setattr(api, "_probe", lambda: (3, 0))
        targets.backend_for("auto")


def test_without_triton_only_auto_takes_the_cpu(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert targets.backend_for("auto").name.startswith("cpu")
    for target in ("cuda", "cuda:sm_80"):
        with pytest.raises(fw.Error, match=r"needs triton\nhint: pip install"):
            targets.backend_for(target)


def test_cards_are_chosen_by_number_or_architecture(driver):
    names = {x: targets.backend_for(x).name for x in ("auto", "cuda:1", "CUDA:sm_86", "cuda:sm_75")}
    assert [*names.values()] == ["cuda:0", "cuda:1", "cuda:1", "cuda:sm_75"]
    for target, problem in (("cuda:2", "there is no cuda:2"), ("cuda:sm_85", "did you mean")):
        with pytest.raises(fw.Error, match=problem):
            targets.backend_for(target)


def test_a_file_that_is_saved_with_no_card_opens_on_that_card(driver, monkeypatch, tmp_path):
    driver.capabilities = (90,)
    executable = compiled(lambda x, w: x * w, X, X, bind={1: X}, target="cuda:sm_86")
    assert executable.explain().launches == 1
    with pytest.raises(fw.Error, match="no device for target 'cuda:sm_86'"):
        executable(X)
    executable.save(tmp_path / "saved")
    with pytest.raises(fw.Error, match="made for sm_86, and this machine has no such card"):
        fw.load(tmp_path / "saved")
    driver.capabilities = (90, 86)
    driver.run = lambda launched: None  # The interpreter cannot run inline PTX.
    assert fw.load(tmp_path / "saved").target == "cuda:1"


@pytest.mark.parametrize("size", [47 << 10, 48 << 10, 200 << 10])
def test_a_cubin_is_launched_as_it_asks(driver, size):
    card = device.device_numbered(0)
    driver.run = lambda launched: None
    with card.context.current():
        function = card.function(launch.Cubin(b"code", "name", 96, size, True, 2))
        card.launcher.launch([(function, 7, [(1, 16), (0, 0)], (5, 1 << 40))], [256, 512], 9)
    ((found, *shape, arguments),) = driver.launches
    assert (found.symbol, *shape) == (b"name", 7, 96, size, True, 9)
    assert arguments[:6] == [528, 256, 5, 1 << 40, 0, 0]


@pytest.mark.parametrize("kind", [CupyArray, JaxArray])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "uint8"])
def test_another_librarys_arrays_come_in_with_no_copy(driver, kind, dtype):
    whole = random((4, 5), dtype)
    executable, given = compiled(lambda x: x[::-1], whole[1:]), kind(whole[1:])
    got = executable(given)
    assert type(got) is kind and got.dtype == dtype and np.array_equal(got.data, whole[:0:-1])
    assert driver.launches[-1].arguments[1] == whole[1:].ctypes.data and given.lent_to == [1]
    assert not [x for x in driver.calls if x[0].startswith("cuMemcpy")]


@pytest.mark.parametrize("out", [None, CupyArray(np.zeros_like(X))])
def test_cupys_stream_waits_for_the_call(driver, start_torch, out):
    start_torch(SIDE_STREAM)
    executable, given = compiled(lambda x: x + 1, X), CupyArray(X)
    got = executable(given, out=out)
    assert driver.launches[-1].arguments[0] == got.data.ctypes.data
    *_, (event, stream) = driver.called("cuEventRecord")
    assert stream == SIDE_STREAM and given.lent_to == [SIDE_STREAM]
    assert driver.calls[-2] == ("cuStreamWaitEvent", CUPY_STREAM, event, 0)


def test_the_host_waits_before_jax_may_free_an_argument(driver):
    compiled(lambda x: x + 1, X)(JaxArray(X), out=CupyArray(np.zeros_like(X)))
    assert "cuStreamSynchronize" in [x[0] for x in driver.calls[-4:]]


@pytest.mark.parametrize("target", ["cuda", "cuda:1", "cpu"])
def test_strided_and_distant_arrays_are_copied(driver, target):
    executable, out = compiled(lambda x: x + 1, X, target=target), np.zeros((5, 3), np.float32).T
    for kind in (CupyArray, JaxArray):
        got = executable(kind(np.asfortranarray(X)))
        assert type(got) is kind and np.array_equal(got.data, X + 1)
    executable(CupyArray(X), out=CupyArray(out))
    assert np.array_equal(out, X + 1)


def test_only_cupys_arrays_are_written_to(driver):
    executable = compiled(lambda x: x.at[0].set(0), X, donate=0)
    want, mutable, immutable = X * [[0], [1], [1]], CupyArray(X.copy()), JaxArray(X.copy())
    assert executable(mutable) is mutable and np.array_equal(mutable.data, want)
    assert np.array_equal(executable(immutable).data, want) and np.array_equal(immutable.data, X)
    strided = executable(CupyArray(np.asfortranarray(X)))
    assert type(strided) is CupyArray and np.array_equal(strided.data, want)
    with pytest.raises(fw.Error, match="`out` is read-only"):
        executable(mutable, out=immutable)


@pytest.mark.parametrize("kind", [CupyArray, JaxArray])
def test_another_librarys_arrays_may_be_bound_and_verified(driver, kind):
    executable = compiled(lambda x, w: x @ w, X, X.T, bind={1: kind(X.T)})
    assert_close(executable(X), wide(X) @ X.T)
    fw.verify(executable, kind(X))


@pytest.mark.parametrize(
    ("job", "needs", "pdl"),
    [
        ("program", [], [True]),
        (ROOT / "tests/stored/1/cuda/sm_90.fw", ["triton"], [True, True]),
        # A matmul that starts a chain of slots gives up PDL.
        (ROOT / "tests/stored/2/cuda/sm_90.fw", [], [False, True]),
    ],
)
def test_a_cold_start_imports_no_torch_and_a_warm_one_no_triton(job, needs, pdl, tmp_path):
    cold, warm = (started("stand-in", job, tmp_path / "cache") for _ in range(2))
    assert (cold["target"], cold["imported"], warm["imported"]) == ("cuda:0", needs, [])
    assert all(x["is_elf"] for x in warm["ran"]) and [x["pdl"] for x in warm["ran"]] == pdl


def test_the_real_bindings_have_all_that_the_run_time_calls():
    real = pytest.importorskip(api.BINDINGS)
    source = "".join(x.read_text() for x in Path(api.__file__).parent.glob("*.py"))
    for name in set(re.findall(r"cu\.(cu[A-Z]\w+)", source)):
        taken = inspect.signature(getattr(Driver, f"do{name[2:]}")).parameters
        wanted = inspect.signature(getattr(real, name)).parameters
        assert "args" in taken or len(taken) - 1 == len(wanted), name
    for kind, member in re.findall(r"cu\.(CU\w+)\.(CU_\w+)", source):
        assert hasattr(getattr(real, kind), member)
