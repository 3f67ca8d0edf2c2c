"""Importing this fills the table."""

from fusewright.frontends.aten.ops import (  # noqa: F401
    indexing,
    pointwise,
    products,
    reductions,
    views,
)
