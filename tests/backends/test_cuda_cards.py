"""What NVRTC makes of our CUDA C++ for each architecture, with no card present."""

import re
import struct
from dataclasses import replace
from functools import cache

import pytest

import fusewright as fw
from fusewright.backends.cuda import nvrtc
from fusewright.backends.cuda.compiler import CudaCompiler
from fusewright.backends.cuda.kernels.gemm import configs
from fusewright.backends.cuda.kernels.generate import generate, generate_gemm
from fusewright.backends.triton.gpus import H100, NVIDIA
from fusewright.backends.triton.layouts import PREFERENCES
from fusewright.formats import BUILT_IN
from fusewright.passes.pipeline import lower
from tests.campaigns import cards

HEIGHTS = 1, 2, 4, 8, 16
FOR_TRITON = re.compile(r"IQ.*|.*[Ff][Pp]4.*|TQ1_0|nf4|F8_E4M3|fp8")
"""Their codes are looked up, or are floats. `campaigns.cards` compiles them too."""
FORMATS = [x.name for x in BUILT_IN.values() if not FOR_TRITON.fullmatch(x.name)]
COPY_WITH_A_UNIFORM_ADDRESS = 0xDAE
"""On Hopper, the opcode that is illegal beside a cache policy. See `cp_async` in ptx.h."""


@cache
def specs_of(name, preferences=PREFERENCES, activations="float"):
    program, bind = cards.named(name)
    free = [x for i, x in enumerate(program.parameters) if i not in bind]
    signature = replace(program.signature, parameters=tuple(free))
    return lower(program, signature, bind, (), preferences, activations).specs


def check(kernel, gpu):
    assert kernel.smem_bytes <= gpu.smem_bytes
    architecture = kernel.options.get("architecture", gpu.name)
    code, log = nvrtc.Unit(kernel.source, architecture, False, True).made("--ptxas-options=-v")
    assert "Performance Loss" not in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 256, log
    assert int(re.search(r"(\d+) registers", log)[1]) * kernel.options["threads"] <= 1 << 16
    if architecture == "sm_90":
        words = struct.iter_unpack("<H14x", code[: len(code) // 16 * 16])
        assert all(x % 0x1000 != COPY_WITH_A_UNIFORM_ADDRESS for (x,) in words)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_fits_each_card_at_each_height(name):
    """Compiling all takes minutes, so heights and cards take turns. `campaigns.cards` does all."""
    turn = FORMATS.index(name)
    one, few, _ = specs_of(f"{'gated-' * (turn % 2)}{name}:float16")
    for i, gpu in enumerate(NVIDIA.values()):
        rows = HEIGHTS[(turn + i) % len(HEIGHTS)]
        kernel = generate(one if rows == 1 else few, gpu, rows)
        assert kernel or rows == 16
        if kernel and (gpu.name == "sm_90" or i == turn % len(NVIDIA)):
            check(kernel, gpu)
        assert not kernel or kernel.smem_bytes <= gpu.smem_bytes


@pytest.mark.parametrize(
    ("name", "activations", "shape"),
    [("gated-q4f16_0", "float", (4, 128)), ("Q6_K", "float", (2, 64)), ("gptq", "fp8", (2, 256))],
)
def test_hoppers_gemm_keeps_its_mmas_in_flight(name, activations, shape, monkeypatch):
    monkeypatch.setattr(configs, "SHAPES", [shape])
    preferences = CudaCompiler("cuda", H100).preferences
    (kernel,) = generate_gemm(
        specs_of(f"{name}:float16", preferences, activations)[-1], H100
    ).values()
    check(kernel, H100)


@pytest.mark.parametrize("card", NVIDIA)
def test_attention_and_bfloat16_fit_each_card(card):
    gpu, head = NVIDIA[card], (64, 128, 256)[[*NVIDIA].index(card) % 3]
    check(generate(specs_of(f"attention:float16:{head}:1")[0], gpu, 1), gpu)
    kernel = generate(specs_of("q4bf16_0:bfloat16:1")[0], gpu, 1)
    assert bool(kernel) == gpu.has_bfloat16
    if kernel:
        check(kernel, gpu)


@pytest.mark.parametrize(
    ("lacks", "said"), [(ImportError, "cuda-bindings"), (RuntimeError, "NVRTC")]
)
def test_a_missing_compiler_is_explained(lacks, said, monkeypatch):
    def fail(name):
        raise lacks(name)

    monkeypatch.setattr(nvrtc, "import_module", fail)
    monkeypatch.setattr(nvrtc, "_bindings", nvrtc._bindings.__wrapped__)
    with pytest.raises(fw.Error, match=rf"(?s)needs {said}.*pip install 'fusewright\[gpu\]'"):
        nvrtc.Unit("", "sm_86", False, True).made()


def test_an_nvrtc_that_is_newer_than_the_bindings_is_refused(monkeypatch):
    monkeypatch.setattr(nvrtc, "_major", lambda: 11)
    with pytest.raises(fw.Error, match=r"(?s)cuda-bindings is for CUDA 11.*pip uninstall"):
        nvrtc._bindings.__wrapped__()
