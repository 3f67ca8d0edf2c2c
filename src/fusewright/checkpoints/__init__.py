"""Models as people keep them. In any container, settings and weights get Hugging Face's names."""
