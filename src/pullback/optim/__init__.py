"""Optimisers, and schedules for their learning rates."""

from pullback.optim import lr_scheduler
from pullback.optim.adam import Adam, AdamW
from pullback.optim.lbfgs import LBFGS
from pullback.optim.optimizer import Optimizer
from pullback.optim.sgd import SGD

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]
