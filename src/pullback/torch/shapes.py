"""Shape rules on PyTorch's tensors, real or fake, and the strides of results."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.dtypes import TENSOR_DTYPES, DType
from pullback.errors import DeviceError, DTypeError
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.convolution import Layer
from pullback.ops.resampling import Interpolation, Pad, PadBackward
from pullback.ops.sampling import GridSample, GridSampleBackward
from pullback.planning.operand import MANY_CHANNELS, Operand, channels_last
from pullback.torch.private import suggest_memory_format

TORCH_DTYPES = {dtype: getattr(torch, str(dtype)) for dtype in TENSOR_DTYPES}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_DEVICES = ("cpu", "cuda", "meta")


def check_tensors(where: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise DTypeError(f"{where}: expects a torch.Tensor, not {kind}")


def type_of(where: str, x: Tensor) -> TensorType:
    """Checks that `x` is a tensor that the kernels can read."""
    check_tensors(where, x)
    if x.layout is not torch.strided or x.is_nested:
        raise DTypeError(f"{where}: takes dense tensors that are not nested; got {x.layout}")
    if x.dtype not in DTYPES:
        raise DTypeError(f"{where}: takes {', '.join(map(str, TENSOR_DTYPES))}; got {x.dtype}")
    if x.device.type not in _DEVICES:
        raise DeviceError(f"{where}: takes CPU and CUDA tensors; got one on {x.device}")
    return TensorType(tuple(x.shape), DTYPES[x.dtype])


def order_of(x: Tensor) -> Shape:
    """Its axes from slowest to fastest."""
    return Operand(0, DTYPES[x.dtype], x.shape, x.stride()).order


def check_devices(where: str, devices: Sequence[torch.device]) -> None:
    if len(names := dict.fromkeys(map(str, devices))) > 1:
        raise DeviceError(f"{where}: inputs must be on one device; got {' and '.join(names)}")


def result_types(op: Op, inputs: Sequence[Tensor]) -> tuple[TensorType, ...]:
    """Checks the op and its inputs, whose sizes may be symbolic."""
    types = [type_of(op.name, x) for x in inputs]
    check_devices(op.name, [x.device for x in inputs])
    return infer(op, types)


def infer(op: Op, types: Sequence[Typed]) -> tuple[TensorType, ...]:
    with _without_guards(types):
        inferred = op.infer(*types)
    return (inferred,) if isinstance(inferred, TensorType) else inferred


def _without_guards(types: Sequence[Typed]) -> contextlib.AbstractContextManager[object]:
    """Keeps a rule's checks from tying a compiled graph to the sizes that it was traced with.

    A result's sizes are arithmetic, with no branches, and the checks run again on real tensors.
    """
    symbols = (n for x in types for n in x.shape if isinstance(n, torch.SymInt))
    symbol: torch.SymInt | None = next(symbols, None)
    return contextlib.nullcontext() if symbol is None else symbol.node.shape_env.suppress_guards()


def result_orders(op: Op, inputs: Sequence[Tensor]) -> list[Shape | None]:
    """For each result, its axes from slowest to fastest; None if it is contiguous.

    Fake tensors must foretell strides, so the planners cannot choose them. As in PyTorch, a result
    is channels-last if the input is.
    """
    if isinstance(op, GridSampleBackward):
        _, input, grid, *_ = inputs
        return [_sampling_order(input)] * op.input_grad + [order_of(grid)] * op.grid_grad
    if isinstance(op, GridSample):
        return [_sampling_order(inputs[0])]
    if isinstance(op, Layer):
        return [_order(inputs[0]) or _order(inputs[1])]
    return [_order(inputs[0]) if isinstance(op, Interpolation | Pad | PadBackward) else None]


def wants_contiguous_gradient(op: Op, x: Tensor) -> bool:
    """Whether PyTorch gives the first input a contiguous gradient, whatever the one upstream.

    Programs rely on it: a gradient penalty takes a `view` of the gradient.
    """
    is_pool = isinstance(op, Interpolation) and op.mode == "area"
    return (is_pool or isinstance(op, Layer | Pad)) and _order(x) is None


def _order(x: Tensor) -> Shape | None:
    return None if suggest_memory_format(x) == torch.contiguous_format else channels_last(x.ndim)


def _sampling_order(input: Tensor) -> Shape | None:
    """The kernels write a few channels as planes, whichever way they read them."""
    order = _order(input)
    return order if order and input.shape[1] >= MANY_CHANNELS else None


def empty_results(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """What the op gives on tensors that have no memory."""
    pairs = zip(result_types(op, inputs), result_orders(op, inputs), strict=True)
    device = inputs[0].device if inputs else "meta"
    return [
        torch.empty_permuted(
            shape, order or [*range(len(shape))], dtype=TORCH_DTYPES[dtype], device=device
        )
        for (shape, dtype), order in pairs
    ]
