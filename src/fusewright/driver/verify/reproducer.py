"""Writes a folder that shows a fault with nothing but fusewright installed."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import numpy as np

from fusewright.backends.interface import Backend
from fusewright.driver.saved.file import save
from fusewright.driver.verify.cases import Finding

VERSION = 1
MOST_ELEMENTS = 1000
FILES = "reproduce.py", "report.txt", "kernel.fw", "data.npz"


def write(folder: Path, finding: Finding, backend: Backend, report: str) -> None:
    script, text, executable, data = (folder / name for name in FILES)
    built, arguments, weights, result = finding.case()
    save(executable, backend, built, weights)
    about = {
        "version": VERSION,
        "target": backend.name,
        "threads": getattr(backend, "threads", None),
        "arguments": [[x.dtype.name, x.shape] for x in arguments],
        "result": result,
        "start": finding.start,
    }
    # As bytes, because NumPy's files have no bfloat16.
    arrays = {
        f"p{i}": np.ascontiguousarray(x).reshape(-1).view(np.uint8) for i, x in enumerate(arguments)
    }
    arrays |= finding.mismatch.where(slice(MOST_ELEMENTS))._asdict()
    np.savez_compressed(data, about=json.dumps(about), **arrays)  # type: ignore[arg-type]
    sections = [report, *(x for kernel in built.kernels for x in (kernel.spec, kernel.source))]
    text.write_text("\n\n".join(sections), "utf-8")
    shutil.copyfile(Path(__file__).with_name("reproduce.py"), script)
