"""Gathering by a tensor of indices, and its adjoint, which adds in a way that repeats."""

from pullback.kernels.gathering import gather, scatter  # noqa: F401
