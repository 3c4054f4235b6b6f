"""The tiles of a product on tensor cores, and the rule that chooses among them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from pullback.dtypes import float32
from pullback.kernels.matmul.tensor_cores.walks import CHUNK_BYTES, Product
from pullback.lang import Target, warp, warpgroup
from pullback.rounding import ceil_div

LINE_BYTES = 128
"""Of the depth, in each step."""


class Tile(NamedTuple):
    """A workgroup's share of the result, and how it works through the depth."""

    rows: int
    columns: int
    teams: tuple[int, int]
    """The warps or warpgroups, down and across."""
    by_warpgroups: bool
    stages: int
    resident: int
    """Workgroups on a multiprocessor at once."""
    lag: int = 0
    """Steps whose products may still be running when the next one starts."""
    in_thirds: bool = False
    """Whether it is for strict float32."""

    @property
    def ahead(self) -> int:
        """Steps whose copies are under way while one is multiplied."""
        return self.stages - 1 - self.lag

    @property
    def team_threads(self) -> int:
        return warpgroup.THREADS if self.by_warpgroups else warp.THREADS

    @property
    def threads(self) -> int:
        return prod(self.teams) * self.team_threads

    @property
    def team_rows(self) -> int:
        return self.rows // self.teams[0]

    @property
    def team_columns(self) -> int:
        return self.columns // self.teams[1]


class Cost(NamedTuple):
    """Of one workgroup, in microseconds of a full multiprocessor."""

    step: float
    ends: float
    """Filling the pipeline and storing the results."""
    alone: float
    """How many workgroups' time one takes, if there are no others to hide its waiting."""


# Fitted by tools/tune_tiles.py on an H100, and the last three on an H200. Other GPUs have only the
# tiles of warps to rank.
COSTS = {
    Tile(128, 256, (2, 1), True, 4, 1, lag=1): Cost(0.767, 2.641, 1),
    Tile(128, 192, (2, 1), True, 4, 1, lag=1): Cost(0.607, 2.316, 1),
    Tile(128, 128, (2, 1), True, 3, 2): Cost(0.432, 1.293, 1.254),
    Tile(64, 192, (1, 1), True, 3, 2): Cost(0.406, 0.961, 1.334),
    Tile(64, 128, (1, 1), True, 3, 3): Cost(0.291, 0.701, 1.544),
    Tile(64, 128, (1, 1), True, 2, 4): Cost(0.302, 0.548, 2.752),
    Tile(128, 64, (1, 1), True, 3, 3): Cost(0.305, 0.701, 1.544),
    Tile(64, 64, (1, 1), True, 4, 3): Cost(0.177, 0.452, 1.661),
    Tile(128, 128, (2, 2), False, 3, 2): Cost(0.841, 0.813, 1.181),
    Tile(64, 192, (1, 4), False, 3, 2): Cost(0.718, 0.669, 1.248),
    Tile(64, 64, (2, 2), False, 3, 4): Cost(0.324, 0.118, 1.238),
    Tile(128, 128, (2, 1), True, 4, 1, in_thirds=True): Cost(1.15, 2.563, 1),
    Tile(128, 96, (2, 1), True, 4, 1, in_thirds=True): Cost(0.98, 2.257, 1),
    Tile(128, 64, (2, 1), True, 3, 2, in_thirds=True): Cost(0.847, 1.217, 1.274),
}
_BYTES_PER_MICROSECOND = 2.7e6
"""Of an H100's memory."""
_SPLIT_MICROSECONDS = 2.5
"""Of the launch that adds up splits, besides its reading."""
_LEAST_STEPS = 2
"""In a split."""


class Choice(NamedTuple):
    tile: Tile
    is_transposed: bool
    splits: int


class Problem(NamedTuple):
    """What the time of a product depends on, besides the choice."""

    sizes: Sequence[tuple[int, int, int, int]]
    """The batch, rows, columns and steps of each phase."""
    nbytes: int
    multiprocessors: int

    @classmethod
    def of(cls, target: Target, product: Product) -> "Problem":
        line = LINE_BYTES // product.a.data.dtype.itemsize
        sizes = [(n, y, x, ceil_div(depth, line)) for n, y, x, depth in product.sizes()]
        nbytes = product.a.nbytes + product.b.nbytes + product.out.nbytes
        return cls(sizes, nbytes, target.multiprocessors)

    def tiles(self, tile: Tile, is_transposed: bool) -> list[int]:
        """In each phase."""
        height, width = (tile.columns, tile.rows) if is_transposed else (tile.rows, tile.columns)
        return [n * ceil_div(y, height) * ceil_div(x, width) for n, y, x, _ in self.sizes]

    def microseconds(self, choice: Choice, cost: Cost) -> float:
        """An estimate: the time of the busiest multiprocessor, blended with that of memory."""
        tile, is_transposed, splits = choice
        tiles = self.tiles(tile, is_transposed)
        steps = sum(n * ceil_div(x[3], splits) for n, x in zip(tiles, self.sizes, strict=True))
        turns = ceil_div(sum(tiles) * splits, self.multiprocessors)
        last = turns % tile.resident
        each = cost.ends + cost.step * steps / sum(tiles)
        busy = each * (turns - last + (last and max(last, cost.alone)))
        time: float = (busy**3 + (self.nbytes / _BYTES_PER_MICROSECOND) ** 3) ** (1 / 3)
        if splits > 1:
            partial_bytes = 4 * splits * prod(self.sizes[0][:3])
            time += _SPLIT_MICROSECONDS + partial_bytes / _BYTES_PER_MICROSECOND
        return time


def choose(target: Target, product: Product, room: int) -> Choice:
    problem = Problem.of(target, product)
    return min(choices(target, product, room), key=lambda x: problem.microseconds(x, COSTS[x.tile]))


def choices(target: Target, product: Product, room: int) -> Iterator[Choice]:
    """Each tile that fits, either way round, with the splits that fill whole turns of the GPU."""
    problem, most = Problem.of(target, product), _most_splits(product, room)
    for tile in COSTS:
        if _fits(target, tile, product):
            has_one_way = tile.rows == tile.columns or product.is_rounded
            for is_transposed in (False,) if has_one_way else (False, True):
                tiles = sum(problem.tiles(tile, is_transposed))
                turns = (0, *range(1, tile.resident + 1), 2 * tile.resident)
                wanted = (turn * target.multiprocessors // tiles for turn in turns)
                for splits in dict.fromkeys(max(min(splits, most), 1) for splits in wanted):
                    yield Choice(tile, is_transposed, splits)


def has_full_runs(product: Product) -> bool:
    """Shorter runs take more copies, whose addresses need more registers."""
    return product.a.run_bytes == product.b.run_bytes == CHUNK_BYTES


def _fits(target: Target, tile: Tile, product: Product) -> bool:
    if tile.in_thirds or product.is_strict:
        return tile.in_thirds and product.is_strict
    if max(tile.rows, tile.columns) > 128 and not has_full_runs(product):
        return False
    if tile.rows > tile.columns and not product.is_rounded:  # It can turn a wide tile instead.
        return False
    is_half = product.a.data.dtype is not float32
    suits_warpgroups = is_half or (product.is_rounded and product.b.runs.across)
    return tile.by_warpgroups == (target.has_warpgroups and suits_warpgroups)


def _most_splits(product: Product, room: int) -> int:
    """Partial sums lie as the result does, so it must have no gaps."""
    (batch, rows, columns, depth), *others = product.sizes()
    out = product.out.data
    if others or batch * rows * columns != out.size:
        return 1
    steps = depth * product.a.data.dtype.itemsize // LINE_BYTES
    return int(min((room - 1) // (4 * out.size), steps // _LEAST_STEPS))
