"""Mutates valid files, and checks that their readers raise nothing but `fw.Error`, and soon.

    python tests/fuzz.py gguf --minutes 15
    python tests/fuzz.py gguf --case 1234 --keep FOLDER

A case depends only on its reader, the seed and its number.
"""

import argparse
import collections
import importlib
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import fusewright as fw

READERS = {
    "mlir": "programs",
    "gguf": "models",
    "huggingface": "models",
    "mlc": "models",
    "saved": "saved",
}
"""The module whose function of that name fills a folder, and returns what reads it."""
MOST_SECONDS, MOST_BYTES = 5, 1 << 30


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow(f"it took over {MOST_SECONDS} s")


def outcome(reader, seed, number, folder):
    """Either "read" or "refused". Whatever else happens is raised."""
    write = getattr(importlib.import_module(f"fuzzing.{READERS[reader]}"), reader)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    read = write(random.Random(f"{seed}/{number}"), folder)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore", fw.SourceWarning)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS * bool(signal.getsignal(signal.SIGPROF)))
        try:
            read()
        except fw.Error:
            return "refused"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def campaign(reader, seed, minutes, folder):
    """Prints the first case that fails at each line of the product."""
    counts, places = collections.Counter(), set()
    for number in itertools.count():
        if time.process_time() > 60 * minutes:
            break
        try:
            counts[outcome(reader, seed, number, folder)] += 1
        except KeyboardInterrupt:
            break
        except BaseException as error:  # Rust's panics are no `Exception`.
            counts["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            last = ([x for x in frames if "/src/" in x.filename] or frames)[-1]
            if (place := f"{Path(last.filename).name}:{last.lineno}") not in places:
                places.add(place)
                print(f"case {number}: {place}: {error!a:.160}", flush=True)
    spent, peak = time.process_time() / 60, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tally = ", ".join(f"{counts[x]} {x}" for x in ("read", "refused", "failed"))
    print(f"{reader}: {counts.total()} cases in {spent:.1f} CPU minutes: {tally}; {peak >> 10} MiB")
    return counts["failed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--minutes", type=float, default=1, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one, and show its traceback")
    parser.add_argument("--keep", type=Path, help="copy that case's files to this new folder")
    given = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", RUST_BACKTRACE="0")
    signal.signal(signal.SIGPROF, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "case")
        if given.case is None:
            sys.exit(bool(campaign(given.reader, given.seed, given.minutes, folder)))
        try:
            print(outcome(given.reader, given.seed, given.case, folder))
        finally:
            if given.keep:
                shutil.copytree(folder, given.keep)


if __name__ == "__main__":
    main()
