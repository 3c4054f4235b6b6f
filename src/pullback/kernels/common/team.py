"""Threads of a GPU workgroup that work on one row, and trade values in a butterfly."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pullback.dtypes import DType
from pullback.lang import Buffer, Builder, Term, Value

_LOADS_IN_FLIGHT = 4
_T = TypeVar("_T")


def in_flight(
    k: Builder, first: Term, end: Value, load: Callable[[Value, Value], _T]
) -> Iterator[_T]:
    """Loops over a thread's share of a range, and gives `load(number, exists)` for each.

    It starts several loads before it gives the first.
    """
    for start in k.range(first + k.thread, end, _LOADS_IN_FLIGHT * k.threads):
        numbers = [start + step * k.threads for step in range(_LOADS_IN_FLIGHT)]
        yield from [load(number, number < end) for number in numbers]


class Team:
    """`size` threads, a power of two. They are neighbours, or if `spread` as far apart as can be.

    On a CPU a team is one thread. All threads of a workgroup must make the same trades.
    """

    def __init__(self, k: Builder, size: int, spread: bool = False) -> None:
        self._k, self.size = k, size
        self.count = k.threads // size
        """Of the teams in a workgroup."""
        self._spacing = self.count if spread else 1
        slow, fast = divmod(k.thread, self.count if spread else size)
        self.number, self.member = (fast, slow) if spread else (slow, fast)
        self._arrays: dict[tuple[int, int, DType], Buffer] = {}
        self._trades = 0

    def distances(self) -> Iterator[int]:
        """1, 2, 4 and so on, which join ever larger halves until the team is whole."""
        return (1 << level for level in range(self.size.bit_length() - 1))

    def trade(self, values: Sequence[Value], distance: int) -> list[Value]:
        """The scalars of the member whose number differs from this one's in the bit `distance`."""
        k, apart = self._k, distance * self._spacing
        if apart < k.target.subgroup_size:
            return [k.subgroup_read(value, k.thread ^ apart) for value in values]
        # Two sets of arrays take turns, so that one barrier serves a trade.
        self._trades += 1
        arrays = [self._array(number, value.dtype) for number, value in enumerate(values)]
        for array, value in zip(arrays, values, strict=True):
            array[k.thread] = value
        k.barrier()
        return [array[k.thread ^ apart] for array in arrays]

    def total(self, values: Sequence[Value]) -> list[Value]:
        """The sum of each scalar over the team, with the same bits in all its members."""
        for distance in self.distances():
            values = [a + b for a, b in zip(values, self.trade(values, distance), strict=True)]
        return list(values)

    def end_round(self) -> None:
        """Ends the body of a loop that trades, whose next round starts on the same arrays."""
        if self._trades % 2:
            self._k.barrier()

    def _array(self, number: int, dtype: DType) -> Buffer:
        key = (self._trades % 2, number, dtype)
        if key not in self._arrays:
            self._arrays[key] = self._k.shared(dtype, self._k.threads)
        return self._arrays[key]
