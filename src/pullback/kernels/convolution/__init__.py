"""Convolution kernels: direct ones for thin layers, and matrix products for the rest."""

from pullback.kernels.convolution import planners  # noqa: F401 - registers them.
