"""Takes every family through the quantizer's stages and its rescaling, beside transformers.

python -m tests.campaigns.quantizing TARGET[,whole] [NAME ...]

TARGET may be `interpreted`. With `whole` it also quantizes each to Q4_0, with calibration and
without, and gives the ratio of their KL divergences.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright.checkpoints.find import find
from tests.campaigns.verdict import report
from tests.support import checkpoints, quantizing, writing
from tests.support.families import FAMILIES


def gain(name, folder, target):
    text = "".join(np.random.default_rng(0).choice([*"abcdefghijklmnopqrstuvwxyz \n"], 5000))
    ids = find(folder / "model").tokenizer.encode(text[::-1]).ids[:100]
    want, found = checkpoints.interpreted(folder / "model", ids), []
    for i, options in enumerate([{"text": text}, {"calibrate": False}]):
        file = fw.quantize_model(
            folder / "model", folder / f"{i}.gguf", type="Q4_0", target=target, **options
        )
        found.append(checkpoints.divergence(want, checkpoints.interpreted(file.path, ids)))
    print(f"{name}: KL {found[0]:.2g}, or {found[0] / found[1]:.2f} of that without calibration")
    return found[0] / found[1]


def main(how, *names):
    (target, *ways), wrong = how.split(","), 0
    for name in names or [*writing.PLAIN, *FAMILIES]:
        with tempfile.TemporaryDirectory() as folder:
            wrong += report(name, quantizing.errors(name, Path(folder), target))
            if "whole" in ways and name in writing.WRITTEN:
                wrong += not gain(name, Path(folder), target) < 1
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
