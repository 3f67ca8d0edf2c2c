"""`fusewright build`, and the folders that it writes, from C and from Python."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import fusewright as fw
from fusewright.backends.cpu import linking
from fusewright.cli import app
from fusewright.deploy.build import build_program
from fusewright.saved import container
from tests import ROOT
from tests.support import c_interface, checkpoints
from tests.support.arrays import assert_close, packed, random, unpacked, wide
from tests.support.c_interface import Library, Refused, tensors

EXAMPLES = ROOT / "examples"
PROMPT, COUNT = checkpoints.IDS[281:301], 10
DOTS = (0x9FE0FC00, 0x0E809400), (0x9FC0F400, 0x0F80E000)
"""How ARM encodes its dot products of two vectors, and of a vector and a lane."""
NEGATE = """func.func @negate(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.negf %x : tensor<?xf32>
  return %0 : tensor<?xf32> }"""


def build(source, out, *flags):
    arguments = ["build", *map(str, (source, "-o", out, *flags))]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return out


def output(*line, **options):
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def no_ndk():
    with pytest.MonkeyPatch.context() as patch:
        for name in (*linking.NDK_VARIABLES, "ANDROID_HOME"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    settings = {"kind": "gpt_neox", "num_hidden_layers": 1, "eos_token_id": 255}
    folder = checkpoints.save(tmp_path_factory.mktemp("neox"), **settings)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{m.content}}]{% endfor %}"
    )
    return folder


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return checkpoints.oracle(checkpoint, "q4f16_0")


@pytest.fixture(scope="module")
def greedy(oracle):
    ids = list(PROMPT)
    for _ in range(COUNT):
        logits = checkpoints.logits(oracle, ids)[-1]
        assert np.ptp(np.sort(logits)[-2:]) > 0.1, "int8 activations may break a nearer tie"
        ids.append(int(logits.argmax()))
    assert len(set(ids[-COUNT:])) > COUNT // 2
    return ids[-COUNT:]


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    """The model's folder for a target. Each is built once."""
    root = tmp_path_factory.mktemp("built é")

    def folder(target):
        flags = "--quantization=q4f16_0", "--max-seq-len=600", f"--target={target}"
        return (
            root / target if (root / target).exists() else build(checkpoint, root / target, *flags)
        )

    return folder


@pytest.fixture
def negate(tmp_path):
    (tmp_path / "negate.mlir").write_text(NEGATE)
    return tmp_path / "negate.mlir"


def example(folder, tmp_path, compiler):
    sources = EXAMPLES / "c" / "generate.c", *folder.glob("*.c")
    linking = f"-L{folder}", "-lfusewright", f"-Wl,-rpath,{folder}", "-o", tmp_path / "generate"
    output(compiler, "-Wall", "-Wextra", "-Werror", *sources, f"-I{folder}", *linking)
    return tmp_path / "generate", folder, COUNT, *PROMPT


def under_qemu(processor):
    return "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_the_example_gives_the_greedy_tokens(built, target, greedy, tmp_path):
    assert [*map(int, output(*example(built(target), tmp_path, "cc")).split())] == greedy


@pytest.mark.parametrize("target", ["linux-aarch64", "android-cpu"])
def test_on_arm_too_with_and_without_dot_products(built, target, greedy, tmp_path):
    line = example(built(target), tmp_path, "aarch64-linux-gnu-gcc")
    for processor, has_dots in (("cortex-a76", True), ("cortex-a53", False)):
        # qemu lists each instruction as it first meets it.
        trace = "-d", "in_asm", "-D", tmp_path / "trace"
        assert [*map(int, output(*under_qemu(processor), *trace, *line).split())] == greedy
        words = re.findall(r"^0x\w+: +(\w{8}) ", (tmp_path / "trace").read_text(), re.M)
        assert any(int(x, 16) & mask == bits for x in words for mask, bits in DOTS) == has_dots


@pytest.mark.parametrize("target", ["android-cpu", "android-dylib"])
def test_an_android_library_stands_alone(built, target):
    folder = built(target)
    files = {"libfusewright.so", "fusewright.h", "weights.fw", "manifest.json", "tokenizer.json"}
    assert set(os.listdir(folder)) == {*files, "fusewright_posix.c"}
    text = output("readelf", "-hldW", "--dyn-syms", folder / "libfusewright.so")
    assert "AArch64" in text and "NEEDED" not in text and not re.search(r"UND +\S", text)
    assert set(re.findall(r"LOAD .* (\w+)", text)) == {"0x4000"}
    declared = re.findall(r"FW_API .*?(fw_\w+)\(", (folder / "fusewright.h").read_text())
    assert set(re.findall(r"GLOBAL .* (\w+)", text)) == set(declared) - {"fw_posix"}
    with pytest.raises(
        fw.Error, match=f"built for target '{target}', on android-aarch64, and this"
    ):
        fw.load_model(folder)


def test_the_ndk_is_used_where_there_is_one(negate, tmp_path, monkeypatch):
    """A script stands in for it, and hands the work to a compiler for ARM Linux."""
    for version in ("9.1", "27.2"):
        clang = tmp_path / f"sdk/ndk/{version}/toolchains/llvm/prebuilt/linux-x86_64/bin/clang"
        clang.parent.mkdir(parents=True)
        script = '#!/bin/sh\necho "$1" >"$0.log"; shift; exec clang --target=aarch64-linux-gnu'
        clang.write_text(f'{script} -fuse-ld=lld "$@"\n')
        clang.chmod(0o755)
    monkeypatch.setenv("ANDROID_HOME", str(tmp_path / "sdk"))
    out = build(negate, tmp_path / "out", "--target=android-cpu")
    assert clang.with_suffix(".log").read_text() == "--target=aarch64-linux-android24\n"
    assert "fw_posix" in output("readelf", "--dyn-syms", out / "libfusewright.so")
    assert not [*out.glob("*.c")]
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path))
    with pytest.raises(fw.Error, match=r"ANDROID_NDK_HOME is .*, which holds no"):
        build(negate, out, "--target=android-cpu")


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_the_c_interface_of_a_model(built, target, oracle):
    ids = checkpoints.IDS
    want, limit = checkpoints.logits(oracle, ids), 2e-3 if target == "cpu" else 2e-5
    with Library(built(target)).load() as model:
        for start, stop in ((0, 1), (1, 4), (4, 5), (5, 598), (598, 599)):
            best, logits = model.prefill(ids[start:stop])
            assert (
                best == logits.argmax() and checkpoints.divergence(want[stop - 1], logits) < limit
            )
        refusals = {"FULL: 599 tokens and 2 more": [1, 2], "INDEX: token id 256": [256], "ARG": []}
        for message, tokens in refusals.items():
            with pytest.raises(Refused, match=message):
                model.prefill(tokens)
        with pytest.raises(Refused, match="ARGUMENT: this library holds a model"):
            model.run([], [])
        assert checkpoints.divergence(want[599], model.prefill(ids[599:])[1]) < limit
        model.call("reset")
        assert checkpoints.divergence(want[2], model.prefill(ids[:3])[1]) < limit


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_generate_runs_a_folder_with_no_compiler(built, checkpoint, target, greedy, tmp_path):
    moved, tokenizer = (
        shutil.copytree(built(target), tmp_path / "moved"),
        transformers.AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer,
    )
    model = fw.load_model(moved, quantization="q4f16_0")
    assert model.logits([*PROMPT, *greedy])[len(PROMPT) - 1 : -1].argmax(-1).tolist() == greedy
    assert (model.max_seq_len, model.tokenizer.get_vocab()) == (600, tokenizer.get_vocab())
    assert model._checkpoint.end_tokens == {255}
    prompt = model._requests.chat.prompt([{"role": "user", "content": "Hi"}])
    assert prompt.ids == tokenizer.encode("[Hi]").ids
    if target == "cpu":  # PoCL itself needs a linker.
        bare = {**os.environ, "PATH": "", "CC": "", "FUSEWRIGHT_CACHE": str(tmp_path / "empty")}
        line = (
            sys.executable,
            "-m",
            "fusewright",
            "generate",
            moved,
            "Hi",
            "--json",
            "--max-tokens=9",
        )
        assert json.loads(output(*line, env=bare))["text"] == model.generate("Hi", max_tokens=9)


def test_options_that_a_folder_was_not_built_with_are_refused(built, tmp_path):
    conflicts = {
        "quantization": "Q8_0",
        "max_seq_len": 601,
        "activations": "float",
        "target": "cuda",
    }
    for name, value in conflicts.items():
        with pytest.raises(fw.Error, match=r"was built with|was made for target"):
            fw.load_model(built("cpu"), **{name: value})
    with pytest.raises(fw.Error, match="is built already"):
        build(built("cpu"), tmp_path / "out")


def test_damage_is_refused_by_c_and_by_python(built, negate, tmp_path):
    library, copy = Library(built("cpu")), shutil.copytree(built("cpu"), tmp_path / "copy")
    for path in copy.iterdir():
        whole = path.read_bytes()
        places = 0, len(whole) // 2, len(whole) - 2
        flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
        for data in (*flipped, whole[:-1], b"", whole + b"\0"):
            path.write_bytes(data)
            with pytest.raises(fw.Error, match=f"{path.name} is .*damaged"):
                fw.load_model(copy)
            if path.name not in ("tokenizer.json", "fusewright.h"):
                with pytest.raises(Refused, match=f"DAMAGED: .*{path.name} is damaged"):
                    library.load(copy)
        path.write_bytes(whole)
    other = build(negate, tmp_path / "other")
    with pytest.raises(Refused, match="OTHER_BUILD"):
        library.load(other)
    with pytest.raises(fw.Error, match="built from a program"):
        fw.load_model(other)
    (other / "weights.fw").replace(copy / "weights.fw")
    for load in (library.load, fw.load):
        with pytest.raises(
            (Refused, fw.Error), match=r"not the file that manifest\.json describes"
        ):
            load(copy)
        with pytest.raises((Refused, fw.Error), match=r"cannot read|has no manifest"):
            load(tmp_path)
    assert not library.handle


@pytest.mark.parametrize(
    ("name", "start", "now", "later"),
    [("manifest.json", b'"version": ', b"1", b"3"), ("weights.fw", container.MAGIC, b"\1", b"\3")],
)
def test_a_later_version_is_refused(name, start, now, later, negate, tmp_path):
    out = build(negate, tmp_path / "out")
    whole = (out / name).read_bytes()
    assert start + now in whole
    (out / name).write_bytes(whole.replace(start + now, start + later, 1))
    for load in (Library(out).load, fw.load):
        with pytest.raises((Refused, fw.Error), match="has format version 3"):
            load(out)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_no_memory_is_lost_whichever_allocation_fails(built, target):
    library, held, left = Library(built(target)), set(), 0
    system, posix = library.c.fw_posix(), library.c.fw_posix()

    def allocate(_, size):
        nonlocal left
        left -= 1
        address = posix.allocate(None, size) if left else None
        held.update(filter(None, [address]))
        return address

    def release(_, address):
        held.remove(address)
        posix.release(None, address)

    system.allocate, system.release = c_interface.ALLOCATE(allocate), c_interface.RELEASE(release)
    for failing in range(1, 99):
        left = failing
        try:
            with library.load(system=ctypes.pointer(system)) as model:
                model.prefill(PROMPT)
        except Refused as error:
            assert str(error).startswith("MEMORY")
        else:
            assert left > 0
            break
        finally:
            assert not held
    assert 10 < failing < 98


WORDS, SCALES = packed(64, 40)


def layer(ids, table, words, scales, both):
    """The size of `both` settles its symbol only once that of `ids` is known."""
    y = fw.materialize(table[ids]) @ fw.dequantize((words, scales), "q4f16_0")
    return fw.softmax(y.astype("float32")), both[2:] * 2


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_the_c_interface_of_a_program(target, tmp_path):
    name = '*/ "%s\\ ??/ é\n'  # It reaches C only as text.
    rows, table = fw.dim(name, max=64), random((10, 64), "float16")
    specs = fw.spec([rows], "int32"), table, WORDS, SCALES
    program = fw.trace(layer, *specs, fw.spec([rows + fw.dim("more", min=2, multiple_of=2)]))
    build_program(program, tmp_path / "out", target, {"words": WORDS, "scales": SCALES}, True, None)
    with Library(tmp_path / "out").load() as library:

        def run(ids, length, table=table):
            args = np.array(ids, np.int32), table, random((length,))
            return library.run(args, ["float32"] * 2)

        for count in (1, 40, 0, 3, 3):
            ids = np.arange(count) % 10
            scores = np.exp(wide(table[ids]) @ unpacked(WORDS, SCALES))
            want = scores / scores.sum(-1, keepdims=True), random((count + 4,))[2:] * 2
            assert_close(run(ids, count + 4), want, 4e-3)
        assert_close(fw.load(tmp_path / "out")(ids.astype("i4"), table, random((7,))), want, 4e-3)
        refusals = {
            "INDEX: index 10 is out of range for size 10": ([10], 3),
            f"SHAPE: `{name}` must be from 0 to 64": ([0] * 65, 67),
            "SHAPE: axis 0 of `both": ([0], 4),
            "SHAPE: axis 1 of `table: float16[10, 64]` is 63": ([0], 3, table[:, 1:]),
            "cannot have rank 1": ([0], 3, table[0]),
            "takes 1280 bytes, but has 2560": ([0], 3, table.astype("float32")),
        }
        for message, args in refusals.items():
            with pytest.raises(Refused, match=re.escape(message)):
                run(*args)
        args, y = [np.zeros(1, np.int32), table, random((3,))], np.zeros(40, np.float32)
        for message, results in {"overlaps": [y, args[2]], "takes 160": [y[1:], y[:1]]}.items():
            with pytest.raises(Refused, match=message):
                library.call("run", tensors(args), 3, tensors(results), 2)
        assert_close(run(ids, 7), want, 4e-3)


def test_a_folder_for_an_amd_card(negate, tmp_path):
    np.save(tmp_path / "x.npy", x := random((5,)))
    (tmp_path / "add.mlir").write_text(
        NEGATE.replace("%x: ", "%y: tensor<?xf32>, %x: ").replace("negf %x", "addf %x, %y")
    )
    flags = "--target=rocm:GFX942", f"--bind=x={tmp_path / 'x.npy'}"
    out = build(tmp_path / "add.mlir", tmp_path / "out", *flags)
    plan = json.loads((out / "plan.json").read_text())
    (kernel,), (weight,) = plan["kernels"], plan["weights"]
    code = (out / kernel["file"]).read_bytes()
    assert code.startswith(b"\x7fELF") and b"amdgcn-amd-amdhsa--gfx942" in code
    assert kernel["launch"]["threads"] % 64 == 0
    assert np.fromfile(out / "weights.fw", "f4", 5, offset=weight["offset"]).tolist() == x.tolist()
    with pytest.raises(fw.Error, match="made for gfx942, and this machine has no such card"):
        fw.load(out)


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def test_a_build_replaces_only_a_build(negate, tmp_path, monkeypatch):
    out = build(negate, tmp_path / "new" / "out", "--target=cpu:portable")
    (out / "notes").mkdir()
    (out / "notes" / "weights.fw").write_text("mine")
    for name in ("manifest.json", "weights.fw"):
        (tmp_path / name[:-1]).mkdir()
        (tmp_path / name[:-1] / name).write_text("mine")
    before = contents(tmp_path)
    refusals = {
        "is no earlier build": [tmp_path, tmp_path / "manifest.jso", tmp_path / "weights.f"],
        "is an input": [negate],
        "is a file": [next(tmp_path.glob("*/manifest.json"))],
        "cannot write": [negate / "out"],
    }
    for message, places in refusals.items():
        for place in places:
            with pytest.raises(fw.Error, match=message):
                build(negate, place)
    with monkeypatch.context() as broken, pytest.raises(fw.Error, match="could not build"):
        broken.setenv("CC", "false")
        build(negate, out, "--target=cpu:portable")
    assert contents(tmp_path) == before
    build(negate, out)
    assert (out / "notes" / "weights.fw").read_text() == "mine"
    assert fw.load(out).target == fw.compile(fw.parse_mlir(NEGATE), target="cpu").target
    assert contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=android", "did you mean 'android-cpu'"),
        ("--target=auto", "unknown target for a build"),
        ("--target=cuda:sm_1", "unknown NVIDIA architecture"),
        ("--target=rocm", "needs an architecture"),
        ("--target=rocm:gfx1", "unknown AMD architecture"),
        ("--quantization=q4f16_0", "only for a model"),
        ("--kv-cache=int8", "only for a model"),
        ("--adapter=a=b", "only for a model"),
        ("--bind=none.npy", "cannot read none.npy"),
    ],
)
def test_bad_flags(flag, message, negate, tmp_path):
    with pytest.raises(fw.Error, match=message):
        build(negate, tmp_path / "out", flag)
    assert os.listdir(tmp_path) == ["negate.mlir"]


def test_eval_takes_a_folder_with_the_activations_that_it_was_built_with(built, oracle):
    text, folder = "The quick brown fox jumps over the lazy dog.", built("cpu")
    ids = checkpoints.byte_tokenizer().encode(text).ids
    rows = torch.tensor(checkpoints.logits(oracle, ids)[:-1])
    loss = torch.nn.functional.cross_entropy(rows, torch.tensor(ids[1:]))
    cost, _ = fw.compare_models([folder], folder, text=text)
    assert cost.kl < 1e-6 and cost.perplexity == pytest.approx(loss.exp().item(), 0.02)
