"""What gathers and scatters share: how an index lies beside its tensor, and which are bad."""

from collections.abc import Iterator
from contextlib import contextmanager

from pullback.graph import Shape
from pullback.lang import Builder, Value
from pullback.planning.operand import Operand


def spread(index: Operand, axis: int, shape: Shape) -> Operand:
    """The index with a position for each element of `shape`: one row of them is broadcast."""
    if index.rank == len(shape):
        return index
    return index.with_axes([(n, index.strides[0] * (a == axis)) for a, n in enumerate(shape)])


def named_part(x: Operand, axis: int, shape: Shape) -> Operand:
    """The lines of `x` along `axis` that an index of `shape` reaches."""
    axes = enumerate(zip(shape, x.axes(), strict=True))
    return x.with_axes([own if a == axis else (size, own[1]) for a, (size, own) in axes])


def is_good(position: Value, size: Value) -> Value:
    """Test this before narrowing a position, or 2**32 would pass for 0."""
    return (position >= 0) & (position < size)


@contextmanager
def when_good(k: Builder, position: Value, size: Value, caller: str | None) -> Iterator[None]:
    """A branch for one good position. A bad one is the fault of `caller`, if there is one."""
    with k.when(is_good(position, size)):
        yield
    if caller is not None:
        with k.otherwise():
            k.fault(caller)
