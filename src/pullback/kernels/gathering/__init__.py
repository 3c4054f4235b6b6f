"""Gathering by a tensor of indices, and its adjoint, which adds in a way that repeats.

A CPU sorts the terms by destination, and adds them in float64 in source order. A GPU sorts many
whole rows too, and adds them in chunks. Otherwise it adds in fixed point, with a scale for each
element of the destination.
"""
