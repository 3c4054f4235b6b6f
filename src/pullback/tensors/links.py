"""How a tensor is tied to the one that it was taken from.

An `Array` never changes, so a write rebinds a tensor to a new one. A link is what lets that write
reach the tensor's source, and a write to the source show in the tensor.
"""

from __future__ import annotations

import enum
import functools
import weakref
from dataclasses import dataclass

from pullback.backends import Array
from pullback.backends.array import dense_strides
from pullback.dtypes import uint8
from pullback.graph import Op, Shape
from pullback.ops.movement import Copy, Expand, Flip, Permute, Reshape, Slice
from pullback.planning.operand import Operand
from pullback.tensors.core import Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """The strides that a tensor would have in PyTorch, whatever layout the engine has chosen.

    They decide whether `reshape` and `contiguous` give an alias or a copy.
    """

    view: Operand
    order: Shape
    is_permuted: bool
    is_broadcast: bool
    """Whether it was taken through a broadcast, in which elements share a place."""

    @staticmethod
    @functools.lru_cache(4096)  # Equal forms are then mostly one object, and share what follows.
    def of(view: Operand, is_broadcast: bool = False) -> Form:
        order, is_broadcast = view.order, is_broadcast or view.is_broadcast
        return Form(view, order, order != tuple(range(view.rank)), is_broadcast)


@functools.lru_cache(4096)
def dense_form(shape: Shape, order: Shape | None = None) -> Form:
    return Form.of(Operand(0, uint8, shape, dense_strides(shape, order)))


@functools.lru_cache(8192)
def form_after(op: Op, before: Form | Shape) -> Form | None:
    """That of the view `op`, of a form or of a row-major shape. None if PyTorch would copy."""
    before = before if isinstance(before, Form) else dense_form(before)
    view: Operand | None = before.view
    match op:
        case Reshape(shape):
            view = before.view.reshape(shape)
        case Permute(axes):
            view = before.view.permute(axes)
        case Expand(shape):
            view = before.view.expand(shape)
        case Slice(_, steps, shape):
            cut = zip(shape, steps, before.view.strides, strict=True)
            view = before.view.with_axes([(size, step * stride) for size, step, stride in cut])
        case Flip(axes):
            view = functools.reduce(Operand.flip, axes, before.view)
        case Copy(order) if not before.view.is_dense(order):
            view = None
    return None if view is None else Form.of(view, before.is_broadcast)


class Tie(enum.Enum):
    NONE = "It has no source, and its link only tells its form"
    VIEW = "It follows its source, and passes gradients back to it"
    UNTRACKED_VIEW = "A view that was taken under `no_grad`"
    DATA = "It follows its source, but has a history of its own, as `.data` and parameters do"
    SNAPSHOT = "It keeps its value, and can write to its source until that changes"


NONE, VIEW, UNTRACKED_VIEW, DATA, SNAPSHOT = Tie
VIEWS = VIEW, UNTRACKED_VIEW

Steps = tuple["Steps", Op, Shape] | None
"""The earlier steps, and then a view op with the shape of its input."""


def listed(steps: Steps) -> list[tuple[Op, Shape]]:
    """From the source to the view."""
    found = []
    while steps is not None:
        steps, op, shape = steps
        found.append((op, shape))
    return found[::-1]


class Link(weakref.ref["Tensor"]):
    """A weak reference to the source, so that `links_to` finds it with no list to keep up."""

    __slots__ = ("form", "held", "seen", "steps", "tie")

    tie: Tie
    steps: Steps
    form: Form
    held: Tensor | None
    """The source, unless holding it would only keep its memory or its history alive."""
    seen: Array | None
    """The source's value when the tensor was last in step with it."""

    @property
    def source(self) -> Tensor | None:
        if self.held is not None:
            return self.held
        return None if self.tie is NONE else self()


def new_link(tie: Tie, source: Tensor, steps: Steps, form: Form, *, holds: bool = True) -> Link:
    link = Link(source)
    link.tie, link.steps, link.form = tie, steps, form
    link.held, link.seen = source if holds else None, source._array
    return link


def own_link(x: Tensor, form: Form) -> Link | None:
    """The link of a tensor that has no source. Most need none."""
    if not (form.is_permuted or x._array.block.is_shared):
        return None
    link = new_link(NONE, x, None, dense_form(form.view.shape, form.order), holds=False)
    link.seen = None
    return link


def links_to(x: Tensor) -> list[Link]:
    return [link for link in weakref.getweakrefs(x) if type(link) is Link and link.source is x]


def form_of(x: Tensor) -> Form:
    return dense_form(x._array.layout.shape) if x._link is None else x._link.form


def source_of(x: Tensor) -> Tensor | None:
    return None if x._link is None else x._link.source


def root_of(x: Tensor) -> Tensor:
    """The tensor at which a write to `x` ends."""
    while (source := source_of(x)) is not None:
        x = source
    return x


def is_view(x: Tensor) -> bool:
    return x._link is not None and x._link.tie in VIEWS


def follows_source(x: Tensor) -> bool:
    """Whether it is no more than a way to see its source, and so can be taken again."""
    link = x._link
    if link is None or link.source is None or link.tie is SNAPSHOT:
        return False
    return link.tie in VIEWS or (x._edge is None and type(x) is Tensor)
