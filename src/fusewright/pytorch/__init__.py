"""torch modules: the `torch.compile` back end and `from_torch`."""
