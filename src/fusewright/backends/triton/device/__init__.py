"""Functions that generated kernels call. A kernel imports them from `nvidia` or from `plain`."""
