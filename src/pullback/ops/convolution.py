"""Convolution in any rank, its transpose and its weight gradient.

The three are the partial derivatives of one trilinear form, the sum of
`output_grad * conv(x, weight)`. So the derivatives of each are the other two.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

from msgspec.structs import replace

from pullback.graph import Shape, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
    fold,
)
from pullback.ops.movement import Reshape
from pullback.ops.reduction import Sum
from pullback.ops.rules import (
    Call,
    Composite,
    Differentiable,
    Emitter,
    MaybeTerms,
    Needs,
    Term,
    only,
    product_rule,
    total,
)

__all__ = [
    "Conv",
    "ConvBiasBackward",
    "ConvTranspose",
    "ConvTransposeBiasBackward",
    "ConvWeightBackward",
]

Padding = tuple[tuple[int, int], ...]
Precision = Literal["default", "highest"]
PRECISIONS: tuple[str, ...] = get_args(Precision)

# Coordinates in the padding, and in tiles that overshoot, must still fit a GPU's 32 bits.
_OPTION_LIMIT = 2**24


class Convolution(Differentiable, frozen=True):
    """The options that the three ops share. They always describe the forward convolution."""

    stride: Shape
    padding: Padding
    """Zeros before and after each spatial axis. A negative amount drops elements instead."""
    dilation: Shape
    groups: int = 1
    precision: Precision = "default"
    """Kernels may round their inputs, as to TF32, unless this is "highest"."""

    def shared_options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups, self.precision

    def check_options(self, **operands: Typed) -> None:
        rank = len(self.stride)
        self.require_option(
            0 < rank == len(self.padding) == len(self.dilation)
            and all(len(pair) == 2 for pair in self.padding),
            "stride, padding (as pairs) and dilation must each cover every spatial axis; "
            f"got {self.stride}, {self.padding} and {self.dilation}",
        )
        for name, steps in (("stride", self.stride), ("dilation", self.dilation)):
            self.require_option(
                all(0 < step <= _OPTION_LIMIT for step in steps),
                f"{name} must be from 1 to {_OPTION_LIMIT}; got {steps}",
            )
        self.require_option(
            all(abs(amount) <= _OPTION_LIMIT for pair in self.padding for amount in pair),
            f"padding must be at most {_OPTION_LIMIT} in size; got {self.padding}",
        )
        self.require_option(self.groups > 0, f"groups must be at least 1; got {self.groups}")
        self.require_option(
            self.precision in PRECISIONS,
            f"precision must be 'default' or 'highest'; got {self.precision!r}",
        )
        for name, x in operands.items():
            self.require_shape(
                len(x.shape) == rank + 2 and 0 not in x.shape[2:],
                f"{name} must have 2 axes and then {rank} spatial ones that are not empty; "
                f"got shape {x.shape}",
            )

    def check_groups(self, name: str, channels: int) -> None:
        self.require_shape(
            channels % self.groups == 0,
            f"groups must divide {name}; got {self.groups} groups and {channels} channels",
        )

    def spans(self, kernel: Shape) -> Shape:
        """How far the kernel reaches on each axis, once dilated."""
        return tuple(d * (taps - 1) + 1 for d, taps in zip(self.dilation, kernel, strict=True))

    def _slack(self, sizes: Shape, kernel: Shape) -> Iterator[tuple[int, int]]:
        """On each axis, the strides that the kernel can take, and the elements left over."""
        axes = zip(sizes, self.padding, self.spans(kernel), self.stride, strict=True)
        for size, pair, span, stride in axes:
            room = size + sum(pair) - span
            yield room // stride, room % stride  # The bridge's symbolic sizes have no divmod.

    def convolved(self, sizes: Shape, kernel: Shape) -> Shape:
        result = tuple(strides + 1 for strides, _ in self._slack(sizes, kernel))
        self.require_shape(
            min(result) > 0,
            f"the kernel must fit the padded input; got a kernel of {kernel} with dilation "
            f"{self.dilation}, and an input of {sizes} with padding {self.padding}",
        )
        return result

    def transpose_to(self, sizes: Shape, kernel: Shape) -> "ConvTranspose":
        """The transpose that gives these spatial sizes back, though strides left some unused."""
        pairs = zip(self.padding, self._slack(sizes, kernel), strict=True)
        padding = tuple((before, after - unused) for (before, after), (_, unused) in pairs)
        return ConvTranspose(self.stride, padding, self.dilation, self.groups, self.precision)


class Layer(Convolution, frozen=True):
    """A convolution or its transpose, with an optional bias for each output channel."""

    input_names = ("x", "weight", "bias")
    optional_inputs = 1

    def output_shape(self, x: Typed, weight: Typed) -> Shape:
        raise NotImplementedError(self.name)

    def input_backward(self, x: Shape, weight: Shape) -> "Layer":
        """The op that gives the gradient of x, from that of the output and the weight."""
        raise NotImplementedError(self.name)

    def weight_backward(self, weight: Shape) -> "ConvWeightBackward":
        return ConvWeightBackward(*self.shared_options(), kernel_size=weight[2:])

    def weight_backward_inputs(self, x: Any, output_grad: Any) -> tuple[Any, Any]:
        raise NotImplementedError(self.name)

    def bias_backward(self) -> "BiasBackward":
        raise NotImplementedError(self.name)

    def infer(self, x: Typed, weight: Typed, bias: Typed | None = None) -> TensorType:
        self.check_options(x=x, weight=weight)
        self.require_one_float(x, weight, bias)
        shape = self.output_shape(x, weight)
        if bias is not None:
            self.require_shape(
                bias.shape == shape[1:2], f"bias must have shape {shape[1:2]}; got {bias.shape}"
            )
        return TensorType(shape, x.dtype)

    def check_output_grad(
        self, x: Typed, weight: Typed, bias: Typed | None, output_grad: Typed
    ) -> None:
        shape = self.infer(x, weight, bias).shape
        self.require_one_float(x, output_grad)
        self.require_shape(
            output_grad.shape == shape,
            f"output_grad must have the output's shape {shape}; got {output_grad.shape}",
        )

    def reads(self, needs: Needs) -> Iterable[str]:
        return [name for name, need in zip(("weight", "x", "bias"), needs, strict=False) if need]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        grad, (x, weight, *_), values = only(grads), call.types, call.values
        results: list[Term | None] = [None] * len(needs)
        if needs[0]:
            results[0] = e(self.input_backward(x.shape, weight.shape), grad, values["weight"])
        if needs[1]:
            inputs = self.weight_backward_inputs(values["x"], grad)
            results[1] = e(self.weight_backward(weight.shape), *inputs)
        if any(needs[2:]):
            # Only the type of x matters here, so it is not kept alive for this alone.
            stand_in = values["x"] if "x" in values else e.zeros(grad, x.shape, x.dtype)
            results[2] = e(self.bias_backward(), stand_in, values["bias"], grad)
        return results

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        moved = product_rule(e, self, call.values["x"], call.values["weight"], tangents)
        bias = tangents[2] if len(tangents) > 2 else None
        if bias is not None:
            bias = e(Reshape(bias.shape + (1,) * len(self.stride)), bias)
        return (total([moved, bias]),)

    def batched(self, b: Batch) -> Results:
        x, *others = b.spread()
        if not any(b.mapped[1:]):
            return b.unfold(b.apply(self, fold(x), *b.inputs[1:]))
        grouped = replace(self, groups=self.groups * b.size)
        return b.unfold(b.apply(grouped, fold(x, 1), *map(fold, others)), 1)


class Conv(Layer, frozen=True):
    """Cross-correlates x (N, C, spatial) with a weight (M, C / groups, kernel)."""

    def output_shape(self, x: Typed, weight: Typed) -> Shape:
        self.check_groups("the weight's output channels", weight.shape[0])
        self.require_shape(
            x.shape[1] == weight.shape[1] * self.groups,
            f"x must have {weight.shape[1] * self.groups} channels for a weight of shape "
            f"{weight.shape} in {self.groups} groups; got shape {x.shape}",
        )
        return (x.shape[0], weight.shape[0], *self.convolved(x.shape[2:], weight.shape[2:]))

    def input_backward(self, x: Shape, weight: Shape) -> Layer:
        return self.transpose_to(x[2:], weight[2:])

    def weight_backward_inputs(self, x: Any, output_grad: Any) -> tuple[Any, Any]:
        return x, output_grad

    def bias_backward(self) -> "BiasBackward":
        return ConvBiasBackward()


class ConvTranspose(Layer, frozen=True):
    """The transpose of `Conv`, and so its input gradient. The weight is (C, M / groups, kernel).

    Padding is taken off the result, so a negative amount makes it longer.
    """

    def output_shape(self, x: Typed, weight: Typed) -> Shape:
        self.check_groups("the weight's input channels", weight.shape[0])
        self.require_shape(
            x.shape[1] == weight.shape[0],
            f"x must have {weight.shape[0]} channels for a weight of shape {weight.shape}; "
            f"got shape {x.shape}",
        )
        spans = self.spans(weight.shape[2:])
        axes = zip(x.shape[2:], self.stride, spans, self.padding, strict=True)
        sizes = tuple((size - 1) * stride + span - sum(pair) for size, stride, span, pair in axes)
        self.require_shape(
            min(sizes) > 0,
            f"padding {self.padding} must leave some output; it leaves sizes {sizes}",
        )
        return (x.shape[0], weight.shape[1] * self.groups, *sizes)

    def input_backward(self, x: Shape, weight: Shape) -> Layer:
        return Conv(*self.shared_options())

    def weight_backward_inputs(self, x: Any, output_grad: Any) -> tuple[Any, Any]:
        return output_grad, x

    def bias_backward(self) -> "BiasBackward":
        return ConvTransposeBiasBackward()


class ConvWeightBackward(Convolution, frozen=True, kw_only=True):
    """The gradient of `Conv`'s weight; with its inputs swapped, that of `ConvTranspose`'s."""

    kernel_size: Shape

    input_names = ("x", "output_grad")

    def infer(self, x: Typed, output_grad: Typed) -> TensorType:
        self.check_options(x=x, output_grad=output_grad)
        self.require_one_float(x, output_grad)
        self.require_option(
            len(self.kernel_size) == len(self.stride) and min(self.kernel_size) > 0,
            f"kernel_size must be {len(self.stride)} sizes of at least 1; got {self.kernel_size}",
        )
        self.check_groups("the channels of x", x.shape[1])
        self.check_groups("the channels of output_grad", output_grad.shape[1])
        channels = output_grad.shape[1]
        expected = (x.shape[0], channels, *self.convolved(x.shape[2:], self.kernel_size))
        self.require_shape(
            output_grad.shape == expected,
            f"output_grad must have the output's shape {expected}; got {output_grad.shape}",
        )
        return TensorType((channels, x.shape[1] // self.groups, *self.kernel_size), x.dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return [name for name, need in zip(("output_grad", "x"), needs, strict=True) if need]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        grad, values = only(grads), call.values
        transpose = self.transpose_to(call.types[0].shape[2:], self.kernel_size)
        return (
            e(transpose, values["output_grad"], grad) if needs[0] else None,
            e(Conv(*self.shared_options()), values["x"], grad) if needs[1] else None,
        )

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (product_rule(e, self, call.values["x"], call.values["output_grad"], tangents),)

    def batched(self, b: Batch) -> Results:
        grouped = replace(self, groups=self.groups * b.size)
        return b.unfold(b.apply(grouped, *(fold(x, 1) for x in b.spread())))


class BiasBackward(Composite, frozen=True):
    """Sums `output_grad` over all but its channels. Of x and bias, only the types matter."""

    input_names = ("x", "bias", "output_grad")

    def infer(self, x: Typed, bias: Typed, output_grad: Typed) -> TensorType:
        self.require_one_float(x, bias, output_grad)
        shape = output_grad.shape
        self.require_shape(
            len(shape) == len(x.shape) > 2 and shape[0] == x.shape[0],
            "x and output_grad must be (N, channels, spatial) with one batch size and rank; "
            f"got shapes {x.shape} and {shape}",
        )
        self.require_shape(
            bias.shape == shape[1:2], f"bias must have shape {shape[1:2]}; got {bias.shape}"
        )
        return TensorType(bias.shape, bias.dtype)

    def summation(self, output_grad: Typed) -> Sum:
        return Sum((0, *range(2, len(output_grad.shape))))

    def decompose(self, e: Emitter, x: Term, bias: Term, output_grad: Term) -> Term:
        return e(self.summation(output_grad), output_grad)


class ConvBiasBackward(BiasBackward, frozen=True):
    """The gradient of `Conv`'s bias."""


class ConvTransposeBiasBackward(BiasBackward, frozen=True):
    """The gradient of `ConvTranspose`'s bias."""
