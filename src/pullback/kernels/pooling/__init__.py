"""Average and max pooling. Their gradients are gathers too."""

from pullback.kernels.pooling import average, maximum  # noqa: F401
