"""Losses."""

from pullback.autodiff import dispatch
from pullback.functional.arguments import read_choice
from pullback.ops.training import MseLoss
from pullback.tensors.core import Tensor


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared differences: their "mean", their "sum", or "none" for each one."""
    choice = read_choice("mse_loss", "reduction", reduction, ("mean", "sum", "none"))
    return dispatch.apply(MseLoss(choice), input, target)
