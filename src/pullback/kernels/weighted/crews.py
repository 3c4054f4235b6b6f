"""How a crew shares an item: its members locate different sites, and take different channels."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pullback import lang
from pullback.backends.array import CACHE_LINE
from pullback.dtypes import DType, int32, widened
from pullback.kernels.common.mapping import GROUP_THREADS, Position, gpu_lanes, launch_map
from pullback.kernels.pointwise.movement import fresh_copy
from pullback.kernels.weighted.sites import Item, KernelSites, Level, locate_site
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

_SMALL_THREADS = 128
"""Of a workgroup, where shared memory is small."""
_SECTOR_BYTES = 32
_AHEAD = 8
"""Queries."""

Vector = tuple[Value, Value | None]
"""The first channel of a vector, and the mask of its lanes."""


class Crew(NamedTuple):
    """Channels are taken in blocks. In a block, each of `team` threads has `vectors` vectors."""

    size: int
    """Sites that it locates at once."""
    team: int
    lanes: int = 1
    vectors: int = 1
    is_ragged: bool = False
    """Whether the last block is cut short."""
    is_one_block: bool = True
    queries: int = 1
    """Among which a CPU's lanes are divided, where one has too few sites to fill them."""

    @property
    def block(self) -> int:
        return self.team * self.lanes * self.vectors

    @property
    def each(self) -> int:
        """Sites of one query that it locates at once."""
        return self.size // self.queries

    def members(self, k: Builder) -> Value:
        """The number of each member among those of its query."""
        if k.target.is_gpu:
            return (k.thread % self.team).to(int32)
        return lang.pack([lang.constant(lane % self.each, int32) for lane in range(self.size)])

    def spread(self, item: Item) -> Item:
        """The item of each member, given that of the first."""
        steps = [lang.constant(lane // self.each, item[1].dtype) for lane in range(self.size)]
        return item if self.queries == 1 else (item[0], item[1] + lang.pack(steps), item[2])

    def blocks(self, k: Builder, channels: Value) -> Iterator[list[Vector]]:
        for first in [0] if self.is_one_block else k.range(0, channels, self.block):
            yield self.vectors_from(k, first, channels)

    def vectors_from(self, k: Builder, first: Term, channels: Value) -> list[Vector]:
        member = k.thread % self.team if self.team > 1 else lang.constant(0, k.index)
        starts = [first + (n * self.team + member) * self.lanes for n in range(self.vectors)]
        if not self.is_ragged:
            return [(start, None) for start in starts]
        if k.target.is_gpu:  # Its vectors divide the channels.
            return [(start, start < channels) for start in starts]
        return [(start, lang.first_lanes(self.lanes, channels - start)) for start in starts]

    def load(
        self, x: TensorRef, start: Value, vector: Vector, wanted: Value | None = None
    ) -> Value:
        """A vector of the row of channels at `start`, or zeros unless `wanted`."""
        channel, mask = vector
        is_gpu = lang.current_builder.get().target.is_gpu
        offset = start + channel * x.strides[-1]
        return x.load_at(offset, self.lanes, lang.all_of([mask, wanted]), aligned=is_gpu)

    def store(
        self, x: TensorRef, start: Value, vector: Vector, value: Value, wanted: Value | None = None
    ) -> None:
        channel, mask = vector
        is_gpu = lang.current_builder.get().target.is_gpu
        offset = start + channel * x.strides[-1]
        x.store_at(offset, value, lang.all_of([mask, wanted]), aligned=is_gpu)


def choose_crew(
    p: PlanBuilder,
    features: Operand,
    sites: int,
    most_team: int,
    most_vectors: int,
    least_team: int = 1,
) -> Crew:
    """For an item with so many `sites`, and tensors like `features`."""
    channels = features.shape[-1]
    if p.target.is_gpu:
        lanes, queries = vector_lanes(p, features), 1
        size = team = min(max(next_power_of_two(channels // lanes), least_team), most_team)
    else:
        team, size = 1, p.target.lanes(widened(features.dtype))
        lanes = min(next_power_of_two(channels), size)
        queries = max(size // next_power_of_two(sites), 1)
    blocks = ceil_div(channels, team * lanes * most_vectors)
    vectors = ceil_div(channels, team * lanes * blocks)
    is_ragged = channels % (team * lanes * vectors) != 0
    return Crew(size, team, lanes, vectors, is_ragged, blocks == 1, queries)


def vector_lanes(p: PlanBuilder, x: Operand) -> int:
    """On a GPU. They decide the order of sums, so they must not follow an address."""
    return math.gcd(gpu_lanes(p.target, x.dtype), x.shape[-1])


def is_planar(x: Operand) -> bool:
    """Whether a table or values have each of several channels in a plane of its own."""
    return x.strides[1] == 1 and min(x.shape[1], x.shape[-1], x.strides[-1]) > 1


def in_vectors(p: PlanBuilder, x: Operand) -> Operand:
    """`x` with adjacent channels, which on a GPU are also aligned."""
    is_ready = x.has_aligned_vectors(vector_lanes(p, x)) if p.target.is_gpu else x.strides[-1] == 1
    return x if is_ready or x.shape[-1] == 1 else fresh_copy(p, x)


def group_threads(p: PlanBuilder) -> int:
    return GROUP_THREADS if p.target.large_shared_bytes else _SMALL_THREADS


class Board:
    """Lists of scalars, one from each member, which the whole crew can read.

    All threads of a workgroup must post at once.
    """

    def __init__(self, k: Builder, crew: Crew, *lists: Sequence[Value]) -> None:
        self._k, self._crew, self._lists = k, crew, lists
        self._arrays: list[lang.Buffer] = []
        if crew.size == 1:
            return
        if not k.target.is_gpu:
            for values in lists:
                self._arrays.append(array := k.local(values[0].dtype, len(values) * crew.size))
                for at, value in enumerate(values):
                    array.store(at * crew.size, value.splat(crew.size))
            return
        # A gap after each team keeps the teams of a subgroup on different banks.
        self._first = k.thread // crew.team * (crew.team + 1)
        k.barrier()
        for values in lists:
            places = k.threads // crew.team * (crew.team + 1)
            self._arrays.append(array := k.shared(values[0].dtype, places * len(values)))
            own = self._first + k.thread % crew.team
            array.store(own * len(values), lang.pack(values), aligned=True)
        k.barrier()

    def read(self, member: Term, part: Term = 0, parts: int = 1) -> Sequence[Sequence[Value]]:
        """That member's lists. A GPU's team may ask for one of a few equal `parts` of each."""
        if not self._arrays:
            return self._lists
        pairs = [
            (x, len(posted) // parts) for x, posted in zip(self._arrays, self._lists, strict=True)
        ]
        if not self._k.target.is_gpu:
            return [[x[at * self._crew.size + member] for at in range(n)] for x, n in pairs]
        place = (self._first + member) * parts + part
        return [lang.lanes_of(x.load(place * n, n, aligned=True)) for x, n in pairs]


Posted = Iterator[Sequence[Sequence[Value]]]
"""A loop over some sites, which gives the rows and the weights of each."""


def walk_sites(
    k: Builder,
    crew: Crew,
    sites: KernelSites,
    item: Item,
    span: tuple[Term, Value],
    level: Level[Value] | None = None,
    dtype: DType | None = None,
) -> Iterator[tuple[Item, Posted]]:
    """Each of a crew's items from `item` on, with its sites in a `span` of their numbers."""
    start, end = span

    def post(first: Term) -> Board:
        site = locate_site(k, sites, crew.spread(item), first + crew.members(k), level)
        return Board(k, crew, site.rows(), [x.to(dtype or x.dtype) for x in site.weights()])

    def read(board: Board, first_member: Term, count: Value) -> Posted:
        for member in k.range(lang.minimum(count, crew.each), unroll=1 + k.target.is_gpu):
            yield board.read(first_member + member)

    def rounds() -> Posted:
        for first in k.range(start, end, crew.size):
            yield from read(post(first), 0, end - first)

    if crew.queries == 1:
        yield item, rounds()
        return
    (sample, query, head), board = item, post(start)
    for step in k.range(lang.minimum(sites.grid.shape[1] - query, crew.queries)):
        yield (sample, query + step, head), read(board, step * crew.each, end - start)


def prefetch(k: Builder, crew: Crew, item: Item, *tensors: TensorRef) -> None:
    """Asks for what later items have here, in rows too far apart for a CPU to foresee."""
    sample, query, head = item
    for x in tensors if not k.target.is_gpu else ():
        for step in k.repeat(crew.queries):
            start = x.offset((sample, query + step + max(crew.queries, _AHEAD), head))
            for line in range(2):
                x.buffer.prefetch(start + line * CACHE_LINE // x.dtype.itemsize)


def launch_crews(
    p: PlanBuilder,
    body: Callable[..., None],
    crew: Crew,
    values: Operand,
    *args: object,
    cost: int,
    name: str,
) -> None:
    """Runs `body(k, item, is_real, crew, *args)` for the first item of each crew, out of `values`.

    Neighbouring queries of one head read the same rows, so they go together. A GPU's spare crews
    take an item again, as they must reach every barrier.
    """
    batch, queries, heads, channels = values.shape
    if not p.target.is_gpu:
        shape, cost = (batch * heads * ceil_div(queries, crew.queries),), cost * crew.queries
        work = scalars((batch, heads, ceil_div(queries, crew.queries)))
        launch_map(p, _in_task, shape, work, body, crew, *args, lanes=1, cost=cost, name=name)
        return
    # Heads with few channels go together too, so that no sector is written in parts.
    most = max(_SECTOR_BYTES // (channels * values.dtype.itemsize), 1)
    together = max(n for n in range(1, most + 1) if heads % n == 0)
    work, threads = scalars((batch, heads // together, queries, together)), group_threads(p)
    groups = ceil_div(batch * queries * heads * crew.team, threads)
    p.launch(_in_teams, groups, work, body, crew, *args, threads=threads, name=name)


def _in_task(
    k: Builder,
    at: Position,
    work: Sequence[Value],
    body: Callable[..., None],
    crew: Crew,
    *args: object,
) -> None:
    sample, head, number = lang.unravel(at.coordinates[0], work)
    body(k, (sample, number * crew.queries, head), None, crew, *args)


def _in_teams(
    k: Builder, work: Sequence[Value], body: Callable[..., None], crew: Crew, *args: object
) -> None:
    number = k.group * (k.threads // crew.team) + k.thread // crew.team
    sample, group, query, head = lang.unravel(number, work)
    item = lang.minimum(sample, work[0] - 1), query, group * work[3] + head
    body(k, item, sample < work[0], crew, *args)
