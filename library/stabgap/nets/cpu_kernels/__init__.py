"""Layers that compute the same functions as torch's, and do so faster on a CPU."""
