"""Whole models on a CPU, beside llama.cpp on the same GGUF file."""
