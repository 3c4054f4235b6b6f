"""Constants, shapes, and ops that only rearrange elements."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback.dtypes import DType, to_numpy
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import read_axes, read_axis, read_choice
from pullback.graph import TensorType
from pullback.onnx.readers.registry import Ints, reads
from pullback.rounding import ceil_div
from pullback.tensors.core import Tensor

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@reads("Constant")
def constant(**given: Any) -> NDArray[Any]:
    ((name, value),) = given.items()
    return np.asarray(value, None if name == "value" else np.int64 if "int" in name else np.float32)


@reads("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: NDArray[Any] | None = None) -> NDArray[Any]:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@reads("Shape")
def shape_of(x: TensorType, *, start: int = 0, end: int | None = None) -> NDArray[Any]:
    return np.array(x.shape[start:end], np.int64)


@reads("Size")
def size_of(x: TensorType) -> NDArray[Any]:
    return np.array(math.prod(x.shape), np.int64)


@reads("Range")
def ramp(start: Tensor, limit: float, delta: float, *, stash_type: int = 1) -> Tensor:
    first = start.item()
    count = (
        -((first - limit) // delta) if type(delta) is int else math.ceil((limit - first) / delta)
    )
    return pb.tensor(first + np.arange(count) * delta, dtype=start.dtype, device=start.device)


@reads("EyeLike")
def eye_like(x: TensorType, *, k: int, dtype: DType | None = None) -> NDArray[Any]:
    rows, columns = x.shape
    return np.eye(rows, columns, k).astype(to_numpy(dtype or x.dtype))


@reads("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@reads("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@reads("Squeeze")
def squeeze(x: Tensor, axes: Ints = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ShapeError(f"the axes {axes} must have size 1; got shape {x.shape}")
    return x.squeeze(axes)


@reads("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = read_axes("Unsqueeze", axes, rank)
    return x.reshape([1 if axis in new else next(sizes) for axis in range(rank)])


@reads("Transpose")
def transpose(x: Tensor, *, perm: Ints = None) -> Tensor:
    return x.T if perm is None else x.permute(perm)


@reads("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return pb.cat(parts, axis)


@reads("Split")
def split(
    x: Tensor, split: Ints = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    size = x.size(axis)
    each = ceil_div(size, outputs)
    return x.split(split or [max(min(each, size - i * each), 0) for i in range(outputs)], axis)


@reads("Slice")
def slice_of(
    x: Tensor, starts: list[int], ends: list[int], axes: Ints = None, steps: Ints = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    count = len(starts)
    for axis, start, end, step in zip(
        axes or range(count), starts, ends, steps or [1] * count, strict=True
    ):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@reads("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, tuple(shape)))


@reads("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@reads("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    rows, columns = (pb.arange(size, device=x.device) for size in x.shape[-2:])
    above = columns - rows[:, None]
    return pb.where(above >= k if upper else above <= k, x, False)


@reads("Pad")
def pad(
    x: Tensor, pads: list[int], value: float | None = None, axes: Ints = None, *, mode: str
) -> Tensor:
    kind = PAD_MODES[read_choice("Pad", "mode", mode, tuple(PAD_MODES))]
    listed = range(x.ndim) if axes is None else [read_axis("Pad", i, x.ndim) for i in axes]
    if len(pads) != 2 * len(listed):
        raise OptionError(f"needs two amounts for each of {len(listed)} axes; got {pads}")
    amounts = {axis: pads[i :: len(listed)] for i, axis in enumerate(listed)}
    pairs = [amounts.get(axis, [0, 0]) for axis in range(x.ndim)]
    if kind == "constant":
        return pad_axes(x, pairs, value=value)
    if min(pads, default=0) < 0:  # ONNX crops first, and so reflects about the new edge.
        x = pad_axes(x, [[min(n, 0) for n in pair] for pair in pairs])
        pairs = [[max(n, 0) for n in pair] for pair in pairs]
    if all(max(pair) < size or not any(pair) for pair, size in zip(pairs, x.shape, strict=True)):
        return pad_axes(x, pairs, kind)
    for axis, pair in enumerate(pairs):  # Around more than once.
        sources = np.pad(np.arange(x.shape[axis]), pair, mode)  # type: ignore[call-overload]
        x = x.index_select(axis, pb.tensor(sources, device=x.device))
    return x


def pad_axes(x: Tensor, pairs: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads by a pair of amounts for each of the last axes, in their own order."""
    amounts = [n for pair in reversed(pairs) for n in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return pb.pad(x, amounts, mode, value) if amounts else x


@reads("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if read_choice("DepthToSpace", "mode", mode, ("DCR", "CRD")) == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return pb.pixel_shuffle(x, blocksize)


@reads("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    out = pb.pixel_unshuffle(x, blocksize)
    if read_choice("SpaceToDepth", "mode", mode, ("DCR", "CRD")) == "DCR":
        return out.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return out
