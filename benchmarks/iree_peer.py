"""Times MLIR programs beside IREE on this CPU, in turn, with every weight an argument.

    pip install -e '.[iree]'
    python benchmarks/iree_peer.py [FOLDER] [NAME[:TOKENS] ...]

FOLDER holds the programs and a `workloads.py` with their inputs and references. It defaults to
`examples/mlir`. IREE gets the better of its builds with and without data tiling.
"""

import re
import runpy
import statistics
import sys
import time
import warnings
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np

import fusewright as fw

FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3"]
SECONDS = 3


def in_todays_spelling(text):
    """What IREE 3.14 needs changed before it takes older programs. None of it alters their work."""
    text = re.sub(r"(linalg_ext\.attention )\{(indexing_maps = .*?\])\} ins", r"\1<\2> ins", text)

    def literal_sizes(found):
        sizes, static = found[2].split(", "), found[4].split("x")
        mixed = (
            known if known != "?" else size for size, known in zip(sizes, static, strict=False)
        )
        return f"{found[1]}{', '.join(mixed)}{found[3]}{found[4]}"

    text = re.sub(r"(output_shape \[)(.*?)(\] : \S+ into tensor<)([^>]*)", literal_sizes, text)

    def filled_candidates(found):
        start, values, indices, kinds = found.groups()
        first, second = kinds.split(", ")
        return (
            "%lowest = arith.constant 0xFF800000 : f32\n%nowhere = arith.constant 0 : i32\n"
            f"%lows = linalg.fill ins(%lowest : f32) outs({values} : {first}) -> {first}\n"
            f"%places = linalg.fill ins(%nowhere : i32) outs({indices} : {second}) -> {second}\n"
            f"{start}outs(%lows, %places : {kinds})"
        )

    return re.sub(r"(.*linalg_ext\.topk .*)outs\((\S+), (\S+) : (.*?)\)", filled_candidates, text)


def peers(work, config):
    """Each build of the program that IREE can make."""
    text = in_todays_spelling(work.path.read_text())
    for extra in ([], ["--iree-opt-data-tiling"]):
        try:
            binary = iree.compiler.compile_str(
                text, target_backends=["llvm-cpu"], extra_args=FLAGS + extra
            )
        except iree.compiler.CompilerToolError:
            continue
        context = iree.runtime.SystemContext(config=config)
        module = iree.runtime.VmModule.copy_buffer(context.instance, binary)
        context.add_vm_module(module)
        yield context.modules[module.name][work.entry]


def seconds(call, args):
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def main(folder=Path(__file__).parents[1] / "examples" / "mlir", *names):
    workloads = runpy.run_path(str(Path(folder, "workloads.py")))
    config, error = iree.runtime.Config("local-task"), workloads["relative_error"]
    print(f"{'':24}{'tokens':>7}{'fusewright':>13}{'IREE':>13}{'ratio':>8}")
    for name in names or workloads["WORKLOADS"]:
        name, _, tokens = name.partition(":")
        work = workloads["WORKLOADS"][name]
        exe = fw.compile(fw.load_mlir(work.path, entry=work.entry), target="cpu", strict=True)
        builds = list(peers(work, config))
        for sizes in ({**work.full, "seq": n} for n in (1, int(tokens or work.full["seq"]))):
            if sizes["seq"] == 1 and "batch" in sizes:
                sizes["batch"] = 1
            args = work.inputs(np.random.default_rng(0), **sizes)
            want = work.reference(*args)
            assert error(exe(*args), want) <= work.tolerance
            # IREE's arguments are put on its device first, so that no copy is timed.
            placed = [
                x if isinstance(x, int) else iree.runtime.asdevicearray(config.device, x)
                for x in args
            ]
            right = [x for x in builds if error(x(*placed).to_host(), want) <= work.tolerance]
            rivals, times = [(exe, args), *((build, placed) for build in right)], []
            while np.sum(times) < SECONDS or (len(times) < 3 and np.sum(times) < 10 * SECONDS):
                times.append([seconds(*rival) for rival in rivals])
            ours, *theirs = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
            peer = (
                f"{min(theirs):10.2f} ms{min(theirs) / ours:8.1f}" if theirs else f"{'fails':>13}"
            )
            print(f"{name:24}{sizes['seq']:7}{ours:10.2f} ms{peer}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fw.SourceWarning)
    main(*sys.argv[1:])
