"""Linalg-on-tensors MLIR: `parser` reads the text, and `importer` runs it on graph nodes."""
