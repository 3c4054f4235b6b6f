"""What a tensor has to do with the tape: whether it is a leaf, and the gradient it collects."""

from pullback.autodiff import dispatch
from pullback.autodiff.mode import current, mode
from pullback.autodiff.record import LeafOrigin
from pullback.errors import AutodiffError, DTypeError
from pullback.tensors.core import Tensor


def is_leaf(input: Tensor) -> bool:
    """Whether it has no history on the tape."""
    return input._edge is None or isinstance(input._edge[0], LeafOrigin)


def needs_grad(input: Tensor) -> bool:
    """Whether gradients flow back to it."""
    return current(input)._edge is not None


def set_needs_grad(input: Tensor, required: bool) -> None:
    requires_grad_(input, required)


def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Sets whether this leaf collects a gradient, and returns it."""
    leaf = current(input)
    if requires_grad and leaf._edge is None:
        if not input.dtype.is_floating_point:
            raise DTypeError(f"only float tensors can require a gradient; got {input.dtype}")
        leaf._edge = (LeafOrigin(leaf), 0)
    elif not requires_grad:
        if not input.is_leaf:
            raise AutodiffError("requires_grad can be cleared only on a leaf; use .detach()")
        leaf._edge = None
    return input


def get_grad(input: Tensor) -> Tensor | None:
    """What `backward` has added up for this leaf. Set it to None to start again."""
    return input._grad if mode.executor is None else mode.executor.grad_of(input)


def set_grad(input: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        dispatch.check_type("grad: a gradient", grad, dispatch.type_of(input))
    current(input)._grad = None if grad is None else current(grad)


def assign(input: Tensor, value: Tensor) -> Tensor:
    """Rebinds this leaf to `value`, without its history. Earlier results keep the old value."""
    if not input.is_leaf:
        raise AutodiffError("assign: only a leaf can be rebound; this tensor has a history")
    dispatch.check_type("assign: the value", value, dispatch.type_of(input))
    current(input)._array = current(value)._array
    return input
