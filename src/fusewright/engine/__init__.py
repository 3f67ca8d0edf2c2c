"""Running language models: compiling a checkpoint, the KV cache, sampling and text."""
