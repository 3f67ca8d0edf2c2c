"""Tensor parallelism: each rank runs its share of every layer, and all add up the results."""
