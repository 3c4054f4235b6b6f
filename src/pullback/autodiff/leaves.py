"""What a tensor has to do with the tape: whether it is a leaf, and the gradient it collects."""

from pullback.autodiff import dispatch, mutation, views
from pullback.autodiff.mode import mode
from pullback.autodiff.record import LeafOrigin
from pullback.autodiff.views import current
from pullback.errors import AutodiffError, DTypeError
from pullback.tensors.core import Tensor


def is_leaf(input: Tensor) -> bool:
    """Whether it has no history on the tape."""
    edge = current(input)._edge
    return edge is None or isinstance(edge[0], LeafOrigin)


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
        views.start_history(leaf)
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
    if grad is not None:
        grad = current(grad)
        views.untie_if_outdated(grad)
    current(input)._grad = grad


def assign(input: Tensor, value: Tensor) -> Tensor:
    """Gives this leaf `value`, of its own type, without its history. It needs no `no_grad`."""
    if not input.is_leaf:
        raise AutodiffError(
            "assign: only a leaf can be rebound, and this tensor has a history; use copy_"
        )
    dispatch.check_type("assign: the value", value, dispatch.type_of(input))
    mutation.assign(current(input), current(value))
    return input


def clear_grad(input: Tensor, set_to_none: bool) -> None:
    if set_to_none or input.grad is None:
        input.grad = None
    else:
        mutation.replace_grad(current(input), input.new_zeros(input.shape))
