"""Reductions: sums, extremes, and the statistics of norms and of softmax.

One pass takes all reduced axes and any number of inputs, in chunks that the shape fixes, and later
passes merge their states. CPUs add in float64, and GPUs in trees. Moments sum distances from a
run's first element, and merge by Chan's formula.
"""

from pullback.kernels.reduction.gpu import fold_team
from pullback.kernels.reduction.parts import add_parts, add_splits
from pullback.kernels.reduction.planners import sum_into

__all__ = ["add_parts", "add_splits", "fold_team", "sum_into"]
