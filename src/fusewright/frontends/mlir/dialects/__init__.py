"""Every operation that can be imported, by its full name."""

from fusewright.frontends.mlir.dialects import (
    affine,
    arith,
    attention,
    check,
    complex,
    flow,
    func,
    linalg,
    math,
    packing,
    ranking,
    scattering,
    scf,
    tensor,
    util,
)
from fusewright.frontends.mlir.table import Entry

_MODULES = (
    *(affine, arith, check, complex, flow, func, linalg, math, packing, scf, tensor, util),
    *(attention, ranking, scattering),
)
OPS: dict[str, Entry] = {name: entry for each in _MODULES for name, entry in each.ops.items()}
