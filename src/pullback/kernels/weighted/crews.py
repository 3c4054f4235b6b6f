"""How a crew shares an item: its members locate different sites, and take different channels."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.common.mapping import Position, gpu_lanes, launch_map
from pullback.kernels.weighted.sites import Item
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, has_wide_access
from pullback.rounding import ceil_div, next_power_of_two

THREADS = 256
_SMALL_THREADS = 128
"""Of a workgroup, where shared memory is small."""
_SECTOR_BYTES = 32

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

    @property
    def block(self) -> int:
        return self.team * self.lanes * self.vectors

    def members(self, k: Builder) -> Value:
        return (k.thread % self.team).to(int32) if k.target.is_gpu else lang.iota(self.size)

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
        return x.buffer.load(
            start + channel, self.lanes, lang.all_of([mask, wanted]), aligned=is_gpu
        )

    def store(
        self, x: TensorRef, start: Value, vector: Vector, value: Value, wanted: Value | None = None
    ) -> None:
        channel, mask = vector
        is_gpu = lang.current_builder.get().target.is_gpu
        x.buffer.store(start + channel, value, lang.all_of([mask, wanted]), aligned=is_gpu)


def choose_crew(
    p: PlanBuilder, features: Sequence[Operand], sites: int, most_team: int, most_vectors: int
) -> Crew:
    """For an item with so many `sites`, and tensors that have their channels last and adjacent."""
    channels, dtype = features[0].shape[-1], features[0].dtype
    if p.target.is_gpu:
        lanes = gpu_lanes(p.target, dtype)
        while lanes > 1 and not has_wide_access(lanes, *features):
            lanes //= 2
        size = team = min(next_power_of_two(channels // lanes), most_team)
    else:
        full = p.target.lanes(widened(dtype))
        team, lanes, size = 1, *(min(next_power_of_two(n), full) for n in (channels, sites))
    blocks = ceil_div(channels, team * lanes * most_vectors)
    vectors = ceil_div(channels, team * lanes * blocks)
    return Crew(size, team, lanes, vectors, channels % (team * lanes * vectors) != 0, blocks == 1)


def with_adjacent_channels(p: PlanBuilder, x: Operand) -> Operand:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else p.packed(x)


def group_threads(p: PlanBuilder) -> int:
    return THREADS if p.target.large_shared_bytes else _SMALL_THREADS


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


def item_order(values: Operand) -> tuple[int, int, int, int]:
    """Samples, groups of heads, queries, and the heads of a group.

    Neighbouring queries of one head read the same rows, so they go together. But heads with few
    channels share sectors of the values, which must not be written in parts.
    """
    batch, queries, heads, channels = values.shape
    most = max(_SECTOR_BYTES // (channels * values.dtype.itemsize), 1)
    together = max(n for n in range(1, most + 1) if heads % n == 0)
    return batch, heads // together, queries, together


def item_at(coordinates: Sequence[Value], together: Term) -> Item:
    sample, group, query, head = coordinates
    return sample, query, group * together + head


def launch_crews(
    p: PlanBuilder,
    body: Callable[..., None],
    crew: Crew,
    values: Operand,
    *args: object,
    cost: int,
    name: str,
) -> None:
    """Runs `body(k, item, is_real, crew, *args)` for each item of `values`.

    A GPU's spare crews take the last item again, as they must reach every barrier.
    """
    order = item_order(values)
    if not p.target.is_gpu:
        shape = (*order[:2], order[2] * order[3])
        launch_map(p, _in_task, shape, order[3], body, crew, *args, lanes=1, cost=cost, name=name)
        return
    threads, sizes = group_threads(p), (scalars(order), Scalar(prod(order)))
    groups = ceil_div(prod(order) * crew.team, threads)
    p.launch(_in_teams, groups, *sizes, body, crew, *args, threads=threads, name=name)


def _in_task(
    k: Builder, at: Position, together: int, body: Callable[..., None], *args: object
) -> None:
    *outer, last = at.coordinates
    body(k, item_at((*outer, *divmod(last, together)), together), None, *args)


def _in_teams(
    k: Builder,
    order: Sequence[Value],
    total: Value,
    body: Callable[..., None],
    crew: Crew,
    *args: object,
) -> None:
    number = k.group * (k.threads // crew.team) + k.thread // crew.team
    item = item_at(lang.unravel(lang.minimum(number, total - 1), order), order[3])
    body(k, item, number < total, crew, *args)
