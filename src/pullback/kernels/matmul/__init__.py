"""Matrix products, in a form general enough to serve convolutions too."""

from pullback.kernels.matmul import planners  # noqa: F401 - registers them.
