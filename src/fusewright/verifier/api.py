"""`fw.verify`: checks its arguments, runs the search, and gives the verdict."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from fusewright.backends.absent import Absent
from fusewright.backends.interface import Backend
from fusewright.driver.executable import Executable, runner_of
from fusewright.errors import Error
from fusewright.explain.report import Report
from fusewright.paths import as_path
from fusewright.verifier.verdicts import Verification, VerifyError

if TYPE_CHECKING:
    from fusewright.verifier.cases import Finding


@runtime_checkable
class CallsExecutables(Protocol):
    """Something whose call runs executables in turn: a jitted function, or a torch module."""

    def executable_calls(
        self, args: tuple[Any, ...], named: dict[str, Any]
    ) -> Iterator[tuple[Executable, Sequence[Any], int]]:
        """Each executable with its arguments, and how many kernels `explain` lists before it."""


def verify(
    exe: Executable | CallsExecutables,
    /,
    *args: Any,
    reproducer: str | os.PathLike[str] | None = None,
    **named: Any,
) -> Verification:
    """Run a call one launch at a time, and compare each with the reference on the same inputs.

    The first that is wrong, or makes a NaN, raises a `VerifyError`. A script and data that show the
    fault go to the folder `reproducer`, or to a new temporary one. No argument is changed.
    """
    if isinstance(exe, CallsExecutables):
        return _total([_verify(*call, reproducer) for call in exe.executable_calls(args, named)])
    if not isinstance(exe, Executable):
        got = type(exe).__name__
        raise Error(f"verify takes an executable, but got a {got}", hint="make one with fw.compile")
    return _verify(exe, runner_of(exe).positional(args, named), 0, reproducer)


def _verify(exe: Executable, args: Sequence[Any], earlier: int, reproducer: object) -> Verification:
    from fusewright.ir.spec import Contraction, leaves
    from fusewright.verifier.search import Search  # It loads the passes.

    runner = runner_of(exe)
    signature, backend = runner.signature, runner.backend
    if isinstance(backend, Absent):
        problem = f"this machine has no device for target {backend.name!r}"
        raise Error(f"cannot verify `{signature.name}`: {problem}", hint="compile it where it runs")
    if runner.provenance is None:
        problem = "it was loaded from a file, which does not hold its program"
        hint = "compile the program with fw.compile, and verify that"
        raise Error(f"cannot verify `{signature.name}`: {problem}", hint=hint)
    if any(x.fp8_rows for spec in runner.provenance.specs for x in leaves(spec.parts, Contraction)):
        problem = "the reference does not round to fp8 as its matmuls do"
        hint = 'compile it without activations="fp8", and verify that'
        raise Error(f"cannot verify `{signature.name}`: {problem}", hint=hint)
    folder = None if reproducer is None else as_path(reproducer)
    if folder and folder.exists() and not folder.is_dir():
        raise Error(f"reproducer must name a folder, but {folder} is a file")
    arrays, sized = runner.accept(args)
    with backend.active(), np.errstate(all="ignore"):
        search = Search(runner, runner.provenance, arrays, sized)
        if finding := next(search.findings(), None):
            raise _error(finding, backend, exe.explain(*args), earlier, folder)
    counts = len(sized.launches), search.elements, search.undecided
    return Verification(signature.name, backend.name, *counts, tuple(dict.fromkeys(search.notes)))


def _total(parts: Sequence[Verification]) -> Verification:
    if not parts:
        raise Error("there is nothing to verify: the call launches no kernel")
    counts = zip(*((x.launches, x.elements, x.undecided) for x in parts), strict=True)
    launches, elements, undecided = map(sum, counts)
    notes = tuple(dict.fromkeys(note for x in parts for note in x.notes))
    return Verification(parts[0].name, parts[0].target, launches, elements, undecided, notes)


def _error(
    finding: Finding, backend: Backend, report: Report, earlier: int, folder: Path | None
) -> Error:
    from fusewright.verifier import reproducer, wording

    finding = wording.worst_first(finding)
    message = wording.describe(finding, report, earlier)
    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="fusewright-fault-"))
        folder.mkdir(parents=True, exist_ok=True)
        reproducer.write(folder, finding, backend, message)
        hint = f"python {folder / 'reproduce.py'} shows it; attach that folder to a bug report"
    except (OSError, Error) as failure:
        folder, hint = None, f"no reproducer could be written: {failure}"
    error = VerifyError(message, hint=hint)
    error.kind, error.reproducer = finding.kind, folder
    error.launch = None if finding.launch is None else earlier + finding.launch
    error.kernel = None if finding.launch is None else report.kernels[finding.launch]
    error.lines = error.kernel.lines if error.kernel else ()
    return error
