"""`fusewright quantize` and `eval`, from a float folder to files that other packages read."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from fusewright.files.atomic import write_text
from fusewright.quantizer import budget, quantize
from fusewright.quantizer.texts import Text
from tests.support import checkpoints, quantizing
from tests.support.checkpoints import EXPERTS, divergence, interpreted

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROSE = Path(os.__file__).read_text()[:6000]
OTHER = Path(json.__file__).read_text()[:300]
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 128}
SMALL = SHAPE | {"intermediate_size": 32, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.save(tmp_path_factory.mktemp("model"), **SHAPE)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder


@pytest.fixture
def in_interpreter(monkeypatch):
    monkeypatch.setattr(quantize, "Device", lambda *_: quantizing.Interpreter("cpu"))


def cost(folder, file):
    ids = checkpoints.byte_tokenizer().encode(OTHER).ids[:128]
    return divergence(checkpoints.logits(checkpoints.oracle(folder), ids), interpreted(file, ids))


def cli(*words, **options):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_calibration_lowers_the_divergence_at_the_same_size(folder, tmp_path, target):
    options = {"type": "Q4_0", "target": target}
    ours = fw.quantize_model(folder, tmp_path / "a.gguf", text=PROSE, **options)
    plain = fw.quantize_model(folder, tmp_path / "b.gguf", calibrate=False, **options)
    assert cost(folder, ours.path) < 0.6 * cost(folder, plain.path)
    assert (ours.bytes, ours.tokens, plain.tokens) == (ours.path.stat().st_size, 5888, 0)
    reader = gguf.GGUFReader(ours.path)
    held = {x.name: x.tensor_type.name for x in reader.tensors if x.tensor_type.name != "F32"}
    assert held == ours.types == plain.types and held["output.weight"] == "Q8_0"
    assert {"tokenizer.chat_template", "tokenizer.ggml.tokens"} <= reader.fields.keys()


def test_a_killed_run_goes_on_to_the_same_file(folder, tmp_path):
    """The reference is a run in this process, with another cache and another number of threads."""
    whole = fw.quantize_model(folder, tmp_path / "a.gguf", type="Q4_0", text=PROSE, threads=1)
    (place := tmp_path / "out").mkdir()
    (text := tmp_path / "text.txt").write_text(PROSE.replace("\n", "\r\n"), "utf-8-sig", newline="")
    subprocess.run(
        ["cp", "-a", os.environ["FUSEWRIGHT_CACHE"], cache := tmp_path / "cache"], check=True
    )
    subprocess.run(["rm", "-r", cache / "quantize"], check=True)
    words = "quantize", folder, "-o", place / "b.gguf", "--type=q4_0", "--text", text
    line = [sys.executable, "-X", "importtime", "-m", "fusewright", *words]
    options = {"env": os.environ | {"FUSEWRIGHT_CACHE": str(cache)}, "text": True}
    with subprocess.Popen(line, stderr=subprocess.DEVNULL, **options) as process:
        while len(done := {x: x.stat().st_ino for x in cache.glob("quantize/*/*")}) < 11:
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert not [*place.iterdir()]
    again = subprocess.run(line, capture_output=True, check=True, **options)
    assert (place / "b.gguf").read_bytes() == whole.path.read_bytes()
    assert all(x.stat().st_ino == inode for x, inode in done.items())
    assert "15 in Q4_0" in again.stdout and "| torch" not in again.stderr


@pytest.mark.parametrize("target", TARGETS)
def test_the_model_samples_its_own_text_from_the_seed(folder, tmp_path, target, monkeypatch):
    """A text in the cache is not used once the settings for generation have changed."""
    folder, seen = shutil.copytree(folder, tmp_path / "model"), []
    monkeypatch.setattr(quantize.Calibration, "quantized", lambda *x: seen.append(x[3]) or {})

    def made(seed):
        options = {"type": "Q4_0", "tokens": 128, "seed": seed, "target": target}
        written = fw.quantize_model(folder, tmp_path / "a.gguf", rescale=False, **options)
        assert written.tokens == 128
        return seen.pop().tolist()

    first, second = made(1), made(2)
    checkpoints.edit(folder / "generation_config.json", stop_strings=[*"abcdefghij"])
    assert second != first != made(1)


@pytest.mark.usefixtures("in_interpreter")
def test_a_budget_goes_to_the_tensors_that_matter(tmp_path):
    """The MLP adds nothing, so its matrices cannot matter."""
    folder = checkpoints.save(tmp_path / "model", **SMALL)
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] /= 1000
    save_file(weights, folder / "model.safetensors")
    options = {"text": PROSE, "tokens": 32}
    written = fw.quantize_model(folder, tmp_path / "a.gguf", bits=6, **options)
    assert 5.9 < written.bits <= 6
    assert {written.types[f"blk.0.ffn_{x}.weight"] for x in ("gate", "up", "down")} == {"IQ4_NL"}
    size = written.bytes - 1
    assert (
        size - 500
        < fw.quantize_model(folder, tmp_path / "b.gguf", size=size, **options).bytes
        <= size
    )


def test_a_budget_is_spent_as_well_as_by_trying_everything():
    shapes = {"a": (64, 256), "b": (32, 96), "c": (16, 512), "d": (48, 32)}
    weights = {"a": 3.0, "b": 1.0, "c": 9.0, "d": 0.1}

    def totals(formats):
        each = zip(shapes, formats, strict=True)
        pairs = [(budget.nbytes(shapes[x], y), weights[x] * budget.ERRORS[y.name]) for x, y in each]
        return np.sum(pairs, 0)

    every = np.array([*map(totals, itertools.product(*map(budget.choices, shapes.values())))])
    for spare in 0, 5000, 9000, 12000, 10**6:
        size, error = totals(budget.spent(spare, shapes, weights).values())
        assert size <= (most := every[:, 0].min() + spare)
        assert error <= 1.3 * every[every[:, 0] <= most, 1].min()


@pytest.mark.usefixtures("in_interpreter")
@pytest.mark.parametrize("kind", ["Q4_0", "W4A16"])
def test_experts_are_calibrated_on_their_own_tokens(kind, tmp_path):
    """An embedding of its own would get 4 bits and no calibration, which would hide the gain."""
    shape = SMALL | EXPERTS | {"kind": "mixtral", "tie_word_embeddings": True}
    folder, suffix = checkpoints.save(tmp_path / "model", **shape), ".gguf" * (kind == "Q4_0")
    weights = {x: y.bfloat16() for x, y in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.block_sparse_moe.experts.1.w1.weight"][3] *= 1e-20  # A dead neuron.
    save_file(weights, folder / "model.safetensors")
    ours = fw.quantize_model(folder, tmp_path / f"a{suffix}", type=kind, text=PROSE, tokens=512)
    plain = fw.quantize_model(folder, tmp_path / f"b{suffix}", type=kind, calibrate=False)
    assert cost(folder, ours.path) < 0.85 * cost(folder, plain.path)
    if kind == "W4A16":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(ours.path, dtype=torch.float32)
        ids = checkpoints.IDS[:20]
        assert divergence(checkpoints.logits(theirs, ids), interpreted(ours.path, ids)) < 1e-4


@pytest.mark.usefixtures("in_interpreter")
def test_a_failure_leaves_the_earlier_file_and_nothing_else(folder, tmp_path, monkeypatch):
    (output := tmp_path / "out.gguf").write_text("earlier")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full)
    with pytest.raises(fw.Error, match=r"cannot write .*out\.gguf: No space left"):
        fw.quantize_model(folder, output, calibrate=False)
    assert [*tmp_path.iterdir()] == [output] and output.read_text() == "earlier"


@pytest.mark.usefixtures("in_interpreter")
def test_files_that_come_into_the_output_folder_meanwhile_are_kept(folder, tmp_path, monkeypatch):
    (output := tmp_path / "out").mkdir()
    monkeypatch.setattr(shutil, "copyfile", lambda *_: (output / "notes.txt").write_text("mine"))
    with pytest.raises(fw.Error, match="it exists already"):
        fw.quantize_model(folder, output, type="W4A16", calibrate=False)
    assert [*tmp_path.rglob("*")] == [output, output / "notes.txt"]


WRITER = """
import signal, sys, time
from pathlib import Path
from fusewright.cli.interrupt import interruptible
from fusewright.files.atomic import replacing

signal.signal(signal.SIGINT, signal.default_int_handler)
with interruptible(), replacing(Path(sys.argv[1])) as partial:
    partial.write_text("half")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # As in a long write or a kernel.
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_write_that_is_cut_short_leaves_nothing_for_good(how, tmp_path):
    line = [sys.executable, "-c", WRITER, tmp_path / "a.gguf"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write_text(other := tmp_path / "b.gguf", "")
        assert len([*tmp_path.iterdir()]) == 2  # A writer that lives keeps its own.
        process.send_signal(how)
    if how == signal.SIGKILL:
        write_text(other, "")
    assert [*tmp_path.iterdir()] == [other]


@pytest.mark.usefixtures("in_interpreter")
def test_a_text_may_be_a_pipe_and_is_not_ignored_in_silence(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[OTHER], daemon=True).start()
    with pytest.warns(UserWarning, match="Q8_0 gives each matrix 8 bits, so it is not calibrated"):
        found = cli("quantize", folder, "-o", tmp_path / "a.gguf", "--type=Q8_0", "--text", pipe)
    assert "16 in Q8_0" in found.stdout


@pytest.mark.usefixtures("in_interpreter")
def test_a_head_that_an_adapter_has_changed_is_no_longer_tied(tmp_path):
    folder = checkpoints.save(tmp_path / "model", **SMALL, tie_word_embeddings=True)

    def is_tied(name):
        path = fw.quantize_model(folder, tmp_path / name, type="W8A16").path
        return json.loads((path / "config.json").read_text())["tie_word_embeddings"]

    assert is_tied("a")
    factors = {"A": torch.ones(4, 32), "B": torch.ones(256, 4) / 8}
    named = {f"base_model.model.lm_head.lora_{x}.weight": y for x, y in factors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    assert not is_tied("b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"size": "10kB"},
            r"cannot fit 10,000 bytes: its smallest file has [\d,]+ bytes, at 4.5 bits",
        ),
        ({"bits": 3}, "cannot fit 3 bits a weight"),
        ({"bits": float("nan")}, "bits must be a number above 0"),
        ({"size": "big"}, "size must be a number of bytes"),
        ({"type": "Q4_0", "bits": 5}, "type and bits are both given"),
        ({"type": "Q4_K_X"}, "unknown type 'Q4_K_X'"),
        ({"type": "W4A16"}, "compressed-tensors, which is a folder"),
        ({"text": " \n"}, "the text is empty"),
        ({"text": "Hi"}, "has 2 tokens, but needs at least 16"),
        ({"text": __file__}, "text is the name of a file"),
        ({"text": Path("absent.txt")}, "absent.txt"),
        ({"tokens": 0}, "tokens must be an integer from 16"),
        ({"rescale": "no"}, "rescale must be True or False"),
        ({"seed": -1}, "seed must be"),
        ({"calibrate": False, "bits": 5}, "needed for a budget"),
    ],
)
def test_bad_options_are_refused_before_any_work(folder, tmp_path, options, message):
    with pytest.raises(fw.Error, match=message):
        fw.quantize_model(folder, tmp_path / "out.gguf", **options)
    assert not [*tmp_path.iterdir()]


@pytest.mark.usefixtures("in_interpreter")
def test_no_input_is_overwritten(folder, tmp_path):
    file = fw.quantize_model(folder, tmp_path / "q.gguf", type="Q8_0").path
    (text := tmp_path / "text.gguf").write_text(PROSE)
    (link := tmp_path / "link.gguf").symlink_to(folder / "model.safetensors")
    for model, output, options, message in [
        (file, file, {}, "it is an input"),
        (folder, link, {}, r"it is the input .*model\.safetensors"),
        (folder, text, {"text": text}, "it is an input"),
        (folder, folder, {"type": "W4A16"}, "it exists already"),
        (folder, tmp_path / "no/out.gguf", {}, "there is no folder"),
        (folder, tmp_path / "q-00001-of-00002.gguf", {}, "the name of a shard"),
        (file, tmp_path / "again.gguf", {}, "is quantized already"),
    ]:
        with pytest.raises(fw.Error, match=message):
            fw.quantize_model(model, output, **options)


@pytest.mark.usefixtures("in_interpreter")
def test_a_weight_that_is_not_finite_is_named(tmp_path):
    folder = checkpoints.save(tmp_path / "model", **SMALL)
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.o_proj.weight"][3, 4] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(fw.Error, match=r"(attn_output|o_proj)\.weight holds nan"):
        fw.quantize_model(folder, tmp_path / "out.gguf", type="Q4_0", text=PROSE, tokens=64)


def test_a_long_text_is_sampled_from_end_to_end():
    tokenizer = checkpoints.byte_tokenizer()
    windows = Text("", "a" * 50_000 + "b" * 50_000).spread(tokenizer, 128, 32)
    assert [tokenizer.decode(x) for x in windows.tolist()] == ["a" * 32] * 2 + ["b" * 32] * 2


def test_eval_gives_torchs_figures_as_a_table_as_json_and_as_a_plot(folder, tmp_path):
    file = fw.quantize_model(folder, tmp_path / "$q$.gguf", type="Q4_0", calibrate=False).path
    ids = checkpoints.byte_tokenizer().encode(OTHER).ids[:200]
    windows, exact = [ids[:128], ids[128:]], checkpoints.oracle(folder)
    p = (
        torch.cat([exact(torch.tensor([x])).logits[0, :-1] for x in windows])
        .detach()
        .log_softmax(-1)
    )
    q = torch.cat([torch.tensor(interpreted(file, x))[:-1] for x in windows]).log_softmax(-1)
    terms, following = (
        (p.exp() * (p - q)).sum(-1),
        torch.tensor([y for x in windows for y in x[1:]]),
    )
    words = "eval", file, "--against", folder, "--text=-", "--tokens=200", "--target=cpu"
    ours, reference = json.loads(cli(*words, "--json", input=OTHER).stdout)
    assert ours == {
        "model": str(file),
        "bytes": file.stat().st_size,
        "kl": pytest.approx(terms.mean().item(), rel=0.02),
        "kl_error": pytest.approx(terms.std().item() / 198**0.5, rel=0.02),
        "perplexity": pytest.approx(torch.nn.functional.nll_loss(q, following).exp().item(), 1e-3),
        "agreement": pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.011),
        "tokens": 198,
    }
    wanted = torch.nn.functional.nll_loss(p, following).exp().item()
    assert (reference["kl"], reference["perplexity"]) == (0, pytest.approx(wanted, 1e-3))
    table = cli(*words, "--plot", tmp_path / "plot.svg", input=OTHER).stdout.splitlines()
    assert f"{ours['kl']:#.3g} ±" in table[1] and table[3] == "over 198 tokens"
    assert ">$q$<" in (tmp_path / "plot.svg").read_text()


def test_eval_refuses_a_shorter_context_and_another_vocabulary(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    checkpoints.edit(other / "config.json", max_position_embeddings=64)
    with pytest.raises(fw.Error, match=r"other takes at most 64 tokens, but a window .* has 127"):
        fw.compare_models([other], folder, text=OTHER, target="cpu")
    settings = json.loads((other / "tokenizer.json").read_text())
    settings["model"]["vocab"] = {x: 255 - i for x, i in settings["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(fw.Error, match="other has another vocabulary than"):
        fw.compare_models([other], folder, text=OTHER, target="cpu")
