"""Reductions: sums, extremes, and the statistics of norms and of softmax."""

from pullback.kernels.reduction.gpu import fold_team
from pullback.kernels.reduction.parts import add_parts, add_splits
from pullback.kernels.reduction.planners import sum_into

__all__ = ["add_parts", "add_splits", "fold_team", "sum_into"]
