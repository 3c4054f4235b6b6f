"""Convolutions straight from memory, with a tile of sums in registers.

They take any convolution on any device. CPUs use them for depthwise and thin layers, and GPUs for
what neither the halo kernels nor matrix products take: layers that are small or float64.

Lanes lie along the width, or across groups if channels are last. On a CPU a vector then holds
several groups of 2, 4 or 8 channels, and shuffles within each; those layers skip `products`.
"""
