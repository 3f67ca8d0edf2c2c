"""Writing a figure of matplotlib's, which is imported only when there is one to draw."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fusewright.errors import Error
from fusewright.files.atomic import replacing, require_replaceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ".svg", ".png", ".pdf"


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in KINDS:
        raise Error(f"a plot's name must end in one of {', '.join(KINDS)}, but it is {path}")
    require_replaceable(path.expanduser())
    if not find_spec("matplotlib"):
        raise Error("--plot needs matplotlib", hint="pip install matplotlib")


def save(figure: Figure, path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}), replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
