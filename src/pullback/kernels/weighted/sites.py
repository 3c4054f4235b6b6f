"""From the number of a site to its level, its taps, their rows in the table, and their weights."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, cast

from pullback import lang
from pullback.dtypes import int32, uint32, widened
from pullback.kernels.sampling.points import N, T
from pullback.kernels.sampling.taps import Footprint, Rule, locate
from pullback.lang import Builder, Value
from pullback.ops.movement import Cat
from pullback.ops.weighted import MOST_ROWS, PRIMES, Weighted
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

Item = Sequence[Value]
"""A sample, a query and a head. Where sites are located, a CPU's lanes may differ in the query."""


class Level(NamedTuple, Generic[N]):
    first_site: N
    first_row: N
    first_cell: N
    """A cell lies between pixels. With those on the border, an axis has one more than its size."""
    sizes: tuple[N, ...]


class Hash(NamedTuple, Generic[N]):
    last_row: N
    largest_dense: N
    """The side of the largest level whose pixels all have rows of their own."""


class Sites(NamedTuple, Generic[T, N]):
    """All that decides the taps and weights of each site."""

    rule: Rule
    is_unit: bool
    window: int
    levels: tuple[Level[N], ...]
    hash: Hash[N] | None
    per_item: N
    weights: T
    grid: T
    has_pairs: bool
    """Whether a GPU can load a point with one access."""
    directions: T | None
    """Laid end to end on the last axis."""
    order: int

    @property
    def rank(self) -> int:
        return len(self.levels[0].sizes)

    @property
    def taps(self) -> int:
        return 1 << self.rank


PlannedSites = Sites[Operand, Scalar]
KernelSites = Sites[TensorRef, Value]


def site_counts(op: Weighted) -> list[int]:
    """Of an item, in each level."""
    return [count * max(op.window // 2, 1) ** op.rank for count in op.counts]


def cell_counts(op: Weighted) -> list[int]:
    return [math.prod(size + 1 for size in shape) for shape in op.shapes]


def plan_sites(
    p: PlanBuilder, op: Weighted, weights: Operand, grid: Operand, *directions: Operand
) -> PlannedSites:
    number = functools.partial(Scalar, dtype=int32)
    amounts = site_counts(op), map(math.prod, op.shapes), cell_counts(op)
    firsts = zip(*(itertools.accumulate(x, initial=0) for x in amounts), strict=False)
    hash = None
    if op.hashed_rows:
        dense = [shape[0] for shape in op.shapes if math.prod(shape) <= op.hashed_rows]
        hash = Hash(number(op.hashed_rows - 1), number(max(dense, default=0)))
        firsts = zip(*[[0] * len(op.shapes)] * 3, strict=True)
    levels = tuple(
        Level(number(site), number(row), number(cell), tuple(map(number, shape)))
        for (site, row, cell), shape in zip(firsts, op.shapes, strict=False)
    )
    coordinates = "pixels" if op.coordinates == "unit" else op.coordinates
    rule = Rule(
        "linear", op.padding_mode, op.align_corners, coordinates, widened(grid.dtype), int32
    )
    joined = p.apply(Cat(4), *directions) if len(directions) > 1 else next(iter(directions), None)
    has_pairs = p.target.is_gpu and op.rank == 2 and grid.has_aligned_vectors(2)
    options = (op.coordinates == "unit", op.window, levels, hash, number(sum(site_counts(op))))
    return Sites(rule, *options, weights, grid, has_pairs, joined, len(directions))


def level_at(k: Builder, sites: KernelSites, number: Value) -> Level[Value]:
    *firsts, sizes = zip(*sites.levels, strict=True)
    axes = [*zip(*sizes, strict=True)]
    if sites.hash is not None:  # Its levels are cubes.
        axes = axes[:1] * len(axes)
    site, row, cell, *chosen = (k.choose(number, column) for column in (*firsts, *axes))
    return Level(site, row, cell, tuple(chosen))


def level_number(firsts: Sequence[Value], index: Value) -> Value:
    """Of the last level that starts at or before `index`."""
    return sum(((index >= first).to(int32) for first in firsts[1:]), lang.constant(0, int32))


def offsets(x: TensorRef, item: Item, slot: Value, component: int = 0) -> tuple[Value, Value]:
    """Where a tensor of weights or points has the item's elements at `slot`: a base, and steps."""
    sample, query, head = item
    base = x.offset((sample, 0, head, 0, component))
    return base, slot.to(base.dtype) * x.strides[3] + query * x.strides[1]


@dataclass(frozen=True)
class Site:
    """One site, or on a CPU one for each lane. Lists have an entry for each tap."""

    sites: KernelSites
    item: Item
    level: Level[Value]
    footprint: Footprint
    slots: Sequence[Value]
    """Its places on the last axis of the weights: one for a point, or one for each tap."""
    exists: Value

    @property
    def is_placed(self) -> Value:
        return self.exists & ~self.footprint.lost

    def rows(self) -> list[Value]:
        """Of the table, or -1 where a tap counts for nothing."""
        pairs = zip(self.footprint.meets(), self._rows(), strict=True)
        return [lang.where(meets & self.is_placed, row, -1) for meets, row in pairs]

    def _rows(self) -> list[Value]:
        sizes, hash = self.level.sizes, self.sites.hash
        if hash is None:
            return [self.level.first_row + row for row in self.footprint.offsets(pitches(sizes))]
        is_dense, steps = sizes[0] <= hash.largest_dense, []
        primes = PRIMES[: len(sizes)][::-1]
        for axis, pitch, prime in zip(self.footprint.axes, pitches(sizes), primes, strict=True):
            factor = lang.where(is_dense, pitch.to(uint32), prime)
            steps.append([pixel.to(uint32) * factor for pixel, _ in axis.taps()])
        return [
            lang.where(is_dense, sum(tap), functools.reduce(operator.xor, tap)).to(int32)
            & hash.last_row
            for tap in itertools.product(*steps)
        ]

    def cell(self) -> Value:
        """Its number among those of all levels, or -1 if no tap counts."""
        axes = self.footprint.axes
        steps = zip(axes, pitches([size + 1 for size in self.level.sizes]), strict=True)
        cell = sum(((axis.first + 1) * pitch for axis, pitch in steps), self.level.first_cell)
        return lang.where(lang.all_of([self.is_placed, *(x.touches for x in axes)]), cell, -1)

    def given_weights(self) -> list[Value]:
        x = self.sites.weights
        return [x.buffer.gather(*offsets(x, self.item, slot)) for slot in self.slots]

    def weighted_footprint(self) -> Footprint:
        (weight,) = self.given_weights()
        derivative = {orders: weight * c for orders, c in self.footprint.derivative.items()}
        return replace(self.footprint, derivative=derivative)

    def weights(self) -> list[Value]:
        """They are NaN for a point with no position, whose rows are all -1."""
        found = self.given_weights() if self.sites.window else self.weighted_footprint().weights()
        return [lang.where(self.footprint.lost, math.nan, weight) for weight in found]


def pitches(sizes: Sequence[Value]) -> list[Value]:
    """The strides of a dense array."""
    one = lang.constant(1, int32)
    return [*itertools.accumulate(sizes[:0:-1], operator.mul, initial=one)][::-1]


def locate_site(
    k: Builder, sites: KernelSites, item: Item, number: Value, level: Level[Value] | None = None
) -> Site:
    """Site `number` of an item, in `level` if that is known. Past the end, it reads the last."""
    (sample, query, head), queries = item, sites.grid.shape[1]
    exists = (number < sites.per_item) & (query < queries)
    item = sample, lang.minimum(query, queries - 1), head
    number = lang.minimum(number, sites.per_item - 1)
    if level is None and sites.hash is not None:
        level = level_at(k, sites, item[2].to(int32))
    elif level is None:
        level = level_at(k, sites, level_number([x.first_site for x in sites.levels], number))
    if sites.window:
        footprint, slots = _in_window(k, sites, item, number, level)
        return Site(sites, item, level, footprint, slots, exists)
    point = _load_point(sites, item, number)
    if sites.is_unit:
        footprint = _locate_unit(k, sites.rule, point, level.sizes)
    else:
        origin = [lang.constant(0, int32)] * sites.rank
        footprint = locate(k, sites.rule, point, origin, level.sizes)
    for first in range(0, sites.order * sites.rank, sites.rank):
        x = cast(TensorRef, sites.directions)
        footprint = footprint.along(_components(x, item, number, range(first, first + sites.rank)))
    return Site(sites, item, level, footprint, [number], exists)


def _components(x: TensorRef, item: Item, point: Value, which: range) -> list[Value]:
    """In the order of the axes."""
    return [x.buffer.gather(*offsets(x, item, point, c)) for c in reversed(which)]


def _load_point(sites: KernelSites, item: Item, point: Value) -> list[Value]:
    if sites.has_pairs:
        return lang.lanes_of(sites.grid.load((*item, point), 2, aligned=True))[::-1]
    return _components(sites.grid, item, point, range(sites.rank))


def _whole(position: Value) -> Value:
    return lang.floor(lang.where(lang.isnan(position), 0.0, position))


def _locate_unit(
    k: Builder, rule: Rule, point: Sequence[Value], sizes: Sequence[Value]
) -> Footprint:
    """Whole pixels are taken out of the product before it rounds, so fine levels lose no bits."""
    scales = [(size - int(rule.align_corners)).to(rule.dtype) for size in sizes]
    shift, origin, rest = 0.0 if rule.align_corners else -0.5, [], []
    for x, scale in zip(point, scales, strict=True):
        near = lang.clamp(x, -1.0, 2.0)
        origin.append(whole := _whole(lang.fma(near, scale, shift)))
        rest.append(lang.fma(near, scale, shift - whole))
    footprint = locate(k, rule, rest, origin, sizes)
    axes = (replace(a, slope=a.slope * s) for a, s in zip(footprint.axes, scales, strict=True))
    return replace(footprint, axes=tuple(axes))


def _in_window(
    k: Builder, sites: KernelSites, item: Item, number: Value, level: Level[Value]
) -> tuple[Footprint, list[Value]]:
    """A window is cut into sites, with x fastest, so that neighbours read neighbouring rows."""
    width, rank = sites.window, sites.rank
    point, *places = lang.unravel(number, (0, *[width // 2] * rank))
    centre, origin = _load_point(sites, item, point), []
    for x, place in zip(centre, places, strict=True):
        whole = _whole(lang.clamp(x, -MOST_ROWS, MOST_ROWS)).to(int32)
        origin.append(whole + 2 * place - (width // 2 - 1))
    rest = [lang.where(lang.isnan(x), x, 0.0) for x in centre]
    slots = []
    for tap in itertools.product(range(2), repeat=rank):
        steps = [(2 * places[a] + tap[a]) * width**a for a in range(rank)]
        slots.append(sum(steps, point * width**rank))
    return locate(k, sites.rule, rest, origin, level.sizes), slots
