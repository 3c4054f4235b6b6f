"""The kernels of fused ops."""
