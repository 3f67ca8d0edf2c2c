"""The Hessians of a site's matrices, from the inputs that a stream has brought to it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fusewright.backends.interface import Memory
from fusewright.errors import Error
from fusewright.feedback.device import Device
from fusewright.feedback.hessian import Factored, energies, factored, products
from fusewright.ir.arrays import to_numpy
from fusewright.ir.graph import Node
from fusewright.quantizer.stages import Stream
from fusewright.quantizer.traced import Site
from fusewright.tensor.core import Tensor


def rows_of(stream: Stream, node: Node) -> Memory:
    x = stream.values[node]
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def pooled(device: Device, site: Site, stream: Stream, extra: float = 0) -> Factored:
    """Over all the tokens, whichever experts they go to."""
    x = rows_of(stream, site.x)
    return factored(device, _hessian(device, site, x), x.shape[0], extra)


def of_each_expert(device: Device, site: Site, stream: Stream, count: int) -> Iterator[Factored]:
    """Over its own tokens. Where experts share an input, all the tokens count as K / 2 more."""
    assert site.experts
    x, ids = rows_of(stream, site.x), to_numpy(stream.values[site.experts]).reshape(-1)
    (total, size), sharing = x.shape, len(ids) // x.shape[0]
    prior = _hessian(device, site, x) if total == stream.windows.size else None
    for expert in range(count):
        rows = np.flatnonzero(ids == expert) // sharing
        own, samples = products(device, x, x, rows), len(rows)
        if prior is not None:
            share = np.full(1, size / 2 / total, np.float32)
            own, samples = device(_blended, "k k, k k, 1", own, prior, share), samples + size // 2
        yield factored(device, _checked(device, site, own), samples)


def _hessian(device: Device, site: Site, x: Memory) -> Memory:
    return _checked(device, site, products(device, x, x, np.arange(x.shape[0])))


def _checked(device: Device, site: Site, hessian: Memory) -> Memory:
    if not np.isfinite(energies(device, hessian)).all():
        problem = f"the inputs of {site.names[0]} are not finite on the calibration text"
        raise Error(problem, hint="check that the model works before it is quantized")
    return hessian


def _blended(own: Tensor, prior: Tensor, share: Tensor) -> Tensor:
    return own + prior * share
