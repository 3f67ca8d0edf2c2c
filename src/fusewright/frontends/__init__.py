"""Other languages that become the graph which tracing builds."""
