"""Separable linear maps: padding and interpolation. Their transposes are gathers too.

In interpolation each axis is a map of windows and weights, in fixed-point positions so that all
back ends agree, and the transpose reads the transposed table. In padding each axis is up to three
straight pieces, read forwards for the op and backwards for its transpose.
"""
