"""Quantizes a whole model with calibration, a layer at a time, and measures what that costs."""
