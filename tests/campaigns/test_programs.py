"""A share of the random programs, and faults that they must find."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from tests import ROOT
from tests.campaigns.programs.check import check
from tests.campaigns.programs.generate import FIRST_WITH_SCANS, generate
from tests.support.arrays import CHOSEN_TARGETS, ISAS, assert_close, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on means of nothing.

SHARE = [
    *((seed, ISAS[seed % len(ISAS)]) for seed in range(48)),
    *((FIRST_WITH_SCANS + seed, ISAS[seed % len(ISAS)]) for seed in (2, 6, 7, 10)),
    *((seed, "cuda") for seed in (0, 1, 4, 5)),
    *((seed, ["opencl", "adreno"][seed % 2]) for seed in range(6, 12)),
]
if CHOSEN_TARGETS:
    SHARE = [(seed, target) for seed in range(48) for target in CHOSEN_TARGETS]


@pytest.mark.parametrize(("seed", "on"), SHARE)
def test_a_random_program_is_right_however_it_is_spelled(seed, on):
    check(generate(seed), [on], respell=None if seed % 3 else seed)


def test_a_choice_between_doubles_and_floats_on_which_gcc_12_crashed():
    def choose(x, experts, ids, w, bound):
        mixed = (x[:, None, None] @ experts[ids])[:, :, 0].sum(1)
        angles = fw.take(mixed, (fw.arange(65) * 3 + 1) // 2 % 2, 1)
        return fw.minimum(fw.einsum("kn,ak->an", w, fw.cos(angles)), bound)

    fixed = random((31, 15)), random((2, 15, 2)), np.zeros((31, 1), "int32")
    program = fw.trace(choose, *fixed, fw.spec((65, "k"), "float64"), fw.spec("k"))
    args = *fixed, random((65, 5), "float64"), random((5,))
    assert_close(fw.compile(program, target="cpu")(*args), fw.evaluate(program, *args), 1e-5)


def test_evaluate_agrees_with_numpy():
    for seed in range(48, 200):
        check(generate(seed), [])


@pytest.mark.parametrize(
    ("fault", "on", "seed"),
    [
        ("quotient_off_by_one", "cpu", 821),
        ("remainders_nest", "cpu", 97),
        ("cpu_tail", "cpu", 9),
        ("triton_tail", "cuda", 1),
        ("update_reads_new_values", "cpu", 122),
        ("update_copies_past_a_splat", "cpu", 252),
    ],
)
def test_a_planted_fault_is_found(fault, on, seed):
    check(generate(seed), [on])
    command = [
        sys.executable,
        "-m",
        "tests.campaigns.programs",
        "--plant",
        fault,
        "--targets",
        on,
        str(seed),
    ]
    # On a GPU, CUDA C++ would take the kernel whose Triton has the fault.
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert any(f"# seed {seed} fails: {x}, t" in done.stdout for x in (on, "evaluate")), done.stdout
