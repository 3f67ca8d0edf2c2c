"""Tensor code: the `Tensor` class, the array functions, and tracing."""
