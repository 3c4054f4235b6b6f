"""Importing this registers every planner."""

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
