"""Checkpoints, and architectures as tensor code. Nothing here knows about kernels or targets."""
