"""The GPU back end: Triton kernels, with torch for memory, streams and graphs."""
