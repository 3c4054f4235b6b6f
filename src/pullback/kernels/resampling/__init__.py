"""Separable linear maps: padding and interpolation. Their transposes are gathers too."""

from pullback.kernels.resampling import interpolation, padding  # noqa: F401
