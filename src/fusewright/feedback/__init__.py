"""Quantizing a matrix with error feedback (GPTQ), in any format of `code * scale + offset`.

All the arithmetic is tensor code, which is compiled for the caller's target.
"""
