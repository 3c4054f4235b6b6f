"""Convolutions. `geometry` turns each pass into correlations, and `planners` tries in turn:

1. `halo`: GPU kernels for layers with few channels in a group;
2. `tensor_products`: matrix products on tensor cores;
3. `products`: matrix products on ordinary multiply-adds;
4. `direct`: the kernels that take anything.
"""
