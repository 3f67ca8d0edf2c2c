"""Benchmarks on an NVIDIA or AMD GPU, beside the kernels that torch users have."""
