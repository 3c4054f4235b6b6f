"""Kernels for batches of small square matrices."""
