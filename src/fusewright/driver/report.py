"""What `explain` returns."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field
from typing import Any, NamedTuple

from fusewright.backends.interface import Kernel
from fusewright.driver.schedule import Schedule
from fusewright.errors import Location, human_bytes
from fusewright.ir.plan import Launch, Plan
from fusewright.ir.signature import Sizes

WIDTH = 100


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    kind: str
    ops: tuple[str, ...]
    """The operations that were fused into it."""
    lines: tuple[Location, ...]
    bytes_read: int
    bytes_written: int
    flops: int
    products: str
    """The type in which it multiplies."""
    reason: str
    """Why it writes what it writes."""
    notes: tuple[str, ...]
    spec: str = field(repr=False)
    """What the back end was told."""
    code: str = field(repr=False)


class Planned(NamedTuple):
    """What a report's page shows beyond its fields."""

    plan: Plan
    launches: Sequence[Launch]
    """Those that run."""
    sizes: Sizes
    sources: Mapping[str, int]


@dataclass(frozen=True, repr=False)
class Report:
    """The plan that runs for some sizes. `str(report)` is a table, and a notebook shows a page."""

    name: str
    target: str
    sizes: dict[str, int]
    temp_bytes: int
    """Temporaries between kernels, and the workers' scratch."""
    kernels: list[KernelReport]
    _planned: InitVar[Planned | None] = None

    def __post_init__(self, _planned: Planned | None) -> None:
        object.__setattr__(self, "_planned", _planned)  # No field, so that fields stay plain data.

    @property
    def launches(self) -> int:
        return len(self.kernels)

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "launches": self.launches}

    def to_html(self) -> str:
        """One self-contained page, with the source beside the kernels."""
        from fusewright.driver.page.document import document  # It builds on this module.

        return document(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write that page to a file."""
        from fusewright.driver.page.document import write

        write(path, self.to_html())

    def _repr_html_(self) -> str:
        from fusewright.driver.page.document import framed

        return framed(self)

    def __repr__(self) -> str:
        sizes = "".join(f", {name} = {value}" for name, value in self.sizes.items())
        launches = f"{self.launches} launch{'' if self.launches == 1 else 'es'}"
        rows = [
            f"{self.name} on {self.target}{sizes}: {launches}, "
            f"{human_bytes(self.temp_bytes)} of temporary memory",
            "",
            f"{'runs':>5}  {'kernel':<20}{'reads':>12}{'writes':>12}{'FLOPs':>16}",
        ]
        for kernel, runs in Counter(self.kernels).items():
            traffic = (f"{human_bytes(x):>12}" for x in (kernel.bytes_read, kernel.bytes_written))
            rows.append(f"{runs:>5}  {kernel.kind:<20}{''.join(traffic)}{kernel.flops:>16,}")
            rows += _details(kernel)
        return "\n".join(rows)


def _details(kernel: KernelReport) -> list[str]:
    files: dict[str, list[str]] = {}
    for file, line in sorted({(at.file, at.line) for at in kernel.lines}):
        files.setdefault(os.path.basename(file), []).append(str(line))
    details = {
        "fuses": ", ".join(kernel.ops),
        "lines": "; ".join(f"{file}:{','.join(lines)}" for file, lines in files.items()),
        "how": "; ".join(kernel.notes),
        "stores": kernel.reason,
    }
    return [
        textwrap.fill(text, WIDTH, initial_indent=f"{'':9}{label:8}", subsequent_indent=" " * 17)
        for label, text in details.items()
        if text
    ]


def report(
    name: str,
    target: str,
    schedule: Schedule,
    kernels: Sequence[Kernel],
    planned: Planned | None = None,
) -> Report:
    return Report(
        name,
        target,
        {symbol.name: value * symbol.step for symbol, value in schedule.sizes.items()},
        schedule.arena_bytes + schedule.queue.scratch_bytes,
        [
            _launch(x, kernels[x.kernel].form_at(schedule.sizes), schedule.sizes)
            for x in schedule.launches
        ],
        planned,
    )


def _launch(launch: Launch, kernel: Kernel, sizes: Sizes) -> KernelReport:
    about = launch.description
    return KernelReport(
        about.kind,
        tuple(dict.fromkeys(origin.op for origin in about.origins)),
        tuple(dict.fromkeys(origin.at for origin in about.origins if origin.at)),
        int(about.bytes_read.evaluate(sizes)),
        int(about.bytes_written.evaluate(sizes)),
        int(about.flops.evaluate(sizes)),
        kernel.products,
        about.reason,
        about.notes,
        kernel.spec,
        kernel.source,
    )
