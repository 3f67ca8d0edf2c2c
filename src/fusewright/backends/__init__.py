"""Back ends turn a `KernelSpec` into code, and run it. They never see the graph."""
