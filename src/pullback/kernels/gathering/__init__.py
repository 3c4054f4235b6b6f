"""Gathering by a tensor of indices, and its adjoint, which adds in a way that repeats."""
