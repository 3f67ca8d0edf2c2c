"""Graphs of torch's ATen operations, as programs. Only this package and its users import torch."""
