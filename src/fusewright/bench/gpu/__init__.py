"""Benchmarks on an NVIDIA GPU, beside the kernels that torch users have."""
