"""Sizes, indices, scalar expressions, the graph, and what passes hand to back ends."""
