"""Reductions: sums, extremes, and the statistics of norms and of softmax."""

from pullback.kernels.reduction.gpu import fold_team
from pullback.kernels.reduction.planners import sum_into

__all__ = ["fold_team", "sum_into"]
