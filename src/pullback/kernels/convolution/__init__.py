"""Convolutions. `geometry` turns each pass into correlations, and `planners` tries in turn:

1. `halo`, on GPUs: depthwise layers, groups of a few channels, stems, and layers of up to about 48
   channels (128 if the other side has at most 32).
2. `tensor_products`: dense layers on CUDA from sm_80 on, in half types or TF32, as a `Contraction`
   on tensor cores. Up to nine phases share a launch.
3. `few_outputs`, on GPUs: from many adjacent channels to at most four.
4. `winograd`: wide layers of stride 1 with three taps on an axis.
5. `products`: other dense layers, as a `Contraction` on multiply-adds, with no im2col buffer. A CPU
   reads a padded copy.
6. `direct`: the kernels that take anything.

A strided transpose is split into *phases*, the outputs that meet the same taps, so that it does no
work on zeros. A result's layout follows the input's, or the weight's if the input has one channel
or broadcasts its channels.
"""
