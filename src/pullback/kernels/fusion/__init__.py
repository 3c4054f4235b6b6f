"""The kernels of fused ops."""

from pullback.kernels.fusion import batches, maps, planners  # noqa: F401
