"""Layers with no weights. Each remembers the options of one function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pullback.errors import DTypeError
from pullback.functional import activations, losses, patches, pooling, resampling, shaping, unary
from pullback.functional.arguments import Ints, read_per_axis
from pullback.functional.dropout import dropout, dropout1d, dropout2d, dropout3d, read_probability
from pullback.nn.module import Module
from pullback.tensors.core import Tensor

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "NLLLoss",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReLU",
    "ReLU6",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "Upsample",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]  # fmt: skip

_GIVEN_ON_CALL = ("input", "target", "training")


class _Function(Module):
    """Takes the options of `function` when it is made, and the tensors when it is called.

    The options become attributes, and those that are tensors become buffers.
    """

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]

    def __init_subclass__(
        cls, function: Callable[..., Any] | None = None, without: str = ""
    ) -> None:
        """`without` names an option that PyTorch's function has and its layer lacks."""
        if function is None:
            return
        parameters = inspect.signature(function).parameters.values()
        kept = [p for p in parameters if p.name not in (*_GIVEN_ON_CALL, without)]
        cls._function, cls._options = staticmethod(function), inspect.Signature(kept)
        cls._shown = tuple(cls._options.parameters)
        cls.__doc__ = f"`pb.{function.__name__}` as a layer."
        if cls.__init__ is _Function.__init__:
            cls.__init__ = _showing(kept)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            options = self._options.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{type(self).__name__}: takes {self._shown}; {error}") from None
        options.apply_defaults()
        for name, value in options.arguments.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _call(self, *inputs: Tensor) -> Any:
        return type(self)._function(*inputs, **{name: getattr(self, name) for name in self._shown})


def _showing(options: list[inspect.Parameter]) -> Any:
    """A constructor for which `help` and `inspect` list these options."""

    def construct(self: _Function, *args: Any, **kwargs: Any) -> None:
        _Function.__init__(self, *args, **kwargs)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(construct)["__signature__"] = inspect.Signature([own, *options])
    return construct


class _Layer(_Function):
    def forward(self, input: Tensor) -> Any:
        return self._call(input)


class _Loss(_Function):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._call(input, target)


class _Dropout(_Function):
    p: float
    inplace: bool

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(read_probability(type(self).__name__, p), inplace)

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, self.p, self.training, self.inplace)


class _MaxPool(_Layer):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,  # PyTorch's layer and function order these two differently.
        ceil_mode: bool = False,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, return_indices)


class Identity(Module):
    """Returns its input. It takes any options, so that it can stand in for any layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(_Layer, function=shaping.flatten):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(start_dim, end_dim)


class Unflatten(Module):
    """`pb.unflatten` as a layer."""

    _shown = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return shaping.unflatten(input, self.dim, self.unflattened_size)


class _Pad(Module):
    _mode: ClassVar[str]
    _rank: ClassVar[int]
    _shown = ("padding",)

    def __init_subclass__(cls, mode: str | None = None, rank: int = 0) -> None:
        if mode is not None:
            cls._mode, cls._rank = mode, rank
            cls.__doc__ = f"`pb.pad` as a layer, for a {rank}-D input and the mode {mode!r}."

    def __init__(self, padding: Ints) -> None:
        self.padding = read_per_axis(type(self).__name__, "padding", padding, 2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        return resampling.pad(input, self.padding, self._mode)


# fmt: off
class CELU(_Layer, function=activations.celu): ...
class ELU(_Layer, function=activations.elu): ...
class GELU(_Layer, function=activations.gelu): ...
class GLU(_Layer, function=activations.glu): ...
class Hardsigmoid(_Layer, function=activations.hardsigmoid): ...
class Hardswish(_Layer, function=activations.hardswish): ...
class Hardtanh(_Layer, function=activations.hardtanh): ...
class LeakyReLU(_Layer, function=activations.leaky_relu): ...
class LogSigmoid(_Layer, function=activations.logsigmoid): ...
class LogSoftmax(_Layer, function=activations.log_softmax, without="dtype"): ...
class Mish(_Layer, function=activations.mish): ...
class ReLU(_Layer, function=unary.relu): ...
class ReLU6(_Layer, function=activations.relu6): ...
class SELU(_Layer, function=activations.selu): ...
class SiLU(_Layer, function=unary.silu): ...
class Sigmoid(_Layer, function=unary.sigmoid): ...
class Softmax(_Layer, function=activations.softmax, without="dtype"): ...
class Softplus(_Layer, function=activations.softplus): ...
class Tanh(_Layer, function=unary.tanh): ...

class Dropout(_Dropout, function=dropout): ...
class Dropout1d(_Dropout, function=dropout1d): ...
class Dropout2d(_Dropout, function=dropout2d): ...
class Dropout3d(_Dropout, function=dropout3d): ...

class MaxPool1d(_MaxPool, function=pooling.max_pool1d): ...
class MaxPool2d(_MaxPool, function=pooling.max_pool2d): ...
class MaxPool3d(_MaxPool, function=pooling.max_pool3d): ...

class AvgPool1d(_Layer, function=pooling.avg_pool1d): ...
class AvgPool2d(_Layer, function=pooling.avg_pool2d): ...
class AvgPool3d(_Layer, function=pooling.avg_pool3d): ...
class AdaptiveAvgPool1d(_Layer, function=pooling.adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(_Layer, function=pooling.adaptive_avg_pool2d): ...
class AdaptiveAvgPool3d(_Layer, function=pooling.adaptive_avg_pool3d): ...
class AdaptiveMaxPool1d(_Layer, function=pooling.adaptive_max_pool1d): ...
class AdaptiveMaxPool2d(_Layer, function=pooling.adaptive_max_pool2d): ...
class AdaptiveMaxPool3d(_Layer, function=pooling.adaptive_max_pool3d): ...
class PixelShuffle(_Layer, function=patches.pixel_shuffle): ...
class PixelUnshuffle(_Layer, function=patches.pixel_unshuffle): ...
class Upsample(_Layer, function=resampling.interpolate, without="antialias"): ...

class ReflectionPad1d(_Pad, mode="reflect", rank=1): ...
class ReflectionPad2d(_Pad, mode="reflect", rank=2): ...
class ReflectionPad3d(_Pad, mode="reflect", rank=3): ...
class ReplicationPad1d(_Pad, mode="replicate", rank=1): ...
class ReplicationPad2d(_Pad, mode="replicate", rank=2): ...
class ReplicationPad3d(_Pad, mode="replicate", rank=3): ...
class ZeroPad1d(_Pad, mode="constant", rank=1): ...
class ZeroPad2d(_Pad, mode="constant", rank=2): ...
class ZeroPad3d(_Pad, mode="constant", rank=3): ...

class BCELoss(_Loss, function=losses.binary_cross_entropy): ...
class BCEWithLogitsLoss(_Loss, function=losses.binary_cross_entropy_with_logits): ...
class CrossEntropyLoss(_Loss, function=losses.cross_entropy): ...
class HuberLoss(_Loss, function=losses.huber_loss, without="weight"): ...
class L1Loss(_Loss, function=losses.l1_loss, without="weight"): ...
class MSELoss(_Loss, function=losses.mse_loss, without="weight"): ...
class NLLLoss(_Loss, function=losses.nll_loss): ...
class SmoothL1Loss(_Loss, function=losses.smooth_l1_loss): ...
# fmt: on
