"""A convolution or its transpose on ordinary multiply-adds, for any GPU."""

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import Any

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL
from pullback.kernels.convolution.halo.boxes import (
    Box,
    Run,
    Staging,
    await_boxes,
    memory_order,
    moved,
    whole_or_at_edge,
)
from pullback.kernels.convolution.halo.layers import Stages, tile_layer
from pullback.kernels.convolution.halo.patches import MOST_UNROLLED, Patch, lane_for
from pullback.kernels.convolution.halo.pixels import MOST_PIXEL_TAPS, PIXEL_COLUMNS, pixel_width
from pullback.kernels.convolution.halo.planes import QUAD, odd_quads, pack_padded, read_quads
from pullback.kernels.convolution.halo.problem import (
    Problem,
    Stencil,
    has_channels_last,
    outer_taps,
)
from pullback.kernels.convolution.halo.tiles import (
    TILE_COST,
    Axis,
    Tile,
    is_cramped,
    shared_bytes,
    spatial_axes,
    unravel,
)
from pullback.lang import Builder, Target, Term, Value, warp
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share, round_up

_MOST_SUMS = 96
"""That a thread can keep in registers."""
_MOST_WEIGHTS = 81
"""That a thread holds at once."""
_WEIGHT_COST = 6
"""Of staging one."""
_IDLE_SHARE = 0.3
"""Of a busy thread's cost, for one that only holds its registers."""


def choose_patch(target: Target, c: Problem) -> Patch:
    """By rules that were timed on an H100."""
    rows, columns = c.stencils[-2:]
    _, outputs, inputs = c.channels
    taps, spread = rows.taps * columns.taps, rows.spread * columns.spread
    is_strided = rows.stride * columns.stride * spread > 1

    def patch(channels: int, height: int, length: int, *, threads: int, kibibytes: int) -> Patch:
        height = round_up(1 if c.is_flat else height, rows.spread)
        is_unrolled = taps * channels <= _MOST_WEIGHTS or rows.spread > 1
        room = shared_bytes(target, kibibytes) // 4
        return Patch(channels, height, length, is_unrolled, width, threads, room, resident=0)

    width = pixel_width(target, c, c.source) if taps <= MOST_PIXEL_TAPS * spread else 0
    if width:
        length = PIXEL_COLUMNS if columns.spread == 1 else 3 * columns.spread
        height = 2 if is_strided and spread == 1 else 4
        if taps > 25 or c.is_deep:
            return patch(1, height, length, threads=256, kibibytes=72)
        return patch(4 // c.out.dtype.itemsize, height, length, threads=128, kibibytes=40)
    channels = even_share(outputs, max(8 // spread, 4))
    if channels == 1 and taps > _MOST_WEIGHTS and rows.spread == 1:
        return patch(1, 1, 16 * columns.spread, threads=256, kibibytes=54)
    is_broad = c.is_deep or inputs > 1 or has_channels_last(c.source)
    height, length = 4 if channels <= 2 else 2, QUAD * columns.spread
    if channels == 1 and taps <= (9 if is_broad else 49):
        height = 8
    if is_cramped(target) or is_strided:
        height = max(height // 2, 2)
    if is_broad and not is_cramped(target):
        return patch(channels, height, length, threads=256, kibibytes=48)
    return patch(channels, height, length, threads=128, kibibytes=40 if taps > 25 else 24)


def try_correlate(p: PlanBuilder, c: Problem) -> bool:
    """Plans it, unless its halo is out of proportion."""
    patch, depth = choose_patch(p.target, c), min(c.channels[2], QUAD)
    rows, columns = c.stencils[-2:]
    size = patch.channels * patch.rows * patch.columns
    unrolled = size * columns.taps * (rows.taps if patch.is_unrolled else 1)
    if unrolled > MOST_UNROLLED * rows.spread * columns.spread or size > _MOST_SUMS:
        return False
    source = patch.staging(c.source, depth)
    c = patch.posed(c, source)
    groups, outputs, inputs = c.channels
    axes = [patch.group_axis(groups, source), Axis(outputs, patch.channels)]
    axes += spatial_axes(c, patch.rows, patch.columns)
    stages = _stages(c, patch, source, depth)
    if (tiling := tile_layer(p.target, c, axes, stages)) is None:
        return False
    form = (patch, c.stencils, inputs, tiling.tile, tiling.box, stages.store)
    arguments = (*form, c.source, c.weight, c.bias, c.out)
    p.launch(_correlate_halo, tiling.workgroups, *arguments, threads=patch.threads)
    return True


def _stages(c: Problem, patch: Patch, source: Staging, depth: int) -> Stages:
    work = patch.channels * patch.rows * patch.columns * c.taps * depth
    filter_size = _filter_size(c.stencils, depth)

    def weights(tile: Tile) -> int:
        return filter_size * prod(tile.extents[:2])

    def room(tile: Tile) -> int:
        return patch.room - weights(tile)

    def sweep_cost(tile: Tile) -> float:
        active = prod(tile.patches)
        busy: float = round_up(active, warp.THREADS) + _IDLE_SHARE * (patch.threads - active)
        return _WEIGHT_COST * weights(tile) + TILE_COST * patch.threads + busy * work

    if has_channels_last(c.out) and patch.channels > 1:
        store = Run.along(c.out, CHANNEL, patch.channels)
    else:
        store = Run.along(c.out, -1, gcd(patch.columns, QUAD))
    return Stages(patch.threads, source, depth, patch.threads, room, sweep_cost, store)


def _filter_size(stencils: Sequence[Stencil], depth: int) -> int:
    """Floats for the weights of one output channel. Each row of taps is padded to quads."""
    rows = depth * prod(axis.taps for axis in stencils[:-1])
    return odd_quads(rows * round_up(stencils[-1].taps, QUAD))


def _correlate_halo(
    k: Builder,
    patch: Patch,
    stencils: Sequence[Stencil],
    inputs: int,
    tile: Tile,
    box: Box,
    store: Run,
    x: TensorRef,
    weight: TensorRef,
    bias: TensorRef | None,
    out: TensorRef,
) -> None:
    """A workgroup stages its halo and its weights, four input channels at a time.

    Each thread then sweeps the taps over one patch. Threads follow the layout of the output, so
    that their stores run on; but wide patches lie down the rows, where they share no banks.
    """
    rank, depth = len(tile.counts), min(inputs, QUAD)
    k.keep_resident(patch.resident)
    sample, *number = tile.locate(k, out.shape[0])
    corner = [sample, *tile.corner(number)]
    order = memory_order(rank, store.channels_last)
    if patch.rows == 1 and patch.columns > 2 * QUAD and not patch.width:
        rows, columns = order.index(rank - 2), order.index(rank - 1)
        order[rows], order[columns] = order[columns], order[rows]
    own = tile.patch_corner(unravel(k.thread, tile.patches, order))
    is_active = k.thread < prod(tile.patches)

    sweep = _Sweep(k, patch, stencils, box, x.dtype, depth, tile, own)
    origin = list(map(Stencil.origin, stencils, corner[SPATIAL:]))
    for stage in k.repeat(ceil_div(inputs, depth)):
        if inputs > depth:
            k.barrier()
        sweep.halo.fill(k, x, [sample, corner[GROUP], stage * depth, *origin])
        sweep.stage_weights(weight, [corner[GROUP], corner[CHANNEL], stage * depth])
        await_boxes(k)
        with k.when(is_active):
            for channel in k.repeat(depth):
                sweep.add_channel(channel)
    with k.when(is_active):
        sweep.store(store, bias, out, moved(corner, own))


class _Sweep:
    """The sums of the patch that starts at `own` in its tile. The weights follow the halo."""

    def __init__(
        self,
        k: Builder,
        patch: Patch,
        stencils: Sequence[Stencil],
        box: Box,
        dtype: DType,
        depth: int,
        tile: Tile,
        own: Sequence[Any],
    ) -> None:
        self.k, self.patch, self.stencils, self.depth = k, patch, stencils, depth
        self.tile, self.own, self.shared = tile, own, k.shared(float32, patch.room)
        self.halo = patch.staged(k, self.shared, dtype, 0, box, depth)
        self.filter_size = _filter_size(stencils, depth)
        self.row_size = round_up(stencils[-1].taps, QUAD)
        self.sums = [
            [k.variable(0.0, float32, patch.columns) for _ in range(patch.rows)]
            for _ in range(patch.channels)
        ]

    def weights_at(self, group: Term, output: Any, row: Term) -> Any:
        number = output * self.tile.extents[0] + group
        return self.halo.box.size + number * self.filter_size + row * self.row_size

    def stage_weights(self, weight: TensorRef, corner: Sequence[Term]) -> None:
        """A thread copies a row of taps at a time."""
        k, width = self.k, self.stencils[-1].taps
        rows = [self.depth, *(axis.taps for axis in self.stencils[:-1])]
        counts = [*self.tile.extents[:2], *rows]
        # From the last thread down, since those are the likeliest to have none of the halo.
        for number in k.range(k.threads - 1 - k.thread, prod(counts), k.threads):
            at = unravel(number, counts, range(len(counts)))
            where = [*(a + b for a, b in zip(corner, at, strict=False)), *at[SPATIAL:]]
            exists = lang.all_of(weight.shape[i] > where[i] for i in range(SPATIAL))
            taps = weight.load([*where, 0], width, exists)
            start = self.weights_at(at[0], at[1], number % prod(rows))
            padded = pack_padded(lang.lanes_of(taps))
            for first in range(0, width, QUAD):
                quad = lang.shuffle(padded, padded, range(first, first + QUAD))
                self.shared.store(start + first, quad, aligned=True)

    def add_channel(self, channel: Term) -> None:
        *outer, rows, columns = self.stencils
        group, output, *position = self.own
        corner = rows.shift(position[-2]), columns.shift(position[-1])
        chunk = rows.taps if self.patch.is_unrolled else 1
        for number, coordinates in outer_taps(self.k, outer, position[:-2]):
            source = self.halo.index(group, channel, *coordinates, *corner)
            first_row = (channel * prod(axis.taps for axis in outer) + number) * rows.taps
            for tap in self.k.repeat(rows.taps // chunk):
                below = source + self.halo.box.pitches[-1] * (tap * rows.dilation)
                self.add_rows(below, self.weights_at(group, output, first_row + tap), chunk)

    def add_rows(self, source: Value, weights: Value, chunk: int) -> None:
        """Streams the rows of the halo past `chunk` rows of taps."""
        patch, (rows, columns) = self.patch, self.stencils[-2:]
        across = columns.meetings(patch.columns, columns.taps)
        pairs = sorted((tap, out, at) for at, met in across.items() for out, tap in met)
        sums = [[lang.lanes_of(row.value) for row in channel] for channel in self.sums]
        held: dict[tuple[int, int], dict[int, Value]] = {}
        for row, met in rows.meetings(patch.rows, chunk).items():
            values = self.halo.read(source, row, across)
            for (output, tap), m in ((pair, m) for pair in met for m in range(patch.channels)):
                if (m, tap) not in held:
                    start = weights + (
                        m * self.tile.extents[0] * self.filter_size + tap * self.row_size
                    )
                    held[m, tap] = read_quads(self.shared, start, range(columns.taps))
                line = sums[m][output]
                for column_tap, column, at in pairs:
                    factors = lane_for(m, values[at]), held[m, tap][column_tap]
                    line[column] = lang.fma(*factors, line[column])
        for variables, lines in zip(self.sums, sums, strict=True):
            for variable, line in zip(variables, lines, strict=True):
                variable.value = lang.pack(line)

    def store(self, run: Run, bias: TensorRef | None, out: TensorRef, at: Sequence[Term]) -> None:
        sums = [[row.value for row in channel] for channel in self.sums]
        if bias is not None:
            for m, lines in enumerate(sums):
                where = at[GROUP], at[CHANNEL] + m
                exists = (bias.shape[0] > where[0]) & (bias.shape[1] > where[1])
                shift = bias.load(where, mask=exists)
                sums[m] = [line + shift for line in lines]

        cases = whole_or_at_edge(self.k, out, at, self.tile.steps) if run.channels_last else [True]
        for at_edge in cases:
            for (m, row, column), values in self.runs(run, sums):
                start = moved(at, [0, m, *[0] * (len(at) - 5), row, column])
                run.store(out, start, lang.pack(values), at_edge=at_edge)

    def runs(
        self, run: Run, sums: list[list[Value]]
    ) -> Iterator[tuple[tuple[int, int, int], list[Value]]]:
        """The channel, row and column at which each run of the patch starts, and its values."""
        for row in range(self.patch.rows):
            if run.axis == CHANNEL:
                for column in range(self.patch.columns):
                    yield (0, row, column), [lines[row][column] for lines in sums]
                continue
            for m, lines in enumerate(sums):
                for first in range(0, self.patch.columns, run.lanes):
                    yield (m, row, first), lang.lanes_of(lines[row])[first : first + run.lanes]
