"""Taking views and aliases, and keeping them in step with their sources.

A view is not told of a write to its source. It notices when it is next used, and is taken again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pullback.autodiff import dispatch, fusing
from pullback.autodiff.mode import GradMode, executed_by, mode, observed_by, restores_mode
from pullback.backends import Array
from pullback.graph import Op, Shape
from pullback.ops.arithmetic import Scale
from pullback.ops.convolution import Layer
from pullback.ops.elementwise import Elementwise
from pullback.ops.gathering import ScatterAdd
from pullback.ops.logic import Cast
from pullback.ops.movement import Cat, Copy, Detach, Flip, Reshape, Roll, Transfer
from pullback.ops.normalization import Norm
from pullback.ops.pooling import Averaging, Maximising
from pullback.ops.resampling import Interpolation, Pad
from pullback.planning.operand import channels_last, shared_order
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import (
    DATA,
    NONE,
    SNAPSHOT,
    UNTRACKED_VIEW,
    VIEW,
    VIEWS,
    Form,
    Link,
    Steps,
    Tie,
    dense_form,
    form_after,
    form_of,
    listed,
    new_link,
    own_link,
)

_DETACH = Detach()
# As in PyTorch, the results of these follow any order of their inputs' axes, or only channels last.
_KEEP_ANY_ORDER = Elementwise, Scale, Flip, ScatterAdd, Transfer
_KEEP_CHANNELS_LAST = Layer, Averaging, Maximising, Interpolation, Pad, Norm, Cat, Roll


def current(x: Tensor) -> Tensor:
    """`x` up to date, or what stands in for it while `jit` traces. All that reads it asks this."""
    if mode.executor is not None:
        x = mode.executor.stand_in(x)
    if x._link is not None:
        refresh(x)
    return x


def settle(x: Tensor) -> Tensor:
    """Brings a real tensor up to date, unseen by any trace."""
    if x._link is not None:
        with executed_by(None), observed_by(()):
            refresh(x)
    return x


def refresh(x: Tensor) -> bool:
    """Brings a linked tensor up to date. True if an op on it must then call `follow`."""
    link: Link = x._link  # type: ignore[assignment]
    if (source := link.held) is None and link.tie is not NONE and (source := link()) is None:
        x._link = own_link(x, link.form)
    elif source is not None and link.tie is not SNAPSHOT:
        if source._link is not None:
            refresh(source)
        if source._array is not link.seen:
            _take_again(x, link, source)
    return link.form.is_permuted or x._array.block.is_shared


@restores_mode
def _take_again(x: Tensor, link: Link, source: Tensor) -> None:
    with GradMode(link.tie is VIEW):
        value = _bare(source)
        for op, _ in listed(link.steps):
            value = dispatch.apply(op, value)
        if link.tie is DATA:
            x._array = dispatch.apply(_DETACH, value)._array
        else:
            x._array, x._edge = value._array, value._edge
    link.seen = source._array


def retaken(source: Tensor, tie: Tie, steps: Steps, form: Form) -> Tensor:
    """The tensor that has such a link to `source`."""
    source = current(source)
    x = wrap(source._array)
    x._link = new_link(tie, source, steps, form)
    _take_again(x, x._link, source)
    return x


def _bare(x: Tensor) -> Tensor:
    """The same value with no link, so that a view of it shares even memory that is lent."""
    return x if x._link is None else wrap(x._array, x._edge)


def take(op: Op, x: Tensor, always: bool = False) -> Tensor:
    """`op(x)` as a view of `x`; or as a copy where PyTorch makes one, unless `always`."""
    if type(x) is not Tensor or x._link is not None or mode.executor is not None:
        dispatch.check_tensor(op.name, x)
        x = current(x)
        return tie(dispatch.apply(op, _bare(x)), op, x, always)
    return tie(dispatch.apply(op, x), op, x, always)


def tie(view: Tensor, op: Op, x: Tensor, always: bool = False) -> Tensor:
    """Links `view`, which holds `op(x)`, to the current `x` or, if that is a view, its source."""
    link, shape = x._link, x._array.layout.shape
    form = form_after(op, shape if link is None else link.form)
    if form is None and not always:
        return arranged(view, op.order if isinstance(op, Copy) else None)
    steps, is_tracked = None, mode.grad_enabled
    if link is not None and link.held is not None and link.tie in VIEWS:
        x, steps, is_tracked = link.held, link.steps, is_tracked and link.tie is VIEW
    view._link = link = Link(x)
    link.tie, link.form = VIEW if is_tracked else UNTRACKED_VIEW, form or dense_form(view.shape)
    link.steps, link.held, link.seen = (steps, op, shape), x, x._array
    return view


def take_all(op: Op, x: Tensor) -> list[Tensor]:
    """The outputs of an op that gives several views of the current `x`, yet to be tied."""
    return dispatch.apply_all(op, (_bare(x),))


def arranged(x: Tensor, order: Shape | None = None) -> Tensor:
    """Makes a new tensor count as a copy, whose axes lie in `order`."""
    if x._array.block.is_shared:
        x = dispatch.apply(Cast(x.dtype), _bare(x))
    x._link = None if order is None else own_link(x, dense_form(x.shape, order))
    return x


def copy_of(x: Tensor) -> Tensor:
    """The value of `x` and its gradient, in a tensor whose writes are its own."""
    return arranged(dispatch.apply(Reshape(x.shape), x))


def follow(op: Op, inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
    """Gives an op's outputs the form of its inputs, and memory that no other library can write."""
    forms = tuple(map(form_of, inputs))
    for at, out in enumerate(outputs):
        outputs[at] = arranged(out, _followed_order(type(op), forms, out._array.layout.shape))


@functools.lru_cache(4096)
def _followed_order(kind: type[Op], forms: tuple[Form, ...], shape: Shape) -> Shape | None:
    if issubclass(kind, (*_KEEP_ANY_ORDER, fusing.FusedCall)):
        return shared_order([form.view for form in forms], shape)
    if issubclass(kind, _KEEP_CHANNELS_LAST) and len(shape) > 3:
        last = channels_last(len(shape))
        return last if any(form.order == last for form in forms[:2]) else None
    return None


def detach(x: Tensor) -> Tensor:
    """A snapshot of `x`."""
    if x._link is None and mode.executor is None and not mode.observers:  # No plan is needed.
        out = wrap(x._array.view(x._array.layout))
        out._link = new_link(SNAPSHOT, x, None, dense_form(x._array.layout.shape), holds=False)
        return out
    x = current(x)
    out = dispatch.apply_all(_DETACH, (x,))[0]
    out._link = alias_link(x, SNAPSHOT)
    return out


def data_of(x: Tensor) -> Tensor:
    """An alias of `x` that has none of its history, and keeps none of it alive."""
    x = current(x)
    out = dispatch.apply_all(_DETACH, (_bare(x),))[0]
    out._link = link = alias_link(x, DATA, past_snapshots=False)
    if (source := link()) is not None and (source._edge is None or not source._edge[0].edges):
        link.held = source
    return out


def alias_link(x: Tensor, tie: Tie, *, past_snapshots: bool = True) -> Link:
    """A weak link to the current `x`, or to its source if `x` may be only a step on the way."""
    form, parts = form_of(x), list[Steps]()
    seen: Array | None = x._array
    while (link := x._link) is not None and (source := link.source) is not None:
        is_own_leaf = type(x) is not Tensor or (x._edge is not None and link.tie not in VIEWS)
        if is_own_leaf or (link.tie is SNAPSHOT and not past_snapshots):
            break
        tie = SNAPSHOT if link.tie is SNAPSHOT else tie
        is_in_step = seen is x._array and link.seen is source._array
        x, seen = source, source._array if is_in_step else None
        parts.append(link.steps)
    made = new_link(tie, x, _joined(parts), form, holds=False)
    made.seen = seen
    return made


def _joined(parts: list[Steps]) -> Steps:
    """The steps of the last part, and then those of each one before it."""
    steps = parts.pop() if parts else None
    while parts:
        for op, shape in listed(parts.pop()):
            steps = steps, op, shape
    return steps


def is_outdated(link: Link) -> bool:
    """Whether it is a snapshot's, and the source has changed since."""
    if link.tie is not SNAPSHOT:
        return False
    source = link.source
    return link.seen is None or (source is not None and link.seen is not current(source)._array)


def start_history(x: Tensor) -> None:
    """`x` has become a leaf that collects gradients, so it takes no more from its source."""
    if (link := x._link) is not None and link.tie in VIEWS:
        link.tie = DATA
    untie_if_outdated(x)


def untie_if_outdated(x: Tensor) -> None:
    """For a snapshot that is put to new use, in which each write to it would raise."""
    if x._link is not None and is_outdated(x._link):
        x._link = own_link(x, x._link.form)
