"""Runs torch's OpInfo samples through `torch.compile(backend="fusewright")`, beside eager torch.

    python -m tests.campaigns.opinfo --dtypes float32 bfloat16 --samples 8 --log opinfo.jsonl

A case is an operation, or its in-place variant, at one dtype. Its samples share one graph, because
compiling is the cost. If that graph fails, each sample is run alone. Results and arguments are both
compared. The exit status is 1 if any sample is wrong or crashes.
"""

import argparse
import json
import logging
import math
import multiprocessing
import os
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import fusewright as fw

RIGHT, LEFT, REFUSED, WRONG, CRASH = "right", "left to torch", "refused", "wrong", "crash"
"""What is left to torch has eager's result too, but from no kernel of ours."""
UNTRACEABLE = "torch cannot trace it"
"""It fails with torch's own `aot_eager` back end too."""

SOURCE = "<samples>"
DTYPES = "float32", "bfloat16", "int64", "bool"
SAMPLES_IN_A_GRAPH, MAX_SAMPLES, MAX_ELEMENTS = 12, 400, 100_000
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1.3e-5, 1.5e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
"""Relative and absolute."""
EXTREMES = math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 100.0, -100.0
UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_|resize_as_")
"""Eager defines only the shape and the type of these results."""


class Case(NamedTuple):
    name: str
    dtype: str
    in_place: bool

    def __str__(self):
        return f"{self.name}{'_' * self.in_place}:{self.dtype}"


@cache
def operations():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import common_methods_invocations as library
    # Random operations seed themselves, which cannot be traced. `call` seeds them instead.
    library.wrapper_set_seed = lambda op, *args, **named: op(*args, **named)
    return {op.full_name: op for op in library.op_db}


def cases(dtypes=DTYPES):
    return [
        Case(name, dtype, in_place)
        for dtype in dtypes
        for name, op in operations().items()
        for in_place in (False, True)
        if op.supports_dtype(getattr(torch, dtype), "cpu") and (op.inplace_variant or not in_place)
    ]


def with_extremes(x):
    """OpInfo's floats are all ordinary."""
    if not (torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided):
        return x
    odd = torch.tensor(EXTREMES, dtype=x.dtype)[torch.randint(len(EXTREMES), x.shape)]
    return torch.where(torch.rand(x.shape) < 0.3, odd, x)


def samples(case, count, seed, extremes=False):
    """A seeded choice among those that eager accepts, each with its number."""
    op = operations()[case.name]
    torch.manual_seed(seed)
    made = islice(op.sample_inputs("cpu", getattr(torch, case.dtype)), MAX_SAMPLES)
    numbered = [(i, ((x.input, *x.args), x.kwargs)) for i, x in enumerate(made)]
    random.Random(f"{case} {seed}").shuffle(numbered)
    numbered = pytree.tree_map(with_extremes, numbered) if extremes else numbered

    def is_usable(sample):
        tensors = filter(torch.is_tensor, pytree.tree_leaves(sample))
        if any(x.layout != torch.strided or x.numel() > MAX_ELEMENTS for x in tensors):
            return False
        try:
            call(function(case), [sample])
        except Exception:
            return False
        return True

    return list(islice((x for x in numbered if is_usable(x[1])), count))


def function(case, count=1):
    """Sample `i` is on line `i + 1`, so that a plan tells which samples have kernels."""
    op = operations()[case.name]
    calls = "".join(f"op(*batch[{i}][0], **batch[{i}][1]),\n" for i in range(count))
    code = compile(f"lambda batch: [{calls}]", SOURCE, "eval")
    return eval(code, {"op": op.inplace_variant if case.in_place else op.op, "__name__": __name__})


def copied(x):
    """With the same strides, and the same memory around it."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone())
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def call(fn, batch, prepare=copied):
    """For each sample, its result and its arguments afterwards."""
    batch = pytree.tree_map(lambda x: prepare(x) if torch.is_tensor(x) else x, batch)
    torch.manual_seed(0)
    return [pytree.tree_leaves(x) for x in zip(fn(batch), batch, strict=True)]


def in_float64(case, sample):
    sample = pytree.tree_map_only(
        torch.dtype, lambda x: torch.double if x.is_floating_point else x, sample
    )
    try:
        widen = lambda x: x.double() if x.is_floating_point() else copied(x)  # noqa: E731
        return call(function(case), [sample], widen)[0]
    except Exception:
        return None


def difference(case, sample, got, want):
    """What is wrong, if anything."""
    if len(got) != len(want):
        return f"{len(got)} values for {len(want)}"
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
            if ours is not theirs and repr(ours) != repr(theirs):
                return f"value {i} is {ours!r}, not {theirs!r}"
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"value {i} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        if UNINITIALIZED.fullmatch(case.name):
            continue
        ours, theirs = ours.to_dense(), theirs.to_dense()
        rtol, atol = TOLERANCES.get(theirs.dtype.to_real(), (0, 0))
        if theirs.dtype == torch.complex32:
            ours, theirs = ours.cfloat(), theirs.cfloat()
        close = torch.isclose(ours, theirs, rtol, atol, equal_nan=True) if rtol else ours == theirs
        if not close.all() and theirs.is_floating_point() and (exact := in_float64(case, sample)):
            close |= as_accurate(ours, theirs, exact[i])
        if not close.all() and not (
            case.name == "topk" and i == 1 and are_ties(sample, ours, theirs)
        ):
            shown = (x[~close][:3].tolist() for x in (ours, theirs))
            return "value {} has {}, not {}".format(i, *shown)
    return None


def are_ties(sample, ours, theirs):
    """torch leaves open which of equal values `topk` takes, but it takes none twice."""
    x, _, dim, *_ = *sample[0], -1
    values = [x.gather(dim, at).double().nan_to_num(math.pi) for at in (ours, theirs)]
    return torch.equal(*values) and ours.sort(dim).values.diff(dim=dim).all()


def as_accurate(ours, theirs, exact):
    """Eager rounds too. An element may be twice as far from float64's as eager's worst is."""
    worst = (theirs.double() - exact).abs().nan_to_num(0, 0).max()
    return theirs.isfinite() & ((ours.double() - exact).abs() <= 2 * worst)


def compiled_call(case, batch, backend, dynamic, **options):
    torch.compiler.reset()
    settings = {"backend": backend, "dynamic": dynamic, "options": options or None}
    fn = torch.compile(function(case, len(batch)), fullgraph=len(batch) > 1, **settings)
    return call(fn, batch)


def judge(case, batch, dynamic):
    """A verdict and its detail for each sample."""
    plans = []
    try:
        got = compiled_call(case, batch, "fusewright", dynamic, threads=1, explain=plans.append)
    except Exception as error:
        if len(batch) > 1:
            return [judge(case, [sample], dynamic)[0] for sample in batch]
        detail = f"{type(error).__name__}: {error}"[:400]
        if isinstance(error, fw.Error):
            return [(REFUSED, detail)]
        try:
            compiled_call(case, batch, "aot_eager", dynamic)
        except Exception:
            return [(UNTRACEABLE, detail)]
        return [(CRASH, detail)]
    places = (at for plan in plans for kernel in plan.kernels for at in kernel.lines)
    ours = {at.line - 1 for at in places if at.file == SOURCE}
    want = call(function(case, len(batch)), batch)
    problems = (difference(case, *each) for each in zip(batch, got, want, strict=True))
    return [(WRONG, x) if x else (RIGHT if i in ours else LEFT, "") for i, x in enumerate(problems)]


def run(case, count=SAMPLES_IN_A_GRAPH, seed=0, dynamic=False, extremes=False):
    """The number, the verdict and the detail of each sample that was tried."""
    found = []
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        chosen = samples(case, count, seed, extremes)
        for start in range(0, len(chosen), SAMPLES_IN_A_GRAPH):
            numbers, batch = zip(*chosen[start : start + SAMPLES_IN_A_GRAPH], strict=True)
            verdicts = judge(case, list(batch), dynamic)
            found += [(i, *x) for i, x in zip(numbers, verdicts, strict=True)]
            if all(verdict == LEFT for verdict, _ in verdicts):
                break
    return found


def in_another_process(todo, *settings):
    """So that a case which kills its process is reported like any other."""
    pending = list(reversed(todo))
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            while pending:
                case = pending.pop()
                try:
                    yield case, pool.submit(run, case, *settings).result()
                except BrokenProcessPool:
                    yield case, [(-1, CRASH, "the process died")]
                    break


def failed(found):
    return [x for x in found if x[1] in (WRONG, CRASH)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ops", default=".*", help="a regular expression for whole names")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=SAMPLES_IN_A_GRAPH, help="for each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="compile with open sizes")
    parser.add_argument("--extremes", action="store_true", help="mix NaNs and the like into floats")
    parser.add_argument("--shard", default="1/1", help="2/4 is the second of four parts")
    parser.add_argument("--log", type=Path, help="cases that passed in this file are not run again")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch would start CUDA, which no fork survives.
    part, parts = map(int, args.shard.split("/"))
    chosen = [x for x in cases(args.dtypes) if re.fullmatch(args.ops, x.name)][part - 1 :: parts]
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    results = dict(map(json.loads, lines))
    todo = [x for x in chosen if str(x) not in results or failed(results[str(x)])]
    torch.set_num_threads(1)
    logging.disable()  # torch logs a traceback for each sample that it cannot trace.
    for case, found in in_another_process(
        todo, args.samples, args.seed, args.dynamic, args.extremes
    ):
        results[str(case)] = found
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps([str(case), found]), file=log)
        for number, verdict, detail in found:
            if verdict not in (RIGHT, LEFT):
                print(f"{case}, sample {number}: {verdict}: {detail.splitlines()[0]}", flush=True)
    counts = Counter(verdict for case in chosen for _, verdict, _ in results[str(case)])
    print(f"{len(chosen)} cases, {counts.total()} samples:", dict(counts))
    return int(bool(counts[WRONG] or counts[CRASH]))


if __name__ == "__main__":
    sys.exit(main())
