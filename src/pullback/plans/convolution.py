"""Plans for convolutions, transposed convolutions and their gradients, in any rank.

Buffers are (N, channels, spatial), with any strides. Options are those of `pullback.conv2d` and
`pullback.conv_transpose2d`.
"""

import dataclasses
from collections.abc import Mapping

from pullback.errors import ShapeError
from pullback.functional.arguments import Ints
from pullback.functional.convolution import read_conv, read_conv_transpose
from pullback.graph import Shape
from pullback.ops.convolution import Layer, Precision
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.plans.arguments import Args, Buffer

_arguments = dataclasses.dataclass(frozen=True, eq=False, kw_only=True)


@_arguments
class _LayerArgs(Args):
    x: Buffer
    weight: Buffer
    bias: Buffer | None = None
    stride: Ints = 1
    dilation: Ints = 1
    groups: int = 1
    precision: Precision = "default"

    def _read(self, where: str, kernel: Shape) -> Layer:
        raise NotImplementedError

    def _op(self, weight: Operand) -> Layer:
        where = type(self).__name__
        if weight.rank < 3:
            raise ShapeError(f"{where}: weight must have 3 or more axes; got shape {weight.shape}")
        return self._read(where, weight.shape[2:])


@_arguments
class _Conv(_LayerArgs):
    padding: Ints | str = 0

    def _read(self, where: str, kernel: Shape) -> Layer:
        options = (self.stride, self.padding, self.dilation, self.groups, self.precision)
        return read_conv(where, kernel, *options)


@_arguments
class _ConvTranspose(_LayerArgs):
    padding: Ints = 0
    output_padding: Ints = 0

    def _read(self, where: str, kernel: Shape) -> Layer:
        options = (self.output_padding, self.dilation, self.groups, self.precision)
        return read_conv_transpose(where, kernel, self.stride, self.padding, *options)


@_arguments
class _Forward(_LayerArgs):
    out: Buffer

    _inputs = ("x", "weight", "bias")
    _outputs = ("out",)
    _optional = ("bias",)

    def _plan(self, p: PlanBuilder, buffers: Mapping[str, Operand]) -> Mapping[str, Operand]:
        inputs = [buffers[name] for name in self._inputs if name in buffers]
        return {"out": p.apply(self._op(buffers["weight"]), *inputs)}


@_arguments
class _Backward(_LayerArgs):
    output_grad: Buffer
    x_grad: Buffer | None = None
    weights_grad: Buffer | None = None
    bias_grad: Buffer | None = None

    _inputs = ("x", "weight", "bias", "output_grad")
    _outputs = ("x_grad", "weights_grad", "bias_grad")
    _optional = ("bias", *_outputs)

    def _plan(self, p: PlanBuilder, buffers: Mapping[str, Operand]) -> Mapping[str, Operand]:
        x, weight, grad = buffers["x"], buffers["weight"], buffers["output_grad"]
        op = self._op(weight)
        op.check_output_grad(x, weight, buffers.get("bias"), grad)
        steps = {
            "x_grad": (op.input_backward(x.shape, weight.shape), (grad, weight)),
            "weights_grad": (op.weight_backward(weight.shape), op.weight_backward_inputs(x, grad)),
            "bias_grad": (op.bias_backward().summation(grad), (grad,)),
        }
        wanted = {name: step for name, step in steps.items() if name in buffers}
        return {name: p.apply(step, *inputs) for name, (step, inputs) in wanted.items()}


@_arguments
class ConvArgs(_Forward, _Conv):
    """Writes the convolution of `x` with `weight`, plus any `bias`, to `out`."""


@_arguments
class ConvBackwardArgs(_Backward, _Conv):
    """Writes those of a convolution's `x_grad`, `weights_grad` and `bias_grad` that are given."""


@_arguments
class ConvTransposeArgs(_Forward, _ConvTranspose):
    """Writes the transposed convolution of `x` with `weight`, plus any `bias`, to `out`."""


@_arguments
class ConvTransposeBackwardArgs(_Backward, _ConvTranspose):
    """As `ConvBackwardArgs`, for a transposed convolution."""
