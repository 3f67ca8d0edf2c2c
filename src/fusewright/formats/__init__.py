"""Weight formats. Each is plain tensor code, which is both its definition and what gets fused."""

from fusewright.formats import blocks, grouped, mlc
from fusewright.formats.define import REGISTRY

BUILT_IN = dict(REGISTRY)
REGISTRY.freeze()

__all__ = ["BUILT_IN", "blocks", "grouped", "mlc"]
