"""`fw.verify` names the kernel in which a fault was planted, and is silent about right ones."""

import gc
import importlib
import os
import runpy
import subprocess
import sys
import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fusewright as fw
from fusewright.backends import schedule
from fusewright.backends.targets import backend_for
from fusewright.cli import app
from fusewright.driver import provenance
from fusewright.driver.executable import runner_of
from fusewright.driver.runner import Runner
from fusewright.ir import build
from fusewright.ir.expr import find
from fusewright.ir.index import clamp
from fusewright.ir.ops import Fold, Op
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.spec import Attention, Contraction, Loop, Sort, Store
from fusewright.ir.spec_text import format_spec
from fusewright.passes.recognize import attention
from fusewright.passes.weights import packing
from fusewright.verifier import reference, reproducer, thinning
from tests.conftest import HAS_GPU
from tests.driver.test_workloads import OWN, WORKLOADS, arguments, compiled
from tests.support.arrays import BF16, packed, random

pytestmark = pytest.mark.filterwarnings("ignore::fusewright.SourceWarning")


def is_last(*loops):
    tests = [build.op(Op.EQ, build.index(x), build.index(x.extent - 1)) for x in loops]
    return tests[0] if len(tests) == 1 else build.op(Op.AND, tests[0], is_last(*loops[1:]))


def nudged(stores, *loops, by=None):
    """The last element is off by one if it is an integer, and else by a few parts of its type."""
    first, dtype = stores[0], stores[0].value.dtype
    by = by or {2: 1.05, 4: 1.002}.get(dtype.itemsize)
    wrong = (
        build.op(Op.XOR, first.value, 1) if dtype.kind == "i" else build.op(Op.MUL, first.value, by)
    )
    return (replace(first, value=build.select(is_last(*loops), wrong, first.value)), *stores[1:])


def wrong_tail(part, by=None):
    if isinstance(part, Loop):
        return replace(part, stores=nudged(part.stores, part.row, part.column))
    if isinstance(part, Attention):
        return replace(part, stores=nudged(part.stores, part.batch, part.row, part.column))
    first, *rest = part.sections
    stores = nudged(first.stores, part.batch, part.row, first.column, by=by)
    return replace(part, sections=(replace(first, stores=stores), *rest))


def short_depth(part):
    zero = build.const(0, part.activation.dtype)
    return replace(part, activation=build.select(is_last(part.depth), zero, part.activation))


def wrong_follower(part):
    return replace(part, tail_loops=(*part.tail_loops[:-1], wrong_tail(part.tail_loops[-1])))


def moved(by):
    """The last element is stored so much further on."""

    def plant(part):
        (store,) = part.stores
        where = store.place.indices[0] + by * (part.column // (part.column.extent - 1))
        return replace(
            part, stores=(Store(build.load(store.place.attr, [clamp(where)]), store.value),)
        )

    return plant


def wrong_order(part):
    return replace(
        part,
        order_store=Store(part.order_store.place, build.index(part.position, np.dtype("int32"))),
    )


def of_kind(kind):
    return lambda part: isinstance(part, kind)


def between(kernel):
    """A launch before the kernel, and one after it that passes its fault on."""

    def function(x, *rest):
        results = kernel(fw.materialize(x * 2), *rest)
        first, *others = results if isinstance(results, tuple) else [results]
        return fw.flip(fw.materialize(first), 0).sum(0), *others

    return function


def chain(x):
    return fw.tanh(x) + 3


def normalize(x):
    return fw.softmax(x) / fw.sqrt(fw.square(x).sum(-1, keepdims=True))


def best(x):
    return fw.topk(x, 3)[1]


def linear(x, words, scales):
    return x @ fw.dequantize((words, scales), "q4f16_0")


def attend(q, k, v):
    visible = fw.arange(k.shape[1]) <= fw.arange(q.shape[1])[:, None] + 20
    return fw.softmax(fw.where(visible, q @ k.mT / 8, -fw.inf)) @ v


def route(x, router):
    return fw.topk(fw.softmax(x @ router), 2)[1]


def experts(x, weights, chosen):
    return fw.einsum("tk,tskn->tsn", x, weights[chosen])


def append(x, cache, places):
    return cache.at[places].set(x + 1)


def quantized(rows, dtype="float16"):
    return random((rows, 256), dtype), *packed(256, 72)


def routed(tokens):
    return (
        random((tokens, 40)),
        random((4, 40, 24)),
        random((tokens, 2), "uint8").astype("int32") % 4,
    )


class Family(NamedTuple):
    kernel: object
    args: tuple
    kind: str
    picks: object
    plant: object = wrong_tail
    options: dict = {}  # noqa: RUF012


MATMUL, BOUND = of_kind(Contraction), {"bind": (1, 2)}
CACHE = random((3, 37)), random((9, 37)), np.array([7, 0, 4])
HEADS = [random((2, n, 16), "float16", seed) for seed, n in enumerate([19, 39, 39])]
FAMILIES = {
    "elementwise": Family(chain, (random((5, 37)),), "map", lambda x: "tanh" in str(x)),
    "reduction": Family(normalize, (random((5, 301)),), "reduction", lambda x: "exp" in str(x)),
    "top-k": Family(best, (random((5, 37)),), "reduction", lambda x: "argmax" in str(x)),
    "one row": Family(linear, quantized(1), "matmul, one row", MATMUL, short_depth, BOUND),
    "few rows": Family(linear, quantized(3), "matmul, few rows", MATMUL, wrong_tail, BOUND),
    "many rows": Family(linear, quantized(70), "matmul, many rows", MATMUL),
    "int8": Family(
        linear,
        quantized(11, "float32"),
        "matmul",
        MATMUL,
        lambda part: wrong_tail(part, by=1.02),  # Half of what quantizing moves a typical element.
        {**BOUND, "activations": "int8"},
    ),
    "attention": Family(attend, HEADS, "attention", of_kind(Attention)),
    "router": Family(
        route, (random((5, 40)), random((40, 6)) / 8), "matmul", MATMUL, wrong_follower
    ),
    "chosen experts": Family(experts, routed(2), "grouped matmul", MATMUL),
    "sorted experts": Family(experts, routed(21), "grouped matmul", MATMUL, short_depth),
    "sort": Family(experts, routed(21), "sort", of_kind(Sort), wrong_order),
    "update": Family(append, CACHE, "map", lambda x: "select" in str(x), options={"donate": 1}),
}


@pytest.fixture
def plant(monkeypatch):
    """Makes a back end generate other code than it was asked for. The list gets those specs."""

    def install(target, picks, change):
        kind, planted = type(backend_for(target)), []
        generate = kind.generate

        def faulty(self, spec):
            if picks(spec.parts[0]):
                spec = replace(spec, parts=(change(spec.parts[0]), *spec.parts[1:]))
                planted.append(format_spec(spec))
            return generate(self, spec)

        monkeypatch.setattr(kind, "generate", faulty)
        return planted

    return install


def made(family, target):
    """The executable and its arguments, which are on the GPU if there is one."""
    options = dict(family.options)
    options["bind"] = bound = {i: family.args[i] for i in options.get("bind", ())}
    executable = fw.compile(
        fw.trace(between(family.kernel), *family.args), target=target, **options
    )
    args = [x.copy() for i, x in enumerate(family.args) if i not in bound]
    return executable, [
        torch.from_numpy(x).cuda() for x in args
    ] if HAS_GPU and target == "cuda" else args


def fault(executable, *args, folder):
    with pytest.raises(fw.VerifyError) as raised:
        fw.verify(executable, *args, reproducer=folder)
    return raised.value


def reproduce(folder, capsys):
    from fusewright.verifier.reproduce import main

    status = main(folder)
    return status, capsys.readouterr().out


def check_family(name, target, plant, folder):
    family = FAMILIES[name]
    executable, args = made(family, target)
    verification = fw.verify(executable, *args)
    assert verification.launches == executable.explain(*args).launches >= 2
    assert verification.elements and not verification.undecided and not verification.notes
    planted = plant(target, family.picks, family.plant)
    executable, args = made(family, target)
    error, kernels = fault(executable, *args, folder=folder), executable.explain(*args).kernels
    assert [error.launch] == [i for i, x in enumerate(kernels) if x.spec in planted]
    assert error.kind == "wrong" and error.kernel.kind.startswith(family.kind)
    line = family.kernel.__code__.co_firstlineno + (2 if name == "attention" else 1)
    assert f"test_verify.py:{line}: return" in str(error)
    assert line in [at.line for at in error.lines]
    given = (x for i, x in enumerate(family.args) if i not in family.options.get("bind", ()))
    assert all(
        np.array_equal(torch.as_tensor(x).cpu(), y) for x, y in zip(args, given, strict=True)
    )


@pytest.mark.parametrize("name", [x for x in FAMILIES if x != "int8"])
def test_a_planted_fault_is_found_in_its_own_kernel(name, target, plant, tmp_path):
    check_family(name, target, plant, tmp_path)


def test_a_fault_smaller_than_int8_rounding(plant, tmp_path):
    check_family("int8", "cpu", plant, tmp_path)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_sums_that_a_pass_splits_raise_no_alarm(activations):
    def function(x, codes, x_scales, scales, zeros):
        sums = fw.einsum("mgk,ngk->mng", x.astype("int32"), codes.astype("int32"))
        return (
            x_scales[:, None] * (sums.astype("float32") * scales) - x_scales[:, None] * zeros
        ).sum(2)

    args = [random((n, 3, 32), "int8") for n in (20, 30)]
    args += [random((n, 3), seed=i) for i, n in enumerate((20, 30, 30))]
    assert fw.verify(fw.jit(function, target="cpu", activations=activations), *args).launches == 2


def test_on_opencl(plant, tmp_path, capsys):
    check_family("update", "opencl", plant, tmp_path)
    assert reproduce(tmp_path, capsys)[0] == 1


def test_the_reproducer_runs_by_itself(plant, tmp_path):
    check_family("few rows", "cpu", plant, tmp_path / "new" / "folder")
    (tmp_path / "new" / "folder").rename(moved := tmp_path / "attached")
    run = subprocess.run([sys.executable, moved / "reproduce.py"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
    assert f"element {3 * 72 - 1}: got" in run.stdout and "1 of 1 recorded" in run.stdout
    assert sum(map(os.path.getsize, moved.iterdir())) < 200_000
    assert "void kernel(" in (moved / "report.txt").read_text()


def test_the_reproducer_holds_no_home_folder_and_no_other_source(plant, monkeypatch, tmp_path):
    (home := tmp_path / "alice").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "net.py").write_text('key = "SECRET"; f = lambda x: x * 2 + 1')
    x = random((37,))
    program = fw.trace(runpy.run_path(str(home / "net.py"))["f"], x)
    plant("cpu", of_kind(Loop), wrong_tail)
    fault(fw.compile(program, target="cpu"), x, folder=tmp_path / "out")
    held = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert b"~/net.py:1" in held and b"x * 2 + 1" in held
    assert b"SECRET" not in held and b"alice" not in held


@pytest.mark.parametrize("name", ["few rows", "router", "sorted experts"])
def test_large_inputs_are_thinned_out(name, plant, monkeypatch, tmp_path, capsys):
    family = FAMILIES[name]
    plant("cpu", family.picks, family.plant)
    executable, args = made(family, "cpu")
    fault(executable, *args, folder=tmp_path / "whole")
    monkeypatch.setattr(reproducer, "SMALL_BYTES", 0)
    monkeypatch.setattr(thinning, "SMALL_BYTES", 0)
    fault(executable, *args, folder=tmp_path / "thin")
    whole, thin = (np.load(tmp_path / x / "data.npz") for x in ("whole", "thin"))
    kept = [np.count_nonzero(thin[x]) / np.count_nonzero(whole[x]) for x in whole if x[1].isdigit()]
    assert min(kept) < 0.35 and reproduce(tmp_path / "thin", capsys)[0] == 1


def test_the_reproducer_passes_with_a_right_kernel(target, plant, monkeypatch, tmp_path, capsys):
    x = random((37,)).astype(BF16)
    program = fw.trace(chain, x)
    right = fw.compile(program, target=target)
    plant(target, of_kind(Loop), wrong_tail)
    wrong = fw.compile(program, target=target)
    fault(wrong, x, folder=tmp_path)
    assert reproduce(tmp_path, capsys)[0] == 1
    loaded = fw.load(tmp_path / "kernel.fw")
    mended = fw.Executable(
        Runner(
            runner_of(right).backend,
            replace(runner_of(loaded).compiled, kernels=runner_of(right).compiled.kernels),
            [],
        )
    )
    monkeypatch.setattr(fw, "load", lambda *_, **__: mended)
    assert reproduce(tmp_path, capsys)[0] == 0


def test_an_element_left_unwritten(plant, tmp_path):
    x = random((37,))
    plant("cpu", of_kind(Loop), moved(1))
    assert "at [36] got nan" in str(
        fault(fw.compile(fw.trace(chain, x), target="cpu"), x, folder=tmp_path)
    )


@pytest.mark.parametrize(("place", "words"), [(8, "at element 333, outside"), (4, "at [5, 0]")])
def test_a_store_too_many(place, words, plant, tmp_path, capsys):
    def overrun(part):
        return replace(part, stores=part.stores + moved(1)(part).stores)

    plant("cpu", of_kind(Loop), overrun)
    args = CACHE[0][:1], CACHE[1].copy(), np.array([place])
    error = fault(
        fw.compile(fw.trace(append, *args), target="cpu", donate=1), *args, folder=tmp_path
    )
    assert "writes where it should not" in str(error) and words in str(error)
    assert np.array_equal(args[1], CACHE[1]) and reproduce(tmp_path, capsys)[0] == 1


def test_a_nan_is_blamed_on_its_maker(target, tmp_path, capsys):
    def function(x):
        safe = fw.materialize(fw.where(x > 0, fw.log(x), x))
        root = fw.materialize(fw.sqrt(safe + 5))
        return root @ root.T

    x = random((4, 20))
    executable = fw.compile(fw.trace(function, x), target=target)
    x[1, 2] = np.nan
    assert "came in with the arguments" in str(fw.verify(executable, x))
    x[3, 19] = -6
    error = fault(executable, x, folder=tmp_path)
    assert (error.kind, error.launch) == ("nan", 1) and "sqrt" in error.kernel.ops
    assert "1 element of" in str(error) and "at [3, 19]" in str(error)
    assert reproduce(tmp_path, capsys)[0] == 1


def test_a_hidden_nan_and_an_overflow(target, tmp_path):
    q, k, v = (x.copy() for x in HEADS)
    q, k[:, 30:], v[:, 30:] = q[:, :5], np.nan, np.nan
    verification = fw.verify(fw.compile(fw.trace(attend, q, k, v), target=target), q, k, v)
    assert not verification.undecided and not verification.notes
    x = np.array([1, 300], "float16")
    overflows = fw.jit(lambda x: fw.sin(fw.materialize(x * x)), target=target)
    error = fault(overflows, x, folder=tmp_path)
    assert (error.kind, error.launch) == ("nan", 1) and "an infinity is among" in str(error)


def test_a_fault_in_repacking(target, monkeypatch, tmp_path, capsys):
    fill = packing.PackedArray.fill

    def one_bit(array, *where):
        loop = fill(array, *where)
        (store,) = loop.stores
        first = build.op(Op.EQ, build.index(store.place.indices[0]), 0)
        flipped = build.op(Op.XOR, store.value, 1) if array.group == 1 else store.value
        return replace(
            loop, stores=(Store(store.place, build.select(first, flipped, store.value)),)
        )

    monkeypatch.setattr(packing.PackedArray, "fill", one_bit)
    monkeypatch.setattr(reproducer, "SMALL_BYTES", 0)
    monkeypatch.setattr(thinning, "SMALL_BYTES", 0)
    executable, args = made(FAMILIES["few rows"], target)
    error = fault(executable, *args, folder=tmp_path)
    assert (error.kind, error.launch) == ("weight", 1) and "1 element of the copy of" in str(error)
    assert reproduce(tmp_path, capsys)[0] == 1


def test_bound_arrays_may_be_freed_or_changed(plant, monkeypatch, tmp_path):
    x, words, scales = quantized(3)
    program = fw.trace(between(linear), x, words, scales)
    small = fw.compile(program, target="cpu", bind={1: words, 2: scales})
    monkeypatch.setattr(provenance, "KEPT_BYTES", 0)
    executable = fw.compile(program, target="cpu", bind={1: words, 2: torch.from_numpy(scales)})
    assert "to `rest1` has" in str(fw.verify(executable, x))
    words[0, 0] += 1
    assert not fw.verify(small, x).notes
    assert "`rest0`, `rest1` has since been freed or changed" in str(fw.verify(executable, x))
    plant("cpu", MATMUL, wrong_tail)
    executable, alive = (
        fw.compile(program, target="cpu", bind={1: words, 2: scales}),
        weakref.ref(words),
    )
    del words
    gc.collect()
    assert alive() is None and fault(executable, x, folder=tmp_path).launch == 1


def test_a_pass_that_changes_the_meaning(monkeypatch, tmp_path):
    as_one_dot = attention.as_one_dot

    def rescaled(*args):
        score, dots = as_one_dot(*args)
        return build.op(Op.MUL, score, 1.1), dots

    monkeypatch.setattr(attention, "as_one_dot", rescaled)
    executable, args = made(FAMILIES["attention"], "cpu")
    error = fault(executable, *args, folder=tmp_path)
    assert error.kernel.kind == "attention" and "what the program says" in str(error)


def test_temporaries_that_overlap(monkeypatch, tmp_path, capsys):
    def function(x):
        first = fw.materialize(x * 2)
        return fw.materialize(fw.flip(first, 0) + 1) + fw.roll(first, 1, 0)

    place = schedule._place_temporaries
    monkeypatch.setattr(
        schedule,
        "_place_temporaries",
        lambda *args: (dict.fromkeys(place(*args)[0], 0), place(*args)[1]),
    )
    error = fault(fw.jit(function, target="cpu"), random((37,)), folder=tmp_path)
    assert (error.kind, error.launch, error.kernel) == ("plan", None, None)
    assert reproduce(tmp_path, capsys)[0] == 1


def test_what_is_expected_is_what_evaluate_gives(plant, monkeypatch, tmp_path):
    """In many blocks, too."""
    monkeypatch.setattr(reference, "BLOCK", 2048)
    args = quantized(70)
    program = fw.trace(linear, *args)
    assert fw.verify(fw.compile(program, target="cpu"), *args).elements == 70 * 72
    plant("cpu", MATMUL, short_depth)
    fault(fw.compile(program, target="cpu"), *args, folder=tmp_path)
    data = np.load(tmp_path / "data.npz")
    positions = data["positions"] - 256 // 2
    assert np.array_equal(data["expected"], fw.evaluate(program, *args).reshape(-1)[positions])


def test_ties_raise_no_alarm(target):
    def function(x, table):
        shares, chosen = fw.topk(fw.softmax(x), 2)
        return (table[chosen] * shares[..., None]).sum(1), fw.argmax(x, -1)

    x, table = random((6, 8), "float16"), random((8, 5), "float16")
    x[:2] = 0.1
    x[2, :3] = 3, np.nextafter(np.float16(3), 4), 3
    verification = fw.verify(fw.jit(function, target=target), x, table)
    assert verification.undecided <= verification.elements / 2


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_errors_that_lean_one_way_raise_no_alarm(activations):
    def function(x, words, scales):
        return linear(x / 3, words, scales), x.astype("float32").sum()

    x, (words, scales) = np.full((2, 4096), 0.1, "float16"), packed(4096, 16)
    words[:, :8], words[:, 8:12], scales[:] = 0xEEEEEEEE, 0x77777777, 0.0123
    exe = fw.jit(function, target="cpu", activations=activations)
    assert not fw.verify(exe, x, words, scales).undecided


def test_a_long_sum_that_misses_its_last_term(plant, tmp_path):
    def short(part):
        (store,) = part.stores
        (fold,) = find(Op.FOLD, store.value)
        term = build.select(is_last(fold.var), build.const(0, fold.dtype), fold.args[0])
        value = Rewriter(exact={fold: build.fold(Fold.SUM, fold.var, term)})(store.value)
        return replace(part, stores=(Store(store.place, value),))

    x = random((20_011, 4))
    x[-1] = 1.5
    program = fw.trace(lambda x: fw.square(x).sum(0), x)
    right = fw.compile(program, target="cpu")
    steps = np.repeat(np.float32([0.3, 0.7]), [10_000, 10_011])[:, None]
    for given in (x, np.full_like(x, 0.3), steps + 0 * x, np.exp(x * 3)):
        fw.verify(right, given)
    plant("cpu", of_kind(Loop), short)
    assert fault(fw.compile(program, target="cpu"), x, folder=tmp_path).launch == 0


@pytest.mark.parametrize("name", ["attention", "experts", "int4_gemm_zeros"])
def test_silent_on_workloads(name):
    for seq in (0, 1, 19):
        args = arguments(name, WORKLOADS[name].small, seq=seq)
        verification = fw.verify(compiled(name, "cpu"), *args)
        assert bool(verification.elements) == bool(seq)
        assert not verification.undecided and not verification.notes


def test_silent_on_a_whole_model():
    executable = fw.compile(importlib.import_module("mixtral").program(), target="cpu", strict=True)
    args = OWN["mixtral_inputs"](OWN["MIXTRAL_SMALL"], np.random.default_rng(0), batch=3, seq=7)
    verification = fw.verify(executable, *args[:11], *args[15:])
    assert verification.launches > 20 and not verification.undecided and not verification.notes


def test_arguments_by_name(tmp_path):
    def root(x, less):
        return fw.sqrt(x - less)

    small, large = np.ones((2, 5), np.float32) * [[1], [2]]
    for made in fw.jit(root, target="cpu"), fw.compile(fw.trace(root, small, small), target="cpu"):
        assert fw.verify(made, less=small, x=large).elements == 5
        with pytest.raises(fw.VerifyError, match="makes a NaN"):
            fw.verify(made, small, less=large, reproducer=tmp_path)
        with pytest.raises(fw.Error, match="more"):
            fw.verify(made, large, less=small, more=small)


def test_what_cannot_be_verified(tmp_path):
    x = random((37,))
    program = fw.trace(chain, x)
    executable = fw.compile(program, target="cpu")
    executable.save(file := tmp_path / "saved.fw")
    for given, args, words in [
        (fw.load(file), [x], "does not hold its program"),
        (fw.compile(program, target="android-cpu"), [x], "no device for target 'android-cpu'"),
        (program, [x], "takes an executable, but got a Program"),
        (executable, [x[1:]], r"must be float32\[37\]"),
    ]:
        with pytest.raises(fw.Error, match=words):
            fw.verify(given, *args)
    with pytest.raises(fw.Error, match="is a file"):
        fw.verify(executable, x, reproducer=file)
    with pytest.raises(fw.Error, match="index 9 is out of range for size 9"):
        fw.verify(fw.jit(append, target="cpu"), *CACHE[:2], np.array([7, 9, 4]))
    error = fault(fw.jit(fw.log, target="cpu"), x, folder=file / "inside")
    assert error.reproducer is None and "no reproducer could be written" in str(error)


def test_the_command(plant, tmp_path):
    command = ["run", str(WORKLOADS["experts"].path), "--target=cpu", "--size=3", "--verify"]
    run = CliRunner().invoke(app, command)
    assert run.exit_code == 0 and "no fault in" in run.stderr and run.stdout.startswith("result0")
    plant("cpu", lambda x: isinstance(x, Contraction) and x.tail_axis == "row", short_depth)
    run = CliRunner().invoke(app, [*command, f"--reproducer={tmp_path}"])
    assert run.exception.launch == 0 and "experts.mlir:" in str(run.exception) and not run.stdout
    assert (tmp_path / "reproduce.py").exists()


def test_a_reproducer_replaces_only_a_reproducer(plant, tmp_path):
    plant("cpu", lambda x: isinstance(x, Contraction) and x.tail_axis == "row", short_depth)
    command = ["run", str(WORKLOADS["experts"].path), "--target=cpu", "--size=3", "--verify"]
    (mine := tmp_path / "report.txt").write_text("mine")
    folders = tmp_path, tmp_path / "new", tmp_path / "new"
    errors = [CliRunner().invoke(app, [*command, f"--reproducer={x}"]).exception for x in folders]
    assert [x.reproducer for x in errors] == [None, *folders[1:]]
    assert mine.read_text() == "mine" and "report.txt is there already" in str(errors[0])


def test_bounds_that_say_little_are_noted():
    total = fw.jit(lambda x: x.sum(), target="cpu")
    terms = random((500_000,))
    assert "over a tenth" in str(fw.verify(total, np.concatenate([terms, -terms])))
    assert not fw.verify(total, np.abs(terms)).notes


def test_partial_sums_that_may_overflow_are_not_called_wrong(tmp_path):
    terms = np.tile(np.float32([3e38, -3e38, 0, 0]), (2, 100))
    with pytest.raises(fw.VerifyError) as caught:
        fw.verify(fw.jit(lambda x: x.sum(-1), target="cpu"), terms, reproducer=tmp_path)
    assert caught.value.kind == "nan"
