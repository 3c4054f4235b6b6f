"""Winograd's algorithm for dense layers with three taps on an axis (Lavin and Gray, 2016).

A tile of outputs is a product of polynomials, so it follows from their values at a few points.
Images and weights are taken to those points, where each is one matrix product over the channels,
and the results are taken back. A tile of 4 by 4 needs 36 products in place of 144.
"""
