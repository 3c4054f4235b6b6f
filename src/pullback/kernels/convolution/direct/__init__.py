"""Convolutions straight from memory, with a tile of sums in registers.

They take any convolution on any device. CPUs use them for depthwise and thin layers, and GPUs for
what neither the halo kernels nor matrix products take.
"""
