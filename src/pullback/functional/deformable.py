"""Deformable convolution: sampling at displaced taps, and then a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pullback.autodiff import dispatch
from pullback.dtypes import DType, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import Ints, read_per_axis
from pullback.functional.autocast import lowered, raised
from pullback.functional.sampling import grid_sample
from pullback.functional.shaping import stack
from pullback.graph import Shape, Typed
from pullback.ops.creation import Ramp
from pullback.tensors.core import Tensor

__all__ = ["deform_conv2d"]

_WHERE = "deform_conv2d"


class Library(NamedTuple):
    """What the composition needs besides tensor methods, so that the bridge can share it."""

    grid_sample: Callable[..., Any]
    stack: Callable[..., Any]
    steps: Callable[[Any, int, int, int], Any]
    """`steps(beside, count, first, step)`: positions, in the widened dtype of a tensor."""


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution in which each tap of each result is moved by `offset` and scaled by `mask`.

    `input` is (N, C, H, W), and `weight` (O, C / groups, kh, kw). With the channels in G offset
    groups, `offset` is (N, G * kh * kw * 2, *result size), in pixels with y before x, and `mask`
    is (N, G * kh * kw, *result size). Taps are bilinear and read 0 outside the image; as in
    `grid_sample`, an infinite offset is outside and a NaN gives NaN. A half-precision input may
    have a float32 offset, and positions are float32 either way.
    """
    (input, weight, bias, mask), offset = lowered(input, weight, bias, mask), raised(offset)
    given = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
    tensors = {name: x for name, x in given.items() if x is not None}
    dispatch.check_tensor(_WHERE, input, offset, weight, *tensors.values())
    options = read_deformation(tensors, stride, padding, dilation)
    out: Tensor = deform(Library(grid_sample, stack, _steps), options, **tensors)
    return out


def read_deformation(
    types: Mapping[str, Typed], stride: Ints, padding: Ints, dilation: Ints
) -> list[Shape]:
    """Checks the arguments, and returns the stride, padding and dilation of each axis."""
    strides = _read_pair("stride", stride, 1)
    paddings = _read_pair("padding", padding, 0)
    dilations = _read_pair("dilation", dilation, 1)
    _check_dtypes({name: x.dtype for name, x in types.items()})
    _check_shapes({name: x.shape for name, x in types.items()}, strides, paddings, dilations)
    return list(zip(strides, paddings, dilations, strict=True))


def deform(
    library: Library,
    options: list[Shape],
    input: Any,
    offset: Any,
    weight: Any,
    bias: Any = None,
    mask: Any = None,
) -> Any:
    """`deform_conv2d` of checked arguments."""
    (batch, channels, *image), (outputs, inputs, *kernel) = input.shape, weight.shape
    taps, size, groups = kernel[0] * kernel[1], offset.shape[2:], channels // inputs
    parts, points = offset.shape[1] // (2 * taps), size[0] * size[1]
    moves = offset.reshape(batch * parts, *kernel, 2, *size)
    y, x = (
        moves[:, :, :, axis] + _resting_taps(library, moves, axis, *options[axis])
        for axis in range(2)
    )
    grid = library.stack([x, y], -1).reshape(batch * parts, taps, points, 2)
    images = input.reshape(batch * parts, channels // parts, *image)
    columns = library.grid_sample(images, grid, normalized=False)
    if mask is not None:
        columns = columns * mask.reshape(batch * parts, 1, taps, points)
    filters = weight.reshape(groups, outputs // groups, inputs * taps)
    out = filters @ columns.reshape(batch, groups, inputs * taps, points)
    out = out.reshape(batch, outputs, *size)
    return out if bias is None else out + bias.reshape(outputs, 1, 1)


def _resting_taps(
    library: Library, moves: Any, axis: int, stride: int, padding: int, dilation: int
) -> Any:
    """Where taps lie on one axis before they move, in a shape that broadcasts to theirs."""
    taps, size = moves.shape[1 + axis], moves.shape[4 + axis]
    within = library.steps(moves, taps, 0, dilation)
    starts = library.steps(moves, size, -padding, stride)
    ones = (1,) * (1 - axis)
    return within.reshape(taps, 1, 1, *ones) + starts.reshape(size, *ones)


def _steps(beside: Tensor, count: int, first: int, step: int) -> Tensor:
    ramp = Ramp(count, first, first + (count - 1) * step, widened(beside.dtype))
    return dispatch.create(ramp, beside._array.layout.device)


def _read_pair(name: str, value: Ints, least: int) -> Shape:
    pair = read_per_axis(_WHERE, name, value, 2)
    if min(pair) < least:
        raise OptionError(f"{_WHERE}: {name} must be at least {least}; got {value!r}")
    return pair


def _check_dtypes(dtypes: dict[str, DType]) -> None:
    own = dtypes["input"]
    others = {x for name, x in dtypes.items() if (name, x) != ("offset", widened(own))}
    if not own.is_floating_point or others != {own}:
        got = ", ".join(f"{name} {dtype}" for name, dtype in dtypes.items())
        raise DTypeError(
            f"{_WHERE}: takes one float dtype, or a float32 offset beside a half type; got {got}"
        )


def _check_shapes(shapes: dict[str, Shape], *options: Shape) -> None:
    def require(holds: bool, rule: str) -> None:
        if not holds:
            got = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
            raise ShapeError(f"{_WHERE}: {rule}; got {got}")

    input, offset, weight = shapes["input"], shapes["offset"], shapes["weight"]
    require(len(input) == len(offset) == len(weight) == 4, "input, offset and weight need 4 axes")
    require(0 not in input[1:] + weight[1:], "only the first axis of input or weight may be empty")
    require(
        input[1] % weight[1] == 0 and weight[0] % (input[1] // weight[1]) == 0,
        "weight must be (O, C / groups, kh, kw), for groups that divide C and O",
    )
    axes = zip(input[2:], weight[2:], *options, strict=True)
    size = [(n + 2 * pad - step * (k - 1) - 1) // stride + 1 for n, k, stride, pad, step in axes]
    require(all(n > 0 for n in size), "the dilated kernel must fit the padded input")
    taps = weight[2] * weight[3]
    parts = offset[1] // (2 * taps)
    require(
        parts > 0 and input[1] % parts == 0 and offset == (input[0], 2 * taps * parts, *size),
        f"offset must be ({input[0]}, {2 * taps} * G, {size[0]}, {size[1]}), where G divides C",
    )
    for name, expected in (("mask", (input[0], taps * parts, *size)), ("bias", weight[:1])):
        require(shapes.get(name, expected) == expected, f"{name} must be {expected}")
