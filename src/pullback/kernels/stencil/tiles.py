"""How much a workgroup or a CPU task takes. That never follows an image's size."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from pullback.dtypes import DType, widened
from pullback.graph import Shape
from pullback.lang import Target
from pullback.ops.stencil import MOST_FILTERS, Filter, joint_window
from pullback.rounding import ceil_div, round_up

_MOST_TAPS, _MOST_SLIDING_TAPS = 33, 17
"""Along an axis. In a volume, the halo of a longer window outweighs the passes that are saved."""
_MOST_DENSE_TAPS = {"volume": 27, "cpu": 49, "gpu": 121}
"""With more, arithmetic is what counts, and the kernels of convolutions are better at that."""
_MOST_PENDING = 64
"""Registers that a GPU thread may spend on sums that wait for later planes."""
_CPU_BYTES = 256 << 10
"""Of a task's stack."""


class Tile(NamedTuple):
    threads: int
    rows: int
    columns: int
    down: int
    """Rows that are filtered together along y."""
    along: int
    """Vectors that are filtered together along x."""
    resident: int = 0
    """Workgroups that share a multiprocessor."""


class Room(NamedTuple):
    """The arrays in which a tile lies between its passes."""

    tile: Tile
    dtype: DType
    lanes: int
    taps: Shape
    is_dense: bool
    """Whether the pass along x has all the taps, and gives a plane for each along z."""
    fields: int

    @property
    def staged_rows(self) -> int:
        return round_up(self.tile.rows + self.is_dense * (self.taps[1] - 1), self.tile.down)

    @property
    def staged_pitch(self) -> int:
        return self._pitch(self.tile.columns + self.taps[2] - 1)

    @property
    def staged_size(self) -> int:
        return self.fields * self.staged_rows * self.staged_pitch

    @property
    def planes(self) -> int:
        return self.taps[0] if self.is_dense else 1

    @property
    def filtered_pitch(self) -> int:
        return self._pitch(self.tile.columns)

    @property
    def filtered_size(self) -> int:
        return self.fields * self.planes * self.tile.rows * self.filtered_pitch

    @property
    def pending(self) -> int:
        """The sums that each position of the tile carries from plane to plane."""
        return self.fields * (self.taps[0] - 1)

    def _pitch(self, columns: int) -> int:
        """An odd number of vectors, so that neighbouring rows lie in different banks."""
        return (ceil_div(columns, self.lanes) | 1) * self.lanes


def thread_grid(threads: int, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of work that a GPU's threads cover at once."""
    across = min(columns, threads)
    return min(threads // across, rows), across


def choose_room(target: Target, filters: Sequence[Filter], dtype: DType) -> Room | None:
    """With the best tile that fits, if there is one."""
    taps, count, is_dense = joint_window(filters)[1], len(filters), filters[0].is_dense
    if count > MOST_FILTERS or not _is_small(target, taps, is_dense):
        return None
    held, tiles = widened(dtype), _gpu_tiles if target.is_gpu else _cpu_tiles
    rooms = (
        Room(tile, held, target.lanes(held), taps, is_dense, count)
        for tile in tiles(len(filters[0].shape) - 2, taps, count, is_dense)
    )
    return next((room for room in rooms if _fits(target, room)), None)


def _is_small(target: Target, taps: Shape, is_dense: bool) -> bool:
    kind = "volume" if taps[0] > 1 else "gpu" if target.is_gpu else "cpu"
    is_short = max(taps) <= (_MOST_SLIDING_TAPS if taps[0] > 1 else _MOST_TAPS)
    return is_short and (not is_dense or prod(taps) <= _MOST_DENSE_TAPS[kind])


def _fits(target: Target, room: Room) -> bool:
    tile, itemsize = room.tile, room.dtype.itemsize
    held = room.staged_size + room.filtered_size
    if not target.is_gpu:
        return (held + room.pending * tile.rows * tile.columns) * itemsize <= _CPU_BYTES
    if held * itemsize > target.shared_bytes:
        return False
    rows, columns = thread_grid(tile.threads, tile.rows, tile.columns)
    cells = ceil_div(tile.rows, rows) * ceil_div(tile.columns, columns)
    return cells * room.pending * itemsize <= 4 * _MOST_PENDING


def _cpu_tiles(rank: int, taps: Shape, fields: int, is_dense: bool) -> Iterator[Tile]:
    rows = 8 if fields <= 2 else 4
    for columns in (256, 128, 64):
        yield Tile(1, 1, 8 * columns, 1, 2) if rank == 1 else Tile(1, rows, columns, rows, 2)


def _gpu_tiles(rank: int, taps: Shape, fields: int, is_dense: bool) -> Iterator[Tile]:
    """With its halo, a row of a line or a plane is no longer than its threads cover."""
    if rank == 1:
        yield from (Tile(128, 1, columns - 32, 1, 1) for columns in (1024, 512, 256))
    elif taps[0] == 1:
        if is_dense:
            yield Tile(128, 8, 96, 7 + taps[1], 2)  # A thread stages its whole column.
            yield Tile(128, 16, 32, 2, 1)
        else:
            yield Tile(128, 8, 96, 8, 2)
        yield Tile(64, 8, 32, 8, 1)
        yield Tile(64, 4, 32, 4, 1)
    else:
        if fields == 1:
            yield Tile(128, 16, 32, 8, 2, 3)
        yield Tile(256, 16, 32, 4, 1, 2)
        yield Tile(256, 8, 32, 2, 1, 2)
        yield Tile(128, 8, 16, 2, 1, 4)
