"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import typer
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from fusewright.passes import pipeline
from tests import ROOT
from tests.support import checkpoints, servers
from tests.support.arrays import random

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CONTINUING = {"deployment", "reports", "verify"}
"""Their `exe` and `x` are those of the Python API's example."""
SLOW = "fusewright (bench|serve|quantize|eval) (.*)"
"""Their flags are checked here, and the tests of their own packages run them."""
NOT_OURS = ("scripts/test", "common=", "cmake ")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    return "".join(examples(page, "sh")).replace("\\\n", "").splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the files that examples name. A folder by a hub's name is taken in the hub's place."""
    here = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", here / "examples")
    shape = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 3}
    model = checkpoints.save(here / "MODEL", num_hidden_layers=1, vocab_size=6400, **shape)
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    for name in (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
        "openai-community/gpt2",
    ):
        shutil.copytree(model, here / name)
    checkpoints.edit(
        shutil.copytree(model, here / "my-model") / "config.json", model_type="my_model"
    )
    with_tools = shutil.copytree(model, here / "Qwen/Qwen2.5-0.5B-Instruct")
    (with_tools / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}")
    x, *weights = fw.load_mlir(here / "examples/mlir/experts.mlir").parameters
    arrays = {w.name: random([size.constant for size in w.shape], w.dtype) for w in weights}
    np.save(here / "x.npy", random((3, 128), x.dtype))
    np.save(here / "router.npy", arrays["router"])
    safetensors.numpy.save_file(arrays, here / "weights.safetensors")
    return here


def torchrun(*words):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words]
    return subprocess.run(command, input="Hi\n", capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x, "python")])
def test_python_examples(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    code = examples("programs", "python") * (page in CONTINUING) + examples(page, "python")
    (script := folder / f"page_{page}.py").write_text("\n".join(code))
    if "tensor_parallel" in script.read_text():
        done = torchrun("--standalone", script.name)
        assert done.returncode == 0, done.stderr
    elif page == "serving":
        _, _, model, *flags = shlex.split(commands(page)[0])
        with servers.running(model, f"--name={model}", *flags) as server:
            exec(script.read_text().replace("http://127.0.0.1:8000", server.url), {})
    else:
        exec(compile(script.read_text(), script, "exec"), {"__name__": script.stem})


def test_the_tour_quotes_what_the_compiler_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path))
    exec(examples("architecture", "python")[0].replace('"cpu"', '"cpu:avx2"'), names := {})
    files = {path.name[3:]: path.read_text() for path in tmp_path.glob("layer-1/*")}
    sections = re.findall(
        r"^### \d.*?```text\n.*?^```", PAGES["architecture"].read_text(), re.M | re.S
    )
    assert len(sections) == 7
    for section in sections:
        prose, excerpt, _ = section.split("```")
        named = re.search(r"`\*-(\w+\.txt)`", prose)
        text = files[named[1]] if named else names["exe"].explain().kernels[0].code
        written = (line.strip() for line in text.splitlines())
        for line in excerpt.splitlines()[1:]:  # Each search goes on where the last one ended.
            assert line == "..." or line.strip() in written, line


def test_the_table_of_passes_is_the_pipeline():
    stages = [x for x in vars(pipeline).values() if isinstance(x, pipeline.PassStage)]
    table = PAGES["architecture"].read_text().partition("| Stage | Pass |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| ?(\w*) \| `(\w+)`", table, re.M)
    assert rows == [(x.name * (i == 0), name) for x in stages for i, name in enumerate(x.passes)]


@pytest.mark.parametrize("page", [x for x in PAGES if commands(x)])
def test_commands(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    for line in (x for x in commands(page) if not x.startswith(NOT_OURS)):
        program, *words = shlex.split(line, comments=True)
        if slow := re.search(SLOW, f"{line} "):
            known = typer.main.get_command(app).commands[slow[1]].params
            assert {*re.findall(r"--[a-z-]+", slow[2])} <= {x for each in known for x in each.opts}
        elif program.endswith("fusewright"):
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, line
        else:
            done = (
                torchrun("--standalone", *words)
                if program == "torchrun"
                else subprocess.run([program, *words], capture_output=True, text=True)
            )
            assert done.returncode == 0, f"{line}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text()):
        linked = PAGES[page].parent / name if name else PAGES[page]
        assert linked.exists(), name
        headings = re.findall(r"^#+ (.*)", linked.read_text() if anchor else "", re.M)
        slugs = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        assert not anchor or anchor in slugs, f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    tops = "src", "tests", "examples", "benchmarks"
    tree = [x.as_posix() for top in tops for x in ROOT.glob(f"{top}/**/*")]
    for name in re.findall(r"`((?:[\w-]+/)+\w+\.(?:py|h|c|txt))`", PAGES[page].read_text()):
        assert any(x.endswith(f"/{name}") for x in tree), name
