"""Weight formats. Each is plain tensor code, which is both its definition and what gets fused."""

from fusewright.formats import blocks, grouped, lattices, mlc, scaled
from fusewright.formats.define import BUILT_IN, REGISTRY

BUILT_IN.update(REGISTRY)

__all__ = ["BUILT_IN", "blocks", "grouped", "lattices", "mlc", "scaled"]
