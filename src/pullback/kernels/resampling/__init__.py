"""Separable linear maps: padding and interpolation. Their transposes are gathers too."""
