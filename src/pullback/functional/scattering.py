"""Writing at the positions that a tensor of indices gives. Where they repeat, the last stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pullback.autodiff import dispatch
from pullback.dtypes import Number, int32, integer_range, widened
from pullback.errors import DTypeError, OptionError
from pullback.functional import creation, indexing, inplace, logic
from pullback.functional.arguments import read_axis, read_choice, read_flag
from pullback.functional.gathering import read_scatter, scatter_add
from pullback.functional.ordering import sort
from pullback.functional.shaping import cat
from pullback.ops.assignment import LastMention, ScatterExtreme
from pullback.ops.gathering import Gather
from pullback.ops.movement import Overwrite, Slice, resized
from pullback.tensors.core import Tensor

__all__ = ["index_put", "scatter", "scatter_reduce"]

_Combine = Callable[[Tensor, int, Tensor, Tensor], Tensor]
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _on_named_part(
    where: str, combine: _Combine, input: Tensor, dim: int, index: Tensor, src: Tensor
) -> Tensor:
    """Runs `combine` on the lines of `input` that the index reaches."""
    dispatch.check_tensor(where, input, index, src)
    axis = read_axis(where, dim, input.ndim)
    if src.dtype is not input.dtype:
        raise DTypeError(f"{where}: src must be {input.dtype}, as the input is; got {src.dtype}")
    if index.numel() == 0:
        return input.clone()
    x, (index, src) = (
        input if input.shape else input.reshape(1),
        read_scatter(where, input, index, src),
    )
    reached = resized(Gather(axis).picked_shape(x, index), axis, x.shape[axis])
    if reached == x.shape:
        out = combine(x, axis, index, src)
    else:
        window = Slice((0,) * x.ndim, (1,) * x.ndim, reached)
        part = combine(dispatch.apply(window, x), axis, index, src)
        out = dispatch.apply(Overwrite(window.starts, window.steps), x, part)
    return out if input.shape else out.reshape(())


def _overwritten(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    """Each element looks up the value that is meant for it, so no two writes can race."""
    last = dispatch.apply(LastMention(x.shape[axis], axis, "scatter"), index)
    return logic.where(last >= 0, dispatch.apply(Gather(axis, True), src, last), x)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`input` with src[i, j], or a number, at [index[i, j], j] for dim 0, and likewise for any."""
    dispatch.check_tensor("scatter", input, index)
    if (src is None) == (value is None):
        raise OptionError("scatter: takes either src or value")
    if not isinstance(src, Tensor):
        number = dispatch.as_number("scatter", value if src is None else src)
        src = input.new_full((), number).expand(index.shape)
    if reduce is None:
        return _on_named_part("scatter", _overwritten, input, dim, index, src)
    how = _OLD_NAMES[read_choice("scatter", "reduce", reduce, [*_OLD_NAMES])]
    return scatter_reduce(input, dim, index, src, how)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that takes the "sum", "prod", "mean", "amax" or "amin" of what meets at a place."""
    how = read_choice("scatter_reduce", "reduce", reduce, ("sum", "prod", "mean", "amax", "amin"))
    includes = read_flag("scatter_reduce", "include_self", include_self)

    def combine(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
        if not includes:
            is_named = dispatch.apply(LastMention(x.shape[axis], axis), index) >= 0
            x = x.masked_fill(is_named, _neutral(how, x))
        if how in ("amax", "amin"):
            return dispatch.apply(ScatterExtreme(axis, how == "amax"), x, index, src)
        if how == "sum":
            return scatter_add(x, axis, index, src)
        wide = x.to(widened(x.dtype)), axis, index, src.to(widened(x.dtype))
        return (_products(*wide) if how == "prod" else _means(*wide, includes)).to(x.dtype)

    return _on_named_part("scatter_reduce", combine, input, dim, index, src)


def _neutral(how: str, x: Tensor) -> Number:
    low, high = (-math.inf, math.inf) if x.is_floating_point() else integer_range(x.dtype)
    return {"prod": 1, "amax": low, "amin": high}.get(how, 0)


def _means(x: Tensor, axis: int, index: Tensor, src: Tensor, includes: bool) -> Tensor:
    own, ones = (index.new_full((), n, dtype=int32) for n in (includes, 1))
    counts = scatter_add(own.expand(x.shape), axis, index, ones.expand(index.shape)).clamp(min=1)
    sums = scatter_add(x, axis, index, src)
    return sums / counts if x.is_floating_point() else sums // counts


def _products(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    """Sorted by place, each factor takes in those twice as far before it in each round."""
    places, order = sort(index, axis)
    factors, size = src.gather(axis, order), index.shape[axis]
    for reach in (1 << power for power in range((size - 1).bit_length())):
        (own, earlier), (head, tail) = (
            [y.narrow(axis, start, size - reach) for start in (reach, 0)] for y in (places, factors)
        )
        joined = head * logic.where(own == earlier, tail, 1)
        factors = cat([factors.narrow(axis, 0, reach), joined], axis)
    return x * _overwritten(creation.ones_like(x), axis, places, factors.to(x.dtype))


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input` with `values` at `input[indices]`, or if `accumulate`, added there."""
    dispatch.check_tensor("index_put", input, values)
    if not (isinstance(indices, tuple | list) and indices):
        raise DTypeError("index_put: indices must be a tuple of tensors")
    dispatch.check_tensor("index_put", *indices)
    if values.dtype is not input.dtype:
        raise DTypeError(
            f"index_put: values must be {input.dtype}, as the input is; got {values.dtype}"
        )
    adds = read_flag("index_put", "accumulate", accumulate)
    if not adds and any(map(indexing.is_mask, indices)):
        out = input.clone()
        out[tuple(indices)] = values
        return out
    axes = sum(x.ndim if indexing.is_mask(x) else 1 for x in indices)
    named, rest = input.shape[:axes], input.shape[axes:]
    rows = creation.arange(math.prod(named), device=input.device).reshape(named)[tuple(indices)]
    table = input.reshape(math.prod(named), math.prod(rest))
    sent = inplace.fitted("index_put", values, input, (*rows.shape, *rest))
    sent = sent.reshape(rows.numel(), table.shape[1])
    if adds:
        return table.index_add(0, rows.flatten(), sent).reshape(input.shape)
    return scatter(table, 0, rows.reshape(rows.numel(), 1).expand(sent.shape), sent).reshape(
        input.shape
    )
