"""A convolution or its transpose on tensor cores, for layers too thin for a matrix product's tiles.

One product takes 16 positions along a row, by two *chunks*, by 8 output channels. A chunk is one
cell of input channels at one tap along the row.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL
from pullback.kernels.convolution.halo.boxes import (
    Box,
    Run,
    await_boxes,
    moved,
    whole_or_at_edge,
)
from pullback.kernels.convolution.halo.cells import (
    CELL_BYTES,
    Cells,
    as_operand,
    cell_channels,
    in_cells,
)
from pullback.kernels.convolution.halo.layers import Stages, tile_layer
from pullback.kernels.convolution.halo.problem import (
    Problem,
    Stencil,
    has_channels_last,
    outer_taps,
)
from pullback.kernels.convolution.halo.tiles import (
    Axis,
    Tile,
    shared_bytes,
    spatial_axes,
    unravel,
)
from pullback.lang import Builder, Target, Term, Value, warp
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share, round_up

PRODUCT_COST = 200
"""The instructions of a thread that take as long as one of a warp's products."""
_COLUMNS = 16
"""Of a patch: the rows of `warp.mma`."""
_MOST_SUMS = 32
"""Products whose sums a warp can keep."""
_MOST_UNROLLED = 256
"""Products in a loop's body. More take too long to compile."""


class Patch(NamedTuple):
    """What a warp keeps in registers, and what its workgroup has."""

    eighths: int
    """Output channels, in eights."""
    rows: int
    depth: int
    """The cells of input channels that are staged at once."""
    is_paired: bool
    """Whether a thread's two positions are neighbours, so that a planar store takes both."""
    warps: int
    room: int
    """Cells of shared memory."""
    resident: int
    """How many workgroups must share a multiprocessor's registers."""

    def together(self, dtype: DType) -> int:
        """How many eights are interleaved, so that a thread's channels make one wide store."""
        return gcd(self.eighths, 8 // dtype.itemsize)

    @property
    def words(self) -> int:
        """Of weights, in one load."""
        return 2 * gcd(self.eighths, 2)


def note_precision(p: PlanBuilder, dtype: DType) -> None:
    if dtype is float32:
        p.precision = "tf32"


def choose_patch(target: Target, c: Problem) -> Patch:
    """By rules that were timed on an H100."""
    rows, columns = c.stencils[-2:]
    _, outputs, inputs = c.channels
    eighths, cells = ceil_div(outputs, 8), ceil_div(inputs, cell_channels(c.out.dtype))
    # Tall patches read less, but a stride makes their halos too large.
    most = 4 if rows.taps <= 3 and rows.stride > 1 else 2
    eighths = even_share(eighths, most)
    height = 8 if eighths <= 2 and (rows.stride * columns.stride == 1 or cells == 1) else 4
    height = round_up(1 if c.is_flat else height, rows.spread)
    is_paired = not has_channels_last(c.out) and columns.spread == 1
    room = shared_bytes(target, 72 if c.is_deep else 48) // CELL_BYTES
    needs_registers = eighths * height > 8 or not has_channels_last(c.source)
    resident = 2 if needs_registers else 3 if c.is_deep else 4
    depth = cells if cells <= 3 else 2
    return Patch(eighths, height, depth, is_paired, warps=8, room=room, resident=resident)


def try_correlate(p: PlanBuilder, c: Problem) -> bool:
    """Plans it, unless its halo is out of proportion."""
    groups, outputs, inputs = c.channels
    rows, columns = c.stencils[-2:]
    dtype, patch = c.out.dtype, choose_patch(p.target, c)
    sums = patch.eighths * patch.rows
    if sums > _MOST_SUMS or sums * rows.taps > _MOST_UNROLLED * rows.spread:
        return False
    packed_shape = _packed_shape(c, patch)
    # Each phase takes a warp, and the packed weights are workspace.
    if columns.spread > 4 or prod(packed_shape) > (c.source.size + c.out.size) // 2:
        return False
    axes = [Axis(groups), Axis(outputs, 8 * patch.eighths)]
    axes += spatial_axes(c, patch.rows, _COLUMNS * columns.spread)
    stages = _stages(c, patch)
    if (tiling := tile_layer(p.target, c, axes, stages)) is None:
        return False
    note_precision(p, dtype)
    packed = p.empty(packed_shape, dtype)
    launch_map(p, _pack_weights, packed_shape, patch, columns, c.weight, packed, lanes=1)
    form = (patch, c.stencils, ceil_div(inputs, stages.depth), tiling.tile, tiling.box)
    arguments = (*form, stages.store, c.source, packed, c.bias, c.out)
    p.launch(_correlate_halo_mma, tiling.workgroups, *arguments, threads=stages.threads)
    return True


def _stages(c: Problem, patch: Patch) -> Stages:
    columns, depth = c.stencils[-1], patch.depth * cell_channels(c.out.dtype)
    work = patch.eighths * patch.rows * c.taps * patch.depth / 2 * PRODUCT_COST

    def sweep_cost(tile: Tile) -> float:
        active: int = prod(tile.patches) * columns.spread
        return (active + patch.warps) / 2 * work

    if patch.is_paired:
        store = Run.along(c.out, -1, 2)
    else:
        store = Run.along(c.out, CHANNEL, 2 * patch.together(c.out.dtype))
    source = in_cells(c.source, depth, columns.stride * (1 + patch.is_paired))
    threads, most_patches = patch.warps * warp.THREADS, patch.warps // columns.spread
    return Stages(threads, source, depth, most_patches, lambda _: patch.room, sweep_cost, store)


class _RowTaps(NamedTuple):
    """The taps along a row that meet one *phase*: the outputs that lie `spread` apart."""

    count: Any
    first: Any
    column: Any
    """Where in the halo the first output meets the first tap."""

    @classmethod
    def of(cls, columns: Stencil, phase: Term) -> "_RowTaps":
        table = []
        for output in range(columns.spread):
            positions = [columns.position(output, tap) for tap in range(columns.taps)]
            met = [tap for tap, at in enumerate(positions) if at % columns.spread == 0]
            first = min(met, default=0)
            table.append(cls(len(met), first, positions[first] // columns.spread))
        found = table[0]
        for output, entry in enumerate(table[1:], 1):
            assert isinstance(phase, Value)
            found = cls._make(map(lang.where, [phase == output] * len(entry), entry, found))
        return found


def _period(columns: Stencil) -> int:
    """From one tap of a phase to the next."""
    return columns.spread // gcd(columns.spread, columns.dilation)


def _packed_shape(c: Problem, patch: Patch) -> tuple[int, ...]:
    """(group, output block, stage, outer taps, phase, step, row of taps, load, lane, element)."""
    groups, outputs, inputs = c.channels
    *outer, rows, columns = c.stencils
    lanes = cell_channels(c.out.dtype)
    blocks, stages = ceil_div(outputs, 8 * patch.eighths), ceil_div(inputs, patch.depth * lanes)
    steps = ceil_div(ceil_div(columns.taps, _period(columns)) * patch.depth, 2)
    taps = (*(axis.taps for axis in outer), columns.spread, steps, rows.taps)
    loads, elements = 2 * patch.eighths // patch.words, patch.words * lanes // 4
    return groups, blocks, stages, *taps, loads, warp.THREADS, elements


def _pack_weights(
    k: Builder, at: Position, patch: Patch, columns: Stencil, weight: TensorRef, packed: TensorRef
) -> None:
    """Lays the weights out as the threads of a warp hold them, with zeros to fill each product."""
    group, block, stage, *outer, phase, step, row, load, lane, element = at.coordinates
    lanes, together = cell_channels(weight.dtype), patch.together(weight.dtype)
    word, part = divmod(element, lanes // 4)
    eighth, column = (load * patch.words + word) // 2, lane // 4
    output = (block * patch.eighths + eighth // together * together) * 8
    output += (column // 2 * together + eighth % together) * 2 + column % 2
    number, cell = divmod(2 * step + word % 2, patch.depth)
    channel = (stage * patch.depth + cell) * lanes + lane % 4 * (lanes // 4) + part
    taps = _RowTaps.of(columns, phase)
    exists = (output < weight.shape[1]) & (channel < weight.shape[2]) & (number < taps.count)
    where = group, output, channel, *outer, row, taps.first + number * _period(columns)
    value = weight.load(where, mask=exists)
    if weight.dtype is float32:
        value = warp.from_words(warp.to_words(value, float32), float32)
    at.store(packed, value)


def _correlate_halo_mma(
    k: Builder,
    patch: Patch,
    stencils: Sequence[Stencil],
    stages: int,
    tile: Tile,
    box: Box,
    store: Run,
    x: TensorRef,
    packed: TensorRef,
    bias: TensorRef | None,
    out: TensorRef,
) -> None:
    """A workgroup stages its halo, a few cells deep at a time, and each warp takes one patch.

    A warp reads each row of the halo once for all the rows of taps that meet it. The weights come
    straight from memory: all workgroups share them, so they stay in the nearest cache.
    """
    rank, columns = len(tile.counts), stencils[-1]
    k.keep_resident(patch.resident)
    sample, *number = tile.locate(k, out.shape[0])
    corner = [sample, *tile.corner(number)]
    counts = [*tile.patches, columns.spread]
    *own, phase = unravel(k.thread // warp.THREADS, counts, range(rank + 1))
    block = number[1] * tile.patches[1] + own[1]
    own = tile.patch_corner(own)
    at = moved(corner, own)
    is_active = lang.all_of(
        [k.thread < prod(counts) * warp.THREADS, *map(Value.__gt__, out.shape, at)]
    )

    shared = k.shared(x.dtype, patch.room * cell_channels(x.dtype))
    cells = Cells(shared, 0, box, columns.stride * (1 + patch.is_paired))
    sweep = _Sweep(k, patch, stencils, cells, packed, own, phase)
    origin = list(map(Stencil.origin, stencils, corner[SPATIAL:]))
    for stage in k.repeat(stages):
        if stages > 1:
            k.barrier()
        cells.fill(k, x, [sample, corner[GROUP], stage * patch.depth * cells.lanes, *origin])
        await_boxes(k)
        with k.when(is_active):
            sweep.add_stage(packed.offset([at[GROUP], block, stage]))
    with k.when(is_active):
        for at_edge in whole_or_at_edge(k, out, at, tile.steps):
            sweep.store(store, bias, out, at, at_edge=at_edge)


class _Sweep:
    """The sums of one phase of the patch that starts at `own` in its tile."""

    def __init__(
        self,
        k: Builder,
        patch: Patch,
        stencils: Sequence[Stencil],
        cells: Cells,
        packed: TensorRef,
        own: Sequence[Any],
        phase: Term,
    ) -> None:
        self.k, self.patch, self.stencils, self.cells = k, patch, stencils, cells
        self.packed, self.own, self.phase, self.lane = packed, own, phase, k.thread % warp.THREADS
        self.sums = [
            [k.variable(0.0, float32, 4) for _ in range(patch.eighths)] for _ in range(patch.rows)
        ]

    def column(self, row: Value, half: Term) -> Value:
        """The position in one of the eight rows of a product's upper or lower half."""
        return 2 * row + half if self.patch.is_paired else row + 8 * half

    def add_stage(self, weights: Value) -> None:
        k, (*outer, rows, columns) = self.k, self.stencils
        group, _, *position = self.own
        taps = _RowTaps.of(columns, self.phase)
        gap = _period(columns) * columns.dilation // columns.spread
        first = self.column(self.lane % 8, self.lane // 8 % 2) * columns.stride
        first += columns.shift(position[-1]) + taps.column
        chunks, strides = taps.count * self.patch.depth, self.packed.strides
        weights += self.phase * strides[-6] + self.lane * self.patch.words * self.cells.lanes // 4

        def add(number: Term, planes: Sequence[Term], step: Term, count: int) -> None:
            tap, cell = divmod(self.lane // 16 * (count - 1) + 2 * step, self.patch.depth)
            where = *planes, rows.shift(position[-2]), first + tap * gap
            start = weights + number * strides[-7] + step * strides[-5]
            self.add_chunks(self.cells.index(group, cell, *where), start, count)

        for number, planes in outer_taps(k, outer, position[:-2]):
            for step in k.repeat(chunks // 2):
                add(number, planes, step, 2)
            if self.patch.depth % 2 and (isinstance(chunks, Value) or chunks % 2):
                with k.when(lang.lift(chunks % 2, k.index) == 1):
                    add(number, planes, chunks // 2, 1)

    def add_chunks(self, source: Value, weights: Value, count: int) -> None:
        """Streams the rows of the halo past every row of taps, for one chunk or two."""
        patch, rows, dtype = self.patch, self.stencils[-2], self.packed.dtype
        loads, size = (
            2 * patch.eighths // patch.words,
            warp.THREADS * patch.words * self.cells.lanes // 4,
        )
        sums = [[total.value for total in row] for row in self.sums]
        held: dict[int, list[Value]] = {}
        for row, met in rows.meetings(patch.rows, rows.taps).items():
            index = source + self.cells.row_pitch * row
            a = as_operand(warp.load_matrices(self.cells.shared, index, 2 * count), dtype)
            for output, tap in met:
                if tap not in held:
                    starts = [weights + (tap * loads + load) * size for load in range(loads)]
                    loaded = [warp.load_words(self.packed.buffer, at, patch.words) for at in starts]
                    held[tap] = [
                        lang.shuffle(words, words, range(first, first + count))
                        for words in loaded
                        for first in range(0, patch.words, 2)
                    ]
                for eighth, b in enumerate(held[tap]):
                    sums[output][eighth] = warp.mma(dtype, a, b, sums[output][eighth])
        for variables, totals in zip(self.sums, sums, strict=True):
            for variable, total in zip(variables, totals, strict=True):
                variable.value = total

    def store(
        self, run: Run, bias: TensorRef | None, out: TensorRef, at: Sequence[Any], *, at_edge: bool
    ) -> None:
        together = self.patch.together(out.dtype)
        spread, outer = self.stencils[-1].spread, [0] * (len(at) - 5)
        for first in range(0, self.patch.eighths, together):
            channel = 8 * first + self.lane % 4 * (2 * together)
            if bias is not None:
                lanes = at[CHANNEL] + channel + lang.iota(2 * together, self.k.index)
                shift = bias.load([at[GROUP], lanes[0]], lanes.lanes, lanes < bias.shape[1])
            for row, totals in enumerate(self.sums):
                sums = [total.value for total in totals[first : first + together]]
                halves = [lang.pack([s[i + j] for s in sums for j in (0, 1)]) for i in (0, 2)]
                halves = halves if bias is None else [half + shift for half in halves]
                runs = [(0, half, values) for half, values in enumerate(halves)]
                if self.patch.is_paired:
                    pairs = [lang.pack([half[i] for half in halves]) for i in range(2 * together)]
                    runs = [(i, 0, pair) for i, pair in enumerate(pairs)]
                for m, half, values in runs:
                    column = self.column(self.lane // 4, half) * spread + self.phase
                    start = moved(at, [0, channel + m, *outer, row, column])
                    run.store(out, start, values, at_edge=at_edge)
