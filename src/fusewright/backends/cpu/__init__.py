"""The CPU back end: C with SIMD vectors, run on a persistent thread pool."""
