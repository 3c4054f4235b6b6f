"""Running an op on many examples at once, for `pb.func.vmap` and for `torch.vmap`.

An op's rule is its method `batched(b)`, which gives each result with the examples along a first
axis, or else None. Most are one of the three rules below. An op without a rule, or whose rule
gives None, runs once for each example.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from pullback.graph import Op, Shape

Results = Sequence[Any]
"""Tensors: pullback's, or the bridge's, which have the same methods."""


@dataclass
class Batch:
    """The inputs of an op, for each of `size` examples, of which there is at least one."""

    size: int
    inputs: Results
    mapped: Sequence[bool]
    """Whether each input has a first axis of examples, or else serves them all."""
    apply: Callable[..., Results]
    """`apply(op, *inputs)` gives all outputs."""
    stack: Callable[[Results], Any]

    def results(self, op: Op) -> Results:
        rule = getattr(op, "batched", None)
        return (rule and rule(self)) or self._one_by_one(op)

    def _one_by_one(self, op: Op) -> Results:
        pairs = zip(self.inputs, self.mapped, strict=True)
        columns = [x.unbind(0) if is_mapped else [x] * self.size for x, is_mapped in pairs]
        found = [self.apply(op, *inputs) for inputs in zip(*columns, strict=True)]
        return [self.stack(parts) for parts in zip(*found, strict=True)]

    @property
    def shapes(self) -> list[Shape]:
        """Of one example's inputs."""
        return [tuple(x.shape[at:]) for x, at in zip(self.inputs, self.mapped, strict=True)]

    def aligned(self, rank: int | None = None) -> list[Any]:
        """The inputs, so that they broadcast as one example's do to a result of `rank` axes."""
        rank = max(map(len, self.shapes)) if rank is None else rank
        return [
            x.reshape((self.size, *(1,) * (rank - len(shape)), *shape))
            if is_mapped and len(shape) < rank
            else x
            for x, is_mapped, shape in zip(self.inputs, self.mapped, self.shapes, strict=True)
        ]

    def spread(self) -> list[Any]:
        """The inputs, each with an axis of examples, if only a broadcast one."""
        pairs = zip(self.inputs, self.mapped, strict=True)
        return [x if is_mapped else x.expand((self.size, *x.shape)) for x, is_mapped in pairs]

    def unfold(self, results: Results, axis: int = 0) -> list[Any]:
        """The reverse of `fold`."""
        parts = (x.unflatten(axis, (self.size, x.shape[axis] // self.size)) for x in results)
        return [x.movedim(axis, 0) if axis else x for x in parts]


def fold(x: Any, axis: int = 0) -> Any:
    """Merges the examples into an axis of their own, as its slower part."""
    return (x.movedim(0, axis) if axis else x).flatten(axis, axis + 1)


def on_last_axes(op: Op, b: Batch) -> Results:
    """For an op that leaves any leading axes as they are."""
    return b.apply(op, *b.spread())


def on_later_axes(op: Any, b: Batch) -> Results:
    """For an op that does so once its option `axis` or `axes` has moved along by one."""
    moved = {"axes": shifted(op.axes)} if hasattr(op, "axes") else {"axis": op.axis + 1}
    spread = Batch(b.size, b.spread(), [True] * len(b.inputs), b.apply, b.stack)
    return b.apply(replace(op, **moved), *spread.aligned())


def in_own_batch(op: Op, b: Batch) -> Results:
    """For an op all of whose inputs and outputs begin with one batch axis."""
    return b.unfold(b.apply(op, *map(fold, b.spread())))


def shifted(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)
