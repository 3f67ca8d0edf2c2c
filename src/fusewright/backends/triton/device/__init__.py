"""Functions that generated kernels call."""
# ruff: noqa: F403

from fusewright.backends.triton.device.hardware import *
from fusewright.backends.triton.device.scalars import *
from fusewright.backends.triton.device.threads import *
from fusewright.backends.triton.device.tiles import *
