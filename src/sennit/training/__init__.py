"""Gradients, the trainer, curvature, the SciPy bridge, several devices and batching."""
