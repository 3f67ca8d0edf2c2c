"""OpenCL C 1.2, for Adreno and for any other device with a driver."""
