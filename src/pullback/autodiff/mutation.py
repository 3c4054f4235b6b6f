"""Writing to a tensor, which rebinds it and its sources to new values."""

from __future__ import annotations

import weakref
from typing import cast

from pullback.autodiff import dispatch, emitter, views
from pullback.autodiff.mapped import check_storable
from pullback.autodiff.mode import GradMode, is_staging, mode, restores_mode
from pullback.backends import Array
from pullback.backends.array import is_private
from pullback.errors import AutodiffError, ShapeError
from pullback.graph import Op, Shape, TensorType
from pullback.ops.logic import Cast
from pullback.ops.movement import Copy, Detach, Expand, Overwrite, OverwriteInPlace, Reshape, Slice
from pullback.ops.rules import Linear
from pullback.planning.operand import Operand
from pullback.tensors import links
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import (
    DATA,
    SNAPSHOT,
    UNTRACKED_VIEW,
    VIEW,
    VIEWS,
    form_of,
    links_to,
    listed,
    new_link,
    own_link,
    source_of,
)

_GONE = wrap(cast(Array, None))
"""The source of a `.grad` that has been replaced."""


def check_writable(where: str, x: Tensor, is_tracked: bool) -> None:
    """Raises where PyTorch would, and for a snapshot that is out of date."""
    while True:
        link, source = x._link, source_of(x)
        is_view = link is not None and link.tie in VIEWS
        if is_tracked and not is_view and x._edge is not None and x.is_leaf:
            raise AutodiffError(
                f"{where}: cannot change a leaf that requires a gradient, or a view of one, while "
                "gradients are recorded. Do it under pb.no_grad(), or change a .clone()"
            )
        if link is not None and views.is_outdated(link):
            raise AutodiffError(
                f"{where}: this is a snapshot (from detach, state_dict or .grad) of a tensor that "
                "has changed since, so the write cannot reach that. Change a .clone() of it"
            )
        if link is None or source is None:
            return
        if link.form.is_broadcast and link.steps is not None:
            raise ShapeError(
                f"{where}: the elements of an expanded tensor share places; change a .clone() of it"
            )
        if is_tracked and link.tie is UNTRACKED_VIEW and source._edge is not None:
            raise AutodiffError(
                f"{where}: this view was taken under no_grad, and so must be changed under no_grad"
            )
        x, is_tracked = source, is_tracked and is_view


@restores_mode
def write(where: str, x: Tensor, value: Tensor, *, is_tracked: bool) -> None:
    """`x` takes `value`, which has its type. Unless `is_tracked`, each history stays as it is."""
    x, value = views.current(x), views.current(value)
    check_writable(where, x, is_tracked)
    check_storable(where, x, value)
    if mode.executor is not None:
        mode.executor.note_write(x)
    with GradMode(is_tracked):
        _write(x, _laid_out_like(x, value), is_tracked, keeps_tangent=False)


def assign(x: Tensor, value: Tensor) -> None:
    """An untracked `write` that takes the value as it lies in memory. Optimisers call it."""
    if x._link is not None and x._link.tie is not links.NONE:
        write("assign", x, value, is_tracked=False)
    else:
        check_storable("assign", x, value)
        _rebind(x, value._array if value._link is None else unshared(value._array))


def unshared(array: Array) -> Array:
    return views.arranged(wrap(array))._array


def _laid_out_like(x: Tensor, value: Tensor) -> Tensor:
    """With an edge of its own, since `value` may be a leaf. A view's layout is of no account."""
    if is_staging() or source_of(x) is not None:
        return dispatch.apply(Reshape(x.shape), value)
    return dispatch.apply(Copy(Operand.of(x._array.layout).order), value)


def _write(x: Tensor, value: Tensor, is_tracked: bool, keeps_tangent: bool) -> None:
    link, source = x._link, source_of(x)
    if link is None or source is None:
        _write_root(x, value, is_tracked, keeps_tangent)
        return
    held, is_view = link.held, link.tie in VIEWS
    is_passed_on = is_tracked and is_view
    x._array, link.seen = value._array, None  # It lets go of the source's memory.
    with GradMode(is_passed_on):
        whole = _put_back(source, listed(link.steps), value)
        whole = _laid_out_like(source, whole if is_view else dispatch.apply(Detach(), whole))
        _write(source, whole, is_passed_on, keeps_tangent or not is_view)
    if is_view:  # It is left out of step, so that its gradient will pass through its source.
        link.tie = VIEW if is_tracked else link.tie
    else:
        _rebind(x, value._array)
        x._edge = value._edge if is_tracked else x._edge
        link.held, link.seen = held, views.current(source)._array


def _write_root(x: Tensor, value: Tensor, is_tracked: bool, keeps_tangent: bool) -> None:
    if is_tracked:
        x._edge = value._edge
    else:
        for observer in mode.observers:
            observer.note_untracked_write(x, value, keeps_tangent)
    _rebind(x, value._array)


def _rebind(x: Tensor, array: Array) -> None:
    x._array = array
    note_change(x)


def note_change(x: Tensor) -> None:
    """An alias must see a write to `x`, even if by then nothing else holds that."""
    is_leaf = x._edge is not None and not x._edge[0].edges  # Then its origin refers to it too.
    if weakref.getweakrefcount(x) > is_leaf:
        for link in links_to(x):
            if link.tie is DATA:
                link.held = x


def _put_back(source: Tensor, steps: list[tuple[Op, Shape]], value: Tensor) -> Tensor:
    """The value of `source`, with `value` in the place of its view."""
    slices = [at for at, (op, _) in enumerate(steps) if isinstance(op, Slice)]
    before = [source]
    for op, _ in steps[: max(slices, default=0)]:
        before.append(dispatch.apply(op, before[-1]))
    for at, (op, shape) in reversed(list(enumerate(steps))):
        if isinstance(op, Slice):
            del before[at + 1 :]
            kind = OverwriteInPlace if at == 0 and _is_private(source) else Overwrite
            value = dispatch.apply(kind(op.starts, op.steps), before[at], value)
        elif isinstance(op, Expand):  # It only added axes of size 1.
            value = dispatch.apply(Reshape(shape), value)
        else:
            assert isinstance(op, Linear)
            value = op.transpose(emitter.emit, value, TensorType(shape, value.dtype))  # type: ignore[assignment]
    return value


def _is_private(x: Tensor) -> bool:
    """Whether nothing but `x` can see its memory, so that writing there changes no other value."""
    if mode.executor is not None or mode.observers:
        return False
    view = Operand.of(x._array.layout)
    return is_private([x._array], 0, holders=1) and view.is_dense(view.order)


def set_data(x: Tensor, value: Tensor) -> None:
    """`x.data = value`: it becomes an alias of `value`, and its views keep the old value."""
    x, value = views.current(x), views.current(value)
    if value is x:
        return
    check_storable("data", x, value)
    if (link := value._link) and link.source is x and link.steps is None and link.seen is x._array:
        return  # As after `x.data -= step`.
    if mode.executor is not None:
        mode.executor.note_set_data(x, value)
    detached = dispatch.apply(Detach(), wrap(value._array, value._edge))
    for observer in mode.observers:
        observer.note_untracked_write(x, detached, keeps_tangent=True)
    move_to(x, detached._array)
    share(x, value)


def move_to(x: Tensor, array: Array) -> None:
    """Gives `x` other memory. Its source, its views and its snapshots stay with the old."""
    if followers := links_to(x):
        old = wrap(x._array, x._edge)
        old._link = x._link
        for link in followers:
            link.held = old
    x._array, x._link = array, None


def share(x: Tensor, value: Tensor) -> None:
    """Ties `x`, which has just taken the array of the current `value`, to what that aliases."""
    x._link = views.alias_link(value, DATA)
    views.untie_if_outdated(x)


def replace_grad(leaf: Tensor, grad: Tensor, *, is_in_place: bool = True) -> None:
    """Gives `leaf` a new `.grad`. Where PyTorch changes the old in place, that becomes a snapshot.

    One that the user has made a part of some other tensor is changed in place here too.
    """
    old = leaf._grad
    new = views.arranged(wrap(grad._array, None if is_in_place else grad._edge))
    if old is not None and is_in_place and links.is_view(old):
        write("grad", old, new, is_tracked=False)
        return
    leaf._grad = new
    if old is not None and is_in_place:
        outdate(old)


def outdate(x: Tensor) -> None:
    """Makes `x` a snapshot that cannot be written."""
    link = x._link = new_link(SNAPSHOT, _GONE, None, form_of(x))
    link.seen = None


def lend(x: Tensor) -> Array:
    """The memory of `x`, for another library or a plan to write. No snapshot shares that."""
    x = views.current(x)
    if x._array.block.is_shared:
        return x._array
    link = x._link
    if link is not None and (source := link.source) is not None and link.tie is not SNAPSHOT:
        steps, x._array, link.seen = listed(link.steps), _nothing(x), None
        try:
            lend(source)
        finally:
            value = wrap(source._array)
            for op, _ in steps:
                value = dispatch.apply(op, value)
            x._array, link.seen = value._array, source._array
    elif not _is_private(x):
        x._array = dispatch.apply(Cast(x.dtype), wrap(x._array))._array
    x._array.layout.device.memory.share(x._array)
    x._link = x._link or own_link(x, form_of(x))
    return x._array


def _nothing(x: Tensor) -> Array:
    """An array of the same type that holds none of its memory."""
    zero = dispatch.scalar(0, x.dtype, x._array.layout.device)
    return dispatch.apply(Expand(x.shape), zero)._array
