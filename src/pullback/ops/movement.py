"""Ops that rearrange elements and compute nothing. Most are views."""

import functools
from collections.abc import Iterable, Sequence
from math import prod

from pullback.dtypes import promote_all
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
    on_last_axes,
    on_later_axes,
    shifted,
)
from pullback.ops.rules import (
    Call,
    Composite,
    Differentiable,
    Emitter,
    Linear,
    MaybeTerms,
    Needs,
    Term,
    only,
)

__all__ = [
    "Barrier",
    "Cat",
    "Copy",
    "Detach",
    "Expand",
    "Flip",
    "Overwrite",
    "Permute",
    "Reshape",
    "Roll",
    "Slice",
    "Split",
    "Unslice",
]


def check_axes(op: Op, axes: Shape, x: Typed) -> None:
    in_range = all(0 <= axis < len(x.shape) for axis in axes)
    op.require_option(
        in_range and len(set(axes)) == len(axes),
        f"axes must be distinct axes of shape {x.shape}; got {axes}",
    )


def _check_order(op: Op, order: Shape, x: Typed) -> None:
    op.require_option(
        sorted(order) == list(range(len(x.shape))),
        f"must name each axis of shape {x.shape} once; got {order}",
    )


class Detach(Op, frozen=True):
    """Its input, as a constant."""

    batched = on_last_axes

    def infer(self, x: Typed) -> TensorType:
        return TensorType(x.shape, x.dtype)


class Barrier(Linear, frozen=True):
    """Its input, as a value that a compiler must take for another: what follows is recomputed."""

    batched = on_last_axes

    def infer(self, x: Typed) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return grad


class Copy(Linear, frozen=True):
    """Its input, densely packed. `order` lists the axes from slowest to fastest in memory."""

    order: Shape

    def infer(self, x: Typed) -> TensorType:
        _check_order(self, self.order, x)
        return TensorType(x.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return grad

    def batched(self, b: Batch) -> Results:
        return b.apply(Copy((0, *shifted(self.order))), *b.inputs)


class Arrange(Copy, frozen=True):
    """A `Copy` that the compiler asks for, of which only the order matters: it may have gaps."""


class Transfer(Linear, frozen=True):
    """Moves a tensor between devices. It stands on the tape, but never in a graph."""

    source: str
    destination: str

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Transfer(self.destination, self.source), grad)


class Reshape(Linear, frozen=True):
    """The same elements, in row-major order, as `shape`."""

    shape: Shape

    def infer(self, x: Typed) -> TensorType:
        self.require_shape(
            prod(self.shape) == prod(x.shape),
            f"the number of elements must not change; got {x.shape} to {self.shape}",
        )
        return TensorType(self.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Reshape(x.shape), grad)

    def batched(self, b: Batch) -> Results:
        return b.apply(Reshape((b.size, *self.shape)), *b.inputs)


class Permute(Linear, frozen=True):
    """Axis i of the result is axis `axes[i]` of `x`."""

    axes: Shape

    def infer(self, x: Typed) -> TensorType:
        _check_order(self, self.axes, x)
        return TensorType(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(undoing(self.axes), grad)

    def batched(self, b: Batch) -> Results:
        return b.apply(Permute((0, *shifted(self.axes))), *b.inputs)


@functools.lru_cache(256)
def undoing(axes: Shape) -> Permute:
    """Puts back the axes that `Permute(axes)` moved."""
    return Permute(tuple(map(axes.index, range(len(axes)))))


class Expand(Linear, frozen=True):
    """Broadcasts to `shape`."""

    shape: Shape

    def infer(self, x: Typed) -> TensorType:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        self.require_shape(
            len(x.shape) <= len(self.shape) and all(old in (1, new) for old, new in pairs),
            f"only axes of size 1 and new leading axes can grow; got {x.shape} to {self.shape}",
        )
        return TensorType(self.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return grad  # Autodiff sums whatever is broadcast.

    def batched(self, b: Batch) -> Results:
        return b.apply(Expand((b.size, *self.shape)), *b.aligned(len(self.shape)))


class Flip(Linear, frozen=True):
    """Reverses each of `axes`."""

    axes: Shape

    batched = on_later_axes

    def infer(self, x: Typed) -> TensorType:
        check_axes(self, self.axes, x)
        return TensorType(x.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(self, grad)


class _Window(Linear, frozen=True):
    starts: Shape
    steps: Shape
    shape: Shape

    def check_inside(self, part: Shape, whole: Shape) -> None:
        where = f"{part} elements from {self.starts} in steps of {self.steps}"
        ranks = {len(part), len(whole), len(self.starts), len(self.steps)}
        self.require_shape(len(ranks) == 1, f"{where} do not have the rank of shape {whole}")
        for start, step, count, size in zip(self.starts, self.steps, part, whole, strict=True):
            inside = 0 <= start <= size and (count == 0 or start + (count - 1) * step < size)
            self.require_shape(inside and 0 < step <= max(size, 1), f"{where} leave shape {whole}")

    def batched(self, b: Batch) -> Results:
        op = type(self)((0, *self.starts), (1, *self.steps), (b.size, *self.shape))
        return b.apply(op, *b.inputs)


class Slice(_Window, frozen=True):
    """Takes `shape` elements, from `starts` in `steps`."""

    def infer(self, x: Typed) -> TensorType:
        self.check_inside(self.shape, x.shape)
        return TensorType(self.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Unslice(self.starts, self.steps, x.shape), grad)


class Unslice(_Window, frozen=True):
    """Zeros of `shape`, with the input placed from `starts` in `steps`."""

    def infer(self, x: Typed) -> TensorType:
        self.check_inside(x.shape, self.shape)
        return TensorType(self.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Slice(self.starts, self.steps, x.shape), grad)


class Overwrite(Differentiable, frozen=True):
    """`x`, with `part` in place of its elements from `starts` in `steps`."""

    starts: Shape
    steps: Shape

    input_names = ("x", "part")

    def infer(self, x: Typed, part: Typed) -> TensorType:
        self.window(part).check_inside(part.shape, x.shape)
        self.require_dtype(part.dtype is x.dtype, f"the part must be {x.dtype}; got {part.dtype}")
        return TensorType(x.shape, x.dtype)

    def window(self, part: Typed) -> Slice:
        return Slice(self.starts, self.steps, part.shape)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        grad, part = only(grads), call.types[1]
        kept = self.jvp(e, call, (grad, None))[0] if needs[0] else None
        return kept, e(self.window(part), grad) if needs[1] else None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(Overwrite(self.starts, self.steps), *_or_zeros(e, tangents, call.types)),)

    def batched(self, b: Batch) -> Results:
        return b.apply(Overwrite((0, *self.starts), (1, *self.steps)), *b.spread())


class OverwriteInPlace(Overwrite, frozen=True):
    """The same in the memory of `x`, which nothing else may see. It never stands in a graph."""


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def narrowing(shape: Shape, axis: int, start: int, count: int) -> Slice:
    """The slice of `count` elements along one axis of a tensor of `shape`."""
    starts = (0,) * axis + (start,) + (0,) * (len(shape) - axis - 1)
    return Slice(starts, (1,) * len(shape), resized(shape, axis, count))


class Split(Differentiable, frozen=True):
    """Cuts an axis into pieces of `sizes`. Its gradient is one `Cat`, however many there are."""

    axis: int
    sizes: Shape

    batched = on_later_axes

    @property
    def output_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"part{number}" for number in range(len(self.sizes)))

    def infer(self, x: Typed) -> tuple[TensorType, ...]:
        check_axes(self, (self.axis,), x)
        self.require_shape(
            len(self.sizes) > 0 and sum(self.sizes) == x.shape[self.axis],
            f"the sizes {self.sizes} must add up to that of axis {self.axis} in shape {x.shape}",
        )
        return tuple(TensorType(resized(x.shape, self.axis, n), x.dtype) for n in self.sizes)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (e(Cat(self.axis), *_or_zeros(e, grads, self.infer(call.types[0]))),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return e.outputs(self, only(tangents))


class Roll(Linear, Composite, frozen=True):
    """Moves the elements `shifts` further along each axis. Those that leave enter at its start."""

    shifts: Shape

    def infer(self, x: Typed) -> TensorType:
        self.require_option(
            len(self.shifts) == len(x.shape), f"needs a shift for each axis of shape {x.shape}"
        )
        return TensorType(x.shape, x.dtype)

    def wrapped(self, x: Typed) -> list[int]:
        """How many elements go round, on each axis."""
        return [shift % max(size, 1) for shift, size in zip(self.shifts, x.shape, strict=True)]

    def reads(self, needs: Needs) -> Iterable[str]:
        return ()

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Roll(tuple(-shift for shift in self.shifts)), grad)

    def decompose(self, e: Emitter, x: Term) -> Term:
        for axis, count in enumerate(self.wrapped(x)):
            if count:
                x = e(Cat(axis), *e.outputs(Split(axis, (x.shape[axis] - count, count)), x)[::-1])
        return x

    def batched(self, b: Batch) -> Results:
        return b.apply(Roll((0, *self.shifts)), *b.inputs)


def _or_zeros(e: Emitter, terms: MaybeTerms, types: Sequence[Typed]) -> list[Term]:
    present = next(term for term in terms if term is not None)
    return [
        e.zeros(present, x.shape, present.dtype) if term is None else term
        for term, x in zip(terms, types, strict=True)
    ]


class Cat(Differentiable, frozen=True):
    """Joins any number of `parts` along `axis`, promoted to one dtype."""

    axis: int

    input_names = ("parts",)
    variadic = True

    batched = on_later_axes

    def infer(self, *parts: Typed) -> TensorType:
        axis, first = self.axis, parts[0].shape
        check_axes(self, (axis,), parts[0])
        others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
        shapes = [x.shape for x in parts]
        self.require_shape(len(others) == 1, f"shapes may differ only on axis {axis}; got {shapes}")
        shape = resized(first, axis, sum(x.shape[axis] for x in parts))
        return TensorType(shape, promote_all(x.dtype for x in parts))

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        sizes = tuple(part.shape[self.axis] for part in call.types)
        return e.outputs(Split(self.axis, sizes), only(grads))

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(self, *_or_zeros(e, tangents, call.types)),)
