"""CUDA graphs for plans of several launches, which would otherwise keep the host busy.

A graph holds addresses. PyTorch's allocator hands out the same ones in step after step, so a plan
keeps a graph for each set of addresses that recurs. The kernels are the same either way.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pullback.backends import Call, Device

FEWEST_LAUNCHES = 2

_SIGHTINGS = 3
"""A graph takes as long to make as dozens of launches, so addresses must first come this often."""
_MOST_GRAPHS = 64
_MOST_MISSES = 2048
"""After this many, the graphs are presumed stale. It also bounds their cost if they never pay."""


class Replays:
    def __init__(self, device: Device, calls: Sequence[Call], flags: Sequence[Any]) -> None:
        """`flags` holds the device's flag, if a kernel takes it."""
        self._device, self._calls, self._flags = device, calls, flags
        self._forget()

    def _forget(self) -> None:
        self.graphs: dict[tuple[int, ...], Callable[[int], None]] = {}
        """For a set of addresses, the function that launches it on a stream."""
        self._sightings: dict[tuple[int, ...], int] = {}
        self._misses = 0

    def note_miss(self, addresses: tuple[int, ...], arrays: Any) -> None:
        self._misses += 1
        if self._misses > _MOST_MISSES:
            self._forget()
        count = self._sightings[addresses] = self._sightings.get(addresses, 0) + 1
        if count >= _SIGHTINGS and len(self.graphs) < _MOST_GRAPHS:
            graph: Any = self._device.record(self._calls)
            self.graphs[addresses] = graph.fixed_to([*arrays, *self._flags])
