"""From a graph to a plan and its kernel specs. `pipeline` lists the passes in order."""
