"""In-place methods. Each computes its result as the plain function does, and writes that."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from pullback.autodiff import dispatch, mutation, views
from pullback.autodiff.mode import mode
from pullback.dtypes import Number, kind_of, widened
from pullback.errors import AutodiffError, DTypeError, ShapeError
from pullback.functional.arguments import named, read_flag
from pullback.functional.random import rand, randn
from pullback.graph import Shape
from pullback.ops.movement import Overwrite
from pullback.tensors.core import Tensor
from pullback.tensors.links import is_view, root_of

_P = ParamSpec("_P")


def update(where: str, x: Tensor, result: Tensor) -> Tensor:
    """Writes to `x` a result that was computed from it."""
    if result.shape != x.shape:
        raise ShapeError(
            f"{where}: a result of shape {result.shape} does not fit in place of shape {x.shape}; "
            "use the form that makes a new tensor, such as x = x + y"
        )
    if kind_of(result.dtype) > kind_of(x.dtype):
        raise DTypeError(
            f"{where}: a {result.dtype} result does not fit in place of {x.dtype}; "
            "use the form that makes a new tensor, such as x = x / y"
        )
    mutation.write(where, x, result.to(x.dtype), is_tracked=mode.grad_enabled)
    return x


def of(
    function: Callable[Concatenate[Tensor, _P], Tensor],
) -> Callable[Concatenate[Tensor, _P], Tensor]:
    """The in-place form of a function."""
    where = f"{function.__name__}_"

    @named(where)
    @functools.wraps(function)
    def method(input: Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        return update(where, input, function(input, *args, **kwargs))

    method.__doc__ = f"`{function.__name__}`, in place."
    return method


def result(where: str, input: Tensor, out: Tensor, inplace: bool) -> Tensor:
    """What a function with the option `inplace` returns."""
    writes = inplace is not False and read_flag(where, "inplace", inplace)
    return update(where, input, out) if writes and out is not input else out


def fitted(where: str, value: Tensor, like: Tensor, shape: Shape) -> Tensor:
    """`value` with the dtype and device of `like`, broadcast to `shape`."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], (*(1,) * extra, *shape)[::-1], strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(f"{where}: a value of shape {value.shape} does not broadcast to {shape}")
    value = value.to(like)
    value = value.reshape(value.shape[extra:]) if extra else value
    return value if value.shape == shape else value.expand(shape)


def replace(where: str, x: Tensor, value: Tensor | Number) -> Tensor:
    """Writes to `x` a value that does not depend on it."""
    if not isinstance(value, Tensor):
        value = x.new_full((), dispatch.as_number(where, value))
    value = fitted(where, value, x, x.shape)
    is_part = is_view(x) and x.numel() < root_of(x).numel()
    if mode.grad_enabled and x.requires_grad and not is_part:
        # The old value's gradient is then 0, as in PyTorch, and not None.
        value = dispatch.apply(Overwrite((0,) * x.ndim, (1,) * x.ndim), x, value)
    mutation.write(where, x, value, is_tracked=mode.grad_enabled)
    return x


def copy_(input: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
    """Takes the values of `src`, broadcast and converted. `non_blocking` changes nothing."""
    return replace("copy_", input, src)


def fill_(input: Tensor, value: Tensor | Number) -> Tensor:
    """Sets every element to a number, or to the value of a 0-d tensor."""
    if isinstance(value, Tensor) and value.shape:
        raise ShapeError(f"fill_: the value must be a number or 0-d; got shape {value.shape}")
    return replace("fill_", input, value)


def zero_(input: Tensor) -> Tensor:
    """Sets every element to 0."""
    return replace("zero_", input, 0)


def uniform_(input: Tensor, a: float = 0.0, b: float = 1.0, /) -> Tensor:
    """Draws each element uniformly between `a` and `b`."""
    return replace("uniform_", input, _drawn("uniform_", rand, input) * (b - a) + a)


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draws each element from a normal distribution."""
    return replace("normal_", input, _drawn("normal_", randn, input) * std + mean)


def bernoulli_(input: Tensor, p: Tensor | float = 0.5) -> Tensor:
    """Sets each element to 1 with probability `p`, and otherwise to 0."""
    return replace("bernoulli_", input, rand(input.shape, device=input.device) < p)


def _drawn(where: str, draw: Callable[..., Tensor], like: Tensor) -> Tensor:
    if not like.dtype.is_floating_point:
        raise DTypeError(f"{where}: takes floats; got {like.dtype}")
    return draw(like.shape, dtype=widened(like.dtype), device=like.device)


def detach_(input: Tensor) -> Tensor:
    """Drops this tensor's history."""
    x = views.current(input)
    if is_view(x) and not x.is_leaf:
        raise AutodiffError("detach_: a view cannot be detached in place; use x = x.detach()")
    if mode.observers:  # They know a value by its array.
        x._array = x.detach()._array
    x._edge = None
    return input


def set_data(input: Tensor, value: Tensor) -> None:
    dispatch.check_tensor("data", value)
    if input.requires_grad and not value.dtype.is_floating_point:
        raise DTypeError(f"data: a tensor that requires a gradient holds floats; got {value.dtype}")
    mutation.set_data(input, value)
