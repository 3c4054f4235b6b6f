"""Assigning to a part of a tensor: `x[index] = value`."""

from typing import Any

from pullback.autodiff import dispatch, views
from pullback.autodiff.mode import is_staging, mode
from pullback.dtypes import int32, int64
from pullback.errors import ShapeError
from pullback.functional import creation, indexing, inplace, logic
from pullback.functional.shaping import cat
from pullback.ops.assignment import LastMention
from pullback.tensors.core import Tensor
from pullback.tensors.links import listed

_WHERE = "assignment"


def setitem(input: Tensor, index: Any, value: Any) -> None:
    """Takes any index that reading does. Where positions repeat, the last value stays."""
    items = indexing.read_index(input, index)
    if not isinstance(value, Tensor):
        is_data = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        value = input.new_tensor(value) if is_data else input.new_full((), value)
    arrays = [at for at, item in enumerate(items) if indexing.is_array(item)]
    if not arrays:
        part = indexing.getitem(input, items)
        if not _is_same_view(part, value):  # As it is after `x[i] += y`.
            inplace.replace(_WHERE, part, value)
    elif len(arrays) == 1 and indexing.is_mask(items[arrays[0]]):
        _set_masked(input, items, arrays[0], value)
    else:
        _set_at_positions(input, items, value)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    first, second = views.current(a)._link, views.current(b)._link
    if first is None or second is None or second.tie is not first.tie:
        return False
    return first.source is second.source and listed(first.steps) == listed(second.steps)


def _set_masked(input: Tensor, items: tuple[Any, ...], at: int, value: Tensor) -> None:
    """No shape here depends on the mask's values, so it works under `jit`."""
    mask, before = items[at], indexing.spell_out(items, input.shape)
    at = next(number for number, item in enumerate(before) if item is mask)
    part = indexing.getitem(input, (*before[:at], *[slice(None)] * mask.ndim, *before[at + 1 :]))
    axis = sum(item is None or isinstance(item, slice) for item in before[:at])
    indexing.check_mask(mask, part.shape[axis : axis + mask.ndim])
    outer, inner = part.shape[:axis], part.shape[axis + mask.ndim :]
    count = value.shape[-1 - len(inner)] if value.ndim > len(inner) else 1
    value = inplace.fitted(_WHERE, value, input, (*outer, count, *inner))
    if count == 1:
        spread = value.reshape((*outer, *(1,) * mask.ndim, *inner))
    else:
        spread = _spread(value, axis, mask.flatten()).reshape(part.shape)
    is_set = mask.reshape((*mask.shape, *(1,) * len(inner)))
    inplace.update(_WHERE, part, logic.where(is_set, spread, part))


def _spread(value: Tensor, axis: int, mask: Tensor) -> Tensor:
    """The slices of `value` along `axis`, each in turn at a place where `mask` holds."""
    count, total = value.shape[axis], mask.sum()
    # Reading the total would stop a trace or a GPU, so there a wrong one becomes a bad index.
    if mask.device == "cpu" and not (is_staging() or mode.observers) and total.item() != count:
        raise ShapeError(f"{_WHERE}: the mask picks {total.item()} places; got {count} values")
    ranks = logic.where(mask, mask.cumsum(0) - 1, count) + (total != count) * (count + 1)
    spare = value.new_zeros((*value.shape[:axis], 1, *value.shape[axis + 1 :]))
    return cat([value, spare], axis).index_select(axis, ranks)


def _set_at_positions(input: Tensor, items: tuple[Any, ...], value: Tensor) -> None:
    """Each element looks up the value that is meant for it, so no two writes can race."""
    size = input.numel()
    numbers = creation.arange(size, dtype=int32 if size < 2**31 else int64, device=input.device)
    places = indexing.getitem(numbers.reshape(input.shape), items)
    values = inplace.fitted(_WHERE, value, input, places.shape).flatten()
    if places.numel():
        last = dispatch.apply(LastMention(size), places.flatten())
        picked = values.index_select(0, last.clamp(min=0))
        merged = logic.where(last >= 0, picked, input.reshape(size))
        inplace.update(_WHERE, input, merged.reshape(input.shape))
