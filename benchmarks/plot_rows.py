"""Plots speed against rows. It needs matplotlib.

fusewright bench --only matmul --json | python benchmarks/plot_rows.py docs/rows.svg
"""

import json
import re
import sys
from collections import defaultdict

from matplotlib import pyplot


def main(path: str) -> None:
    report = json.load(sys.stdin)
    times: dict[str, dict[int, float]] = defaultdict(dict)
    for result in report["results"]:
        if found := re.search(r"(\d+) rows?$", result["name"]):
            times["fusewright"][int(found[1])] = result["ours"]
            times[result["peer_name"]][int(found[1])] = result["peer"]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    blas = next(name for name in times if name.endswith("BLAS"))
    for name, each in times.items():
        speeds = [times[blas][rows] / time for rows, time in each.items()]
        axes.plot(list(each), speeds, marker=".", label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="Rows", ylabel=f"Speed as a multiple of {blas} f16", title=report["device"])
    axes.legend()
    figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main(sys.argv[1])
