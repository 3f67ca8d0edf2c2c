"""From C functions to a file, with the headers that they need."""

from __future__ import annotations

import re
from collections.abc import Sequence

HEADERS = {
    "bytes.h": "add_block",
    "byte_panels.h": "add_panel",
    "partial_dots.h": "add_partial_dots",
    "pairs.h": "multiply_pairs",
    "staging.h": "next_rows",
    "prefetch.h": "request_",
    "tables.h": "table_gather",
    "fours.h": "four_floats",
    "sort.h": "radix_",
}
"""Each header is included if a kernel calls that function."""
TYPED_HEADERS = {"tiles.h": "multiply|transpose", "attention.h": "merge_strand"}
"""Each header is included for every type with which one of these functions is called."""


def translation_unit(sources: Sequence[str], lanes: int) -> str:
    """A file in which the functions are called `kernel0`, `kernel1` and so on."""
    lines = [f"#define W {lanes}", '#include "functions.h"']
    lines += (f'#include "{x}"' for x, call in HEADERS.items() if call in "".join(sources))
    for header, functions in TYPED_HEADERS.items():
        for name in sorted(set(re.findall(rf"\b(?:{functions})_([fiu]\d+)", "".join(sources)))):
            lines += [f"#define T {name}", f'#include "{header}"']
    panels = re.findall(r"\badd_panel_(\d)_(\d)_(\w+)", "".join(sources))
    lines += (f"ADD_PANEL({', '.join(x)})" for x in sorted(set(panels)))
    named = (source.replace("kernel(", f"kernel{i}(", 1) for i, source in enumerate(sources))
    return "\n".join([*lines, *named])
