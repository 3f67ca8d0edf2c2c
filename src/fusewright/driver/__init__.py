"""The driver joins the passes to a back end, and runs the result."""
