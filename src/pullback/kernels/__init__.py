"""Kernels in `lang`, and for each family of ops the planner that picks among them."""

# Importing a family registers its planners.
from pullback.kernels import (  # noqa: F401
    convolution,
    creation,
    elementwise,
    fusion,
    gathering,
    matmul,
    movement,
    pooling,
    reduction,
    regions,
    resampling,
    sampling,
)
