"""Writers of quantized models: GGUF for llama.cpp, and compressed-tensors for vLLM."""
