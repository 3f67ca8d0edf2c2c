"""Benchmarks. Every figure is a ratio to a peer or a ceiling that is timed in the same run."""
