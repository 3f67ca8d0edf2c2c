"""Plots the ratios to llama.cpp, for the results of several files. It needs matplotlib.

fusewright bench MODEL.gguf --llama-bench PROGRAM --json -o MODEL.json
python benchmarks/plot_llama_cpp.py docs/llama-cpp.svg *.json
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

PHASES = {"prefill": "Prefill, 512 tokens", "decode": "Decode, 128 tokens"}


def main(path: str, *files: str) -> None:
    reports = [json.loads(Path(file).read_text()) for file in files]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for result in (x for report in reports for x in report["results"]):
        model, _, phase = result["name"].rpartition(", ")
        if result["peer_name"] == "llama.cpp":
            ratios[phase][model] = result["ratio"]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(7, 3), sharey=True, layout="constrained")
    for axes, (phase, title) in zip(panels, PHASES.items(), strict=True):
        axes.bar_label(axes.barh(list(ratios[phase]), ratios[phase].values()), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=1)
        axes.margins(x=0.18)
        axes.set(title=title, xlabel="Speed as a multiple of llama.cpp's")
    panels[0].invert_yaxis()
    figure.suptitle(reports[0]["device"])
    figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
