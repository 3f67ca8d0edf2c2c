"""Runs a tiny random model of each causal type in transformers from transformers' own code.

    python -m tests.campaigns.other_models [TYPE...] [--compile] [--layers N]

Each is compared with transformers in a prefill, in a batch that mixes three sequences, and in a
decode step. That runs in the interpreter, or with --compile also through `fw.load_model`. A type is
right, refused or WRONG, or it is untried if transformers itself cannot run the shrunken config.
"""

import argparse
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusewright as fw
from fusewright.checkpoints.config import Settings
from fusewright.models import ARCHITECTURES, has_architecture
from tests.support import shrunken
from tests.support.steps import Interpreted

TOLERANCE = 1e-4


def verdict(kind, layers, compiles):
    with tempfile.TemporaryDirectory() as folder:
        try:
            theirs = shrunken.save(shrunken.shrunken(kind, layers), folder)
            want = shrunken.logits(theirs, shrunken.IDS)
        except Exception as error:
            return "untried", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        try:
            with warnings.catch_warnings(action="error", category=fw.SourceWarning):
                error, detail = shrunken.worst_error(Interpreted(folder), theirs), ""
            if compiles:
                model = fw.load_model(folder, target="cpu")
                error = max(error, shrunken.distance(model.logits(shrunken.IDS), want))
                detail = f", {model.explain().launches} launches"
        except fw.Error as error:
            lines = re.sub(r"\S*/", "", error.problem).splitlines()
            return "refused", lines[len(lines) > 1]
        except Exception:
            return "WRONG", traceback.format_exc(-4)
    return "right" if error < TOLERANCE else "WRONG", f"{error:.0e}{detail}"


def has_file(kind):
    return has_architecture(Settings({"model_type": kind}, Path("config.json")))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", help="by default, all that have no model file")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kinds = options.types or [x for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not has_file(x)]
    found = defaultdict(list)
    for kind in kinds:
        start = time.process_time()
        with mock.patch.dict(ARCHITECTURES, clear=True):
            outcome, detail = verdict(kind, options.layers, options.compile)
        found[outcome].append(kind)
        print(f"{kind}: {outcome}, {detail} ({time.process_time() - start:.0f} s)", flush=True)
    for outcome, each in found.items():
        print(f"\n{len(each)} {outcome}: {', '.join(each)}")
    sys.exit("WRONG" in found)


if __name__ == "__main__":
    main()
