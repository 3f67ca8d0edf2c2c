"""The report's page, in Chromium."""

import dataclasses
import json
import linecache
import math
import pickle
import re
import runpy

import numpy as np
import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.bench import ceilings, profile
from fusewright.cli import app
from fusewright.driver.executable import runner_of
from fusewright.errors import human_bytes
from fusewright.explain.page.folding import runs
from tests import ROOT
from tests.support import checkpoints
from tests.support.browser import Browser

EXPERTS = ROOT / "examples" / "mlir" / "experts.mlir"
MARKUP = "</script><img src=x onerror=alert(1)><!--<script>&amp;'$data"
CHOSEN_LINE, CHOSEN_NODE = '.line[aria-selected="true"]', '.node[aria-selected="true"]'
INNER = """import fusewright as fw
def first(x, w):
    h = x @ w
    return fw.tanh(h)
"""
OUTER = """import fusewright as fw
def network(x, w, v):
    h = first(x, w)
    y = h @ v
    return y * y
"""
X, W, V = (fw.spec(shape, "float32") for shape in [(3, 8), (8, 16), (16, 5)])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report or a file. No page may raise, break its policy or ask for anything."""

    def show(report, **options):
        assert not browser.problems()
        if isinstance(report, fw.Report):
            report.save_html(tmp_path / "report.html")
            report = tmp_path / "report.html"
        return browser.open(report, **options)

    yield show
    assert not browser.problems()


def two_files(folder, target="cpu"):
    names = {}
    for name, text in {"inner": INNER, "outer": OUTER}.items():
        (folder / name).mkdir()
        (folder / name / "net.py").write_text(text)
        names = runpy.run_path(str(folder / name / "net.py"), names)
    return fw.compile(fw.trace(names["network"], X, W, V), target=target)


def explain(*args):
    result = CliRunner().invoke(app, ["explain", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_a_line_shows_its_kernel_code_bytes_and_boundary(show, tmp_path):
    report = two_files(tmp_path).explain()
    page = show(report)
    assert page.texts("#files button") == ["inner/net.py", "outer/net.py"]
    assert str(tmp_path) not in report.to_html()
    page.click("#files button", "inner")
    assert page.texts(".line code") == INNER.splitlines()[1:]
    page.click(".line", "h = x @ w")
    assert page.text(f"{CHOSEN_NODE} .tag") == "K1"
    assert page.texts(".line.lit .at") == ["3", "4"]
    assert page.text("#code") == report.kernels[0].code
    # x and w are read, tanh's 3 x 16 is written, and the product is neither written nor read.
    want = {"reads": "608 B", "writes": "192 B", "saves": "384 B", "FLOPs, f32": "768 "}
    assert page.figures("#figures") == want
    assert "saves 384 B" in page.text("#cursor")
    assert "because every tile of matmul at outer/net.py:4 reads it" in page.text("#detail")

    page.click("#readers button", "K2")
    assert page.text('#files [aria-pressed="true"]') == "outer/net.py"
    assert page.text("#code") == report.kernels[1].code != report.kernels[0].code
    assert "tanh from K1" in page.text("#detail")
    assert page.figures("#totals")["saved"] == f"{2 * 4 * (3 * 16 + 3 * 5)} B"
    page.click(".line", "def network")
    assert "no operation" in page.text("#detail") and not page.texts(CHOSEN_NODE)


def test_keys_and_themes(show, browser, tmp_path):
    report = two_files(tmp_path).explain()
    page = show(report, scheme="dark")
    paper = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(paper) == "rgb(18, 22, 28)"
    browser.press("t")
    assert page.evaluate(paper) == "rgb(255, 255, 255)"
    browser.press(*["Tab"] * 4, "ArrowDown", "ArrowDown")
    assert page.text("#status") == "inner/net.py:4, K1 matmul, few rows"
    browser.press("ArrowRight", "End", "3")
    assert page.text(f"{CHOSEN_LINE} code") == "    return y * y"
    assert page.text("#spec") == report.kernels[1].spec
    browser.press("Tab", "ArrowUp", "Tab", "Tab", "Enter")
    assert page.text("#code") == report.kernels[0].code
    assert page.evaluate("document.activeElement.textContent") == "Code"


@pytest.mark.parametrize(
    "target", ["cuda", "rocm:gfx942", "opencl", "android-dylib", "android-cpu"]
)
def test_every_target(show, tmp_path, target):
    report = two_files(tmp_path, target).explain()
    page = show(report)
    assert report.target in page.text("h1")
    page.click(".node", "K2")
    assert page.text("#code") == report.kernels[1].code


def test_markup_stays_text(show, browser, tmp_path):
    text = f'def f(x):\n    return x + 1  # {MARKUP} \u2028 "\n'
    (path := tmp_path / "<img src=x onerror=alert(2)>\udcff.py").write_text(text)
    exec(compile(text, str(path), "exec"), names := {})
    names["f"].__name__ = MARKUP
    program = fw.trace(names["f"], fw.spec((MARKUP,)))
    report = fw.compile(program, target="cpu").explain(np.zeros(4, "f4"))
    page = show(report)
    assert page.evaluate("document.title").startswith(MARKUP)
    assert page.text("h1") == f"{MARKUP} on {report.target}, {MARKUP} = 4"
    page.click(".line.cited")
    assert page.text(".line.cited code") == text.split("\n")[1]
    assert (
        page.evaluate("document.querySelector('#files button').textContent.slice(0, 8)")
        == "<img src"
    )
    assert not page.texts("img") and len(page.texts("script")) == 2

    (tmp_path / "notebook.html").write_text(report._repr_html_(), "utf-8")
    notebook = show(tmp_path / "notebook.html")
    assert notebook.each("body *", "x.tagName") == ["IFRAME"]
    assert browser.frames()[0].text("h1").startswith(MARKUP)


def test_reports_leave_a_notebook_and_each_other_alone(show, browser, tmp_path):
    cell = two_files(tmp_path).explain()._repr_html_()
    head = '<!doctype html><meta charset="utf-8"><h1 id="title" class="line">Mine</h1>'
    (path := tmp_path / "notebook.html").write_text(head)
    state = """[Object.keys(window).filter(isNaN), scrollY, document.activeElement.tagName,
        getComputedStyle(title).font, title.textContent]"""
    before = show(path).evaluate(state)
    path.write_text(head + cell * 3, "utf-8")
    notebook = show(path)
    assert notebook.evaluate(state) == before
    first, second, _ = browser.frames()
    (x, y), (left, top) = (
        first.place(".node", "K2"),
        notebook.each("iframe", "[x.offsetLeft, x.offsetTop]")[0],
    )
    browser.click_at(left + x, top + y)
    browser.press("2")
    assert [each.text(f"{CHOSEN_NODE} .tag") for each in (first, second)] == ["K2", "K1"]
    assert [each.text('#tabs [aria-pressed="true"]') for each in (first, second)] == [
        "Code",
        "Kernel",
    ]
    assert notebook.evaluate("scrollY") == 0
    x, y = first.place("#copy")
    browser.click_at(left + x, top + y)
    assert first.text("#copy") == "Copied"


def test_a_saved_executable_shows_only_the_source_that_it_was_compiled_from(show, tmp_path):
    two_files(tmp_path).save(tmp_path / "saved.fw")
    page = show(fw.load(tmp_path / "saved.fw").explain())
    assert page.texts(".line code") == INNER.splitlines()[1:]
    figures = page.figures("#figures")
    for name in ("inner", "outer"):
        (tmp_path / name).rename(tmp_path / f"{name}-moved")
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer" / "net.py").write_text("# Something else\n" * 9)
    linecache.checkcache()  # As in another process.
    page = show(report := fw.load(tmp_path / "saved.fw").explain())
    assert "is not here" in page.text("#state")
    assert page.texts(".line code") == ["matmul", "tanh"]
    page.click(".line.cited", "tanh")
    assert page.figures("#figures") == figures and page.text("#code") == report.kernels[0].code
    page.click(".node", "K2")
    assert "has changed" in page.text("#state") and "Something else" not in report.to_html()


def test_a_file_from_before_pages_claims_no_savings(show):
    executable = fw.load(ROOT / "tests/stored" / "1" / "opencl.fw")
    parameters = runner_of(executable).signature.parameters
    specs = (fw.spec([size.constant or 2 for size in x.shape], x.dtype) for x in parameters)
    page = show(report := executable.explain(*specs))
    page.click(".node", "K1")
    assert page.text("#code") == report.kernels[0].code
    assert "saved" not in page.figures("#totals") and "not known" in page.text("#detail")
    assert report.kernels[0].reason.replace("`", "") in page.text("#detail")


STAGES = """import fusewright as fw
def network(x, w):
    e = fw.exp(x)
    h = fw.tanh(e @ w)
    y = h @ w
    return y + e, e
"""


def traced(folder, text, *shapes):
    (folder / "net.py").write_text(text)
    network = runpy.run_path(str(folder / "net.py"))["network"]
    return fw.compile(fw.trace(network, *map(fw.spec, shapes)), target="android-cpu").explain()


def test_a_reason_links_to_the_line_of_its_file(show, tmp_path):
    page = show(two_files(tmp_path).explain())
    page.click(".node", "K1")
    page.click("#detail td p button", "outer/net.py:4")
    assert page.text(f"{CHOSEN_LINE} code") == "    y = h @ v"
    assert page.text(f"{CHOSEN_NODE} .tag") == "K2"


def test_a_calls_line_leads_to_its_kernels(show, tmp_path):
    two_files(tmp_path).save(tmp_path / "saved.fw")
    page = show(report := fw.load(tmp_path / "saved.fw").explain())
    page.click(".node", "K2")
    page.click(".line", "h = first(x, w)")
    assert page.text(f"{CHOSEN_NODE} .tag") == "K1"
    assert report.kernels[0].ops == ("matmul", "tanh") and len(report.kernels[0].lines) == 2

    explain(EXPERTS, "--target=android-cpu", "-o", tmp_path / "a.html")
    page = show(tmp_path / "a.html")
    calls = [x for x in page.texts(".line code") if "call @" in x]
    assert calls and set(calls) <= set(page.texts(".line.cited code"))


AUDIT = """{
  const found = {written: 0, links: 0, wrong: []};
  const texts = (selector) => [...document.querySelectorAll(selector)].map(x => x.textContent);
  const marked = new Set();
  for (const name of texts("#files button")) {
    const tab = () => [...document.getElementById("files").children].find(x => x.innerText == name);
    tab().click();
    for (const line of document.querySelectorAll(".line.cited")) {
      if (!line.querySelector(".stored").textContent) continue;
      const place = `${name}:${line.querySelector(".at").textContent}`;
      marked.add(place);
      for (const node of document.querySelectorAll(".node")) {
        node.click();
        tab().click();
        line.click();
        if (!texts("#stores td > button").includes(place)) found.wrong.push(`opens ${place}`);
      }
      found.written++;
    }
  }
  for (const node of document.querySelectorAll(".node")) {
    node.click();
    found.wrong.push(...texts("#unwritten button").filter(x => marked.has(x)));
    found.wrong.push(...texts("#stores p > span").filter(x => /:\\d|line \\d/.test(x)));
    found.links += texts("#stores p button").length;
  }
  found;
}"""


@pytest.mark.parametrize("name", ["stages", "model", "attention", "experts", "dolly_block"])
def test_written_lines_open_their_kernels_and_every_reason_links(show, tmp_path, name):
    if name == "stages":
        page = show(traced(tmp_path, STAGES, (40, 8), (8, 8)))
    else:
        given = EXPERTS.with_stem(name)
        given = checkpoints.save(tmp_path / "model") if name == "model" else given
        explain(given, "--target=android-cpu", "--tokens=40", "-o", tmp_path / "a.html")
        page = show(tmp_path / "a.html")
    found = page.evaluate(AUDIT)
    assert not found["wrong"] and found["written"] and (found["links"] or name == "attention")


def test_code_wraps_scrolls_by_keys_and_is_copied(show, browser, tmp_path):
    report = two_files(tmp_path).explain()
    page = show(report, width=420, height=600)
    page.click("#tabs button", "Code")
    overflows = "code.scrollWidth > code.clientWidth"
    settled = (
        "new Promise(done => {{ const look = () => {} ? done(true) : setTimeout(look); look() }})"
    )
    assert not page.evaluate(overflows)
    page.click("#wrap")
    assert page.evaluate(overflows)
    browser.press("Tab", "Tab", "ArrowRight")
    assert page.evaluate(settled.format("code.scrollLeft"))
    browser.press("PageDown")
    assert page.evaluate(settled.format("detail.scrollTop"))
    browser.press("w")
    assert not page.evaluate(overflows)

    page.click("#copy")
    assert page.text("#copy") == "Copied"
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    browser.send("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    assert page.evaluate("document.activeElement.value") == report.kernels[0].code


@pytest.mark.parametrize("width", [360, 680, 681])
def test_details_show_after_a_click_on_a_narrow_page(show, tmp_path, width):
    page = show(two_files(tmp_path).explain(), width=width, height=640)
    for selector, text, kernel in [
        (".node", "K2", "K2"),
        (".line", "return y", "K2"),
        (".node", "K1", "K1"),
    ]:
        page.click(selector, text)
        assert page.text("#detail h2 .tag") == kernel
        (box,) = page.each("#figures", "x.getBoundingClientRect().toJSON()")
        assert 0 < box["top"] < box["bottom"] < 640 and 0 < box["left"] < box["right"] < width


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(profile, "SECONDS", 0)
    monkeypatch.setattr(ceilings, "UNCACHED_BYTES", 4 << 20)
    monkeypatch.setattr(ceilings, "ARITHMETIC_TASKS", 2)


def test_a_saved_executable_can_be_profiled(tmp_path, briefly):
    two_files(tmp_path).save(tmp_path / "saved.fw")
    args = [np.ones(shape, "f4") for shape in [(3, 8), (8, 16), (16, 5)]]
    report, timings = profile.of_launches(fw.load(tmp_path / "saved.fw"), args)
    assert len(timings.seconds) == report.launches == 2 and timings.peaks["f32"] > 0


def test_mlir_with_a_profile(show, tmp_path, briefly):
    measured = json.loads(explain(EXPERTS, "--target=cpu", "--profile", "--json"))
    (rows,) = measured["profile"]["plans"].values()
    assert [x["flops"] for x in rows] == [x["flops"] for x in measured["kernels"]]
    assert not explain(EXPERTS, "--target=cpu", "--profile", "-o", tmp_path / "a.HTML")
    page = show(tmp_path / "a.HTML")
    text = EXPERTS.read_text()
    assert page.texts(".line code") == [x for x in text[text.index("func.func") :].split("\n") if x]

    assert "made up at random: " in page.text("#inputs")

    # Dots lie on logarithmic axes at their intensities and their rates.
    seconds = page.evaluate("JSON.parse(data.textContent).timings.seconds")
    dots = page.each("circle", "[x.textContent, x.cx.baseVal.value, x.cy.baseVal.value]")
    _, xs, ys = zip(*sorted(dots), strict=True)
    for got, want, sign in [
        (xs, [math.log(x["flops"] / x["bytes"]) for x in rows], 1),
        (ys, [math.log(x["flops"] / s) for x, s in zip(rows, seconds, strict=True)], -1),
    ]:
        assert sign * np.corrcoef(got, want)[0, 1] > 0.999
    page.click(".line", "linalg.yield %more")
    assert "%result = linalg.generic" in page.text(CHOSEN_LINE)
    assert "because it is a result" in page.text("#detail")
    page.click("#tabs button", "Roofline")
    page.click("#detail table button", "K2")
    assert page.text("circle.lit").startswith("K2")


def test_long_mlir_from_a_string_and_from_a_file_that_is_gone(show, tmp_path):
    kind = "tensor<4xf32>"
    steps = [f"  %v{i + 1} = math.sin %v{i} : {kind}" + "\n  // between" * 39 for i in range(60)]
    lines = [f"func.func @f(%v0: {kind}) -> {kind} {{", *steps, f"  return %v60 : {kind}", "}"]
    page = show(fw.compile(fw.parse_mlir("\n".join(lines)), target="android-cpu").explain())
    page.click(".line.cited", "%v60 =")
    assert page.text(f"{CHOSEN_LINE} .at") == str(2 + 59 * 40)
    assert "  // between" in page.texts(".line code") and page.texts(".gap")
    page.browser.press("Home")
    assert page.text(f"{CHOSEN_LINE} .at") == "2"
    (path := tmp_path / "f.mlir").write_text("\n".join(lines))
    executable = fw.compile(fw.load_mlir(path), target="android-cpu")
    path.unlink()
    assert show(executable.explain()).texts(".line code") == [x.split("\n")[0] for x in steps]


def test_a_models_layers_fold(show, tmp_path):
    folder = checkpoints.save(tmp_path / "model", num_hidden_layers=4)
    explain(folder, "--target=android-cpu", "-o", tmp_path / "model.html")
    kernels = fw.load_model(folder, target="android-cpu").explain().kernels
    page = show(tmp_path / "model.html")
    assert page.text(".run")[2:] == "4" and len(page.texts(".node")) == len(kernels) - 3 * 5
    assert page.evaluate("document.title") == "model (float16) on android-cpu"
    assert "linear.py" in page.texts("#files button") and "test_page.py" not in page.text("#files")
    totals = page.figures("#totals")
    assert totals["launches"] == str(len(kernels))
    assert totals["moved"] == human_bytes(sum(x.bytes_read + x.bytes_written for x in kernels))
    assert len(page.texts("path.carried")) == 1
    page.click(".node", "K2")
    page.click('[aria-label="Next repeat"]')
    assert "repeat 2 of 4, launch 7" in page.text("#detail h2")
    assert "add from K6 of repeat 1" in page.text("#detail")


def test_a_report_names_the_model_and_its_format(tmp_path):
    folder = checkpoints.save(tmp_path / "models--some--tiny-model" / "snapshots" / "0a1b")
    model = fw.load_model(folder, quantization="Q8_0", target="android-cpu")
    assert "<title>some/tiny-model (Q8_0) on android-cpu" in model.explain().to_html()


def test_a_models_profile_is_of_the_step_that_was_asked_for(tmp_path):
    model = fw.load_model(checkpoints.save(tmp_path), target="cpu", max_seq_len=30)
    report = model._executable.explain(*(args := profile.last_step(model, 3, None)))
    assert (report.sizes["tokens"], report.sizes["sequences"]) == (3, 1)
    assert args[1].tolist() == [27, 28, 29]


def test_a_report_that_joins_calls_and_steps_between_them(show, tmp_path):
    executable = two_files(tmp_path)
    between = fw.KernelReport("all-reduce", (), (), 60, 60, 0, "f32", "ranks differ", (), "", "")
    kernels = [x for _ in range(3) for x in (*executable.explain().kernels, between)]
    page = show(dataclasses.replace(executable.explain(), kernels=kernels))
    assert page.text(".run")[2:] == "3" and page.texts(".node .tag") == ["K1", "K2", "K3"]
    assert page.figures("#totals")["saved"] == human_bytes(3 * 2 * 4 * (3 * 16 + 3 * 5))
    page.click(".node", "all-reduce")
    assert "ranks differ" in page.text("#detail") and "not known" not in page.text("#detail")


def data_of(report):
    return json.loads(re.search('id="data">(.*?)</script>', report.to_html())[1])


def test_savings_count_each_value_once_and_none_that_is_stored():
    def saved(fn, *shapes):
        program = fw.trace(fn, *(fw.spec(x, "float32") for x in shapes))
        data = data_of(fw.compile(program, target="android-cpu").explain())
        for launch in data["launches"]:
            kernel = data["kernels"][launch["kernel"]]
            assert sum(size for *_, size in launch["reads"]) == kernel["bytes_read"]
            assert sum(size for _, size in launch["writes"].values()) == kernel["bytes_written"]
        return sum(size for _, size in data["savings"]) // 8  # In float32s, written and read.

    assert saved(lambda x, w: (x @ w).reshape(-1), (40, 8), (8, 6)) == 0
    assert saved(lambda x, w: fw.exp(x) @ w @ w + fw.exp(x), (40, 8), (8, 8)) == 2 * 40 * 8
    # The quotient is stored by a launch of its own, and only the sums are not.
    assert saved(lambda x, w: x / x.sum(-1, keepdims=True) @ w, (40, 8), (8, 6)) == 40
    assert saved(lambda q, k, v: fw.softmax(q @ k.T) @ v, (40, 8), (24, 8), (24, 4)) == 40 * 24


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ("", ""),
        ("abc", "a b c"),
        ("xabcabcabcy", "x 3abc y"),
        ("aabaabaab", "3aab"),
        ("abababab", "4ab"),
        ("ababaxcdcd", "2ab a x 2cd"),
    ],
)
def test_folding(keys, want):
    found = (f"{n if n > 1 else ''}{keys[i : i + period]}" for i, period, n in runs(keys))
    assert " ".join(found) == want


def test_a_report_stays_plain_data_and_says_where_it_cannot_be_written(show, tmp_path):
    report = two_files(tmp_path).explain()
    assert json.dumps(dataclasses.asdict(report))
    assert pickle.loads(pickle.dumps(report)).to_html() == report.to_html()
    assert "Nothing is launched" in show(fw.Report("none", "cpu", {}, 0, [])).text("#detail")
    with pytest.raises(fw.Error, match=r"cannot write .*missing"):
        report.save_html(tmp_path / "missing" / "report.html")
