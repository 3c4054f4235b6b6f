"""The weight gradient on tensor cores, for layers too thin for a matrix product's tiles.

One product takes two *chunks*, by a few positions along a row, by 8 output channels. A chunk is 8
input channels at one tap along the row.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import float32, uint32
from pullback.kernels.convolution.halo.cells import CELL_BYTES, Cells, cell_channels, in_cells
from pullback.kernels.convolution.halo.mma import PRODUCT_COST, note_precision
from pullback.kernels.convolution.halo.problem import Problem, Stencil
from pullback.kernels.convolution.halo.tiles import Axis, shared_bytes, spatial_axes, unravel
from pullback.kernels.convolution.halo.weights import Crew, Share, try_shares
from pullback.lang import Builder, Target, Term, Value, warp
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share, round_up

_PATCH_COST = 60
"""What a thread spends on a patch besides its products."""
_MOST_PRODUCTS = 18
"""Whose sums a warp keeps, unless a single pair of chunks needs more."""


class Patch(NamedTuple):
    """What a warp keeps in registers, and what its workgroup has."""

    eighths: int
    """Output channels, in eights."""
    depth: int
    """Input channels, in eights."""
    pairs: int
    """Of chunks."""
    rows: int
    warps: int
    room: int
    """Cells of shared memory."""
    resident: int
    """How many workgroups must share a multiprocessor's registers."""

    def looped_taps(self, stencils: Sequence[Stencil]) -> list[int]:
        """What different warps take: the outer taps, and blocks of pairs of chunks."""
        blocks = ceil_div(stencils[-1].taps * self.depth, 2 * self.pairs)
        return [*(axis.taps for axis in stencils[:-2]), blocks]


def choose_patch(target: Target, c: Problem) -> Patch:
    """By rules that were timed on an H100. The warps are a multiple of a patch's jobs."""
    rows, columns = c.stencils[-2:]
    _, outputs, inputs = c.channels
    eighths, depth = min(ceil_div(outputs, 8), 2), min(ceil_div(inputs, 8), 2)
    pairs = ceil_div(columns.taps * depth, 2)
    pairs = even_share(pairs, max(_MOST_PRODUCTS // (rows.taps * eighths), 1))
    height = 1 if c.is_flat else 8 if rows.stride == 1 or depth == 1 else 4
    room = shared_bytes(target, 72) // CELL_BYTES
    patch = Patch(eighths, depth, pairs, height, warps=0, room=room, resident=0)
    looped = prod(patch.looped_taps(c.stencils))
    warps = 8 if 8 % looped == 0 else round_up(6, looped)
    needs_registers = warps > 10 or pairs * eighths * rows.taps > _MOST_PRODUCTS
    return patch._replace(warps=warps, resident=1 if needs_registers else 2)


def try_weight_gradient(p: PlanBuilder, c: Problem) -> bool:
    """Plans it, unless its halo is out of proportion."""
    groups, outputs, inputs = c.channels
    patch = choose_patch(p.target, c)
    products = patch.pairs * patch.eighths * c.stencils[-2].taps
    if patch.warps > 16 or products > 2 * _MOST_PRODUCTS:
        return False
    source = in_cells(c.source, 8 * patch.depth, c.stencils[-1].stride)
    grad = in_cells(c.out, 8 * patch.eighths, 1)
    axes = [Axis(groups), Axis(outputs, 8 * patch.eighths), Axis(inputs, 8 * patch.depth)]
    axes += spatial_axes(c, patch.rows, 2 * cell_channels(c.out.dtype))
    looped, work = prod(patch.looped_taps(c.stencils)), products * patch.rows * PRODUCT_COST
    crew = Crew(
        patch.warps,
        warp.THREADS,
        patch.room,
        patch.resident,
        looped,
        work / warp.THREADS + _PATCH_COST,
    )
    if not try_shares(p, c, axes, (source, grad), crew, _correlate_weights_halo_mma, patch):
        return False
    note_precision(p, c.out.dtype)
    return True


def _correlate_weights_halo_mma(
    k: Builder, patch: Patch, share: Share, x: TensorRef, grad: TensorRef, partial: TensorRef
) -> None:
    """A warp's job is a few chunks and output channels, in all rows of taps.

    It reads each row of the halo once for all the rows of taps, and at the end writes its own sums.
    """
    k.keep_resident(patch.resident)
    worker, job = divmod(k.thread // warp.THREADS, share.jobs)
    shared = k.shared(x.dtype, patch.room * cell_channels(x.dtype))
    source = Cells(shared, 0, share.source, share.stencils[-1].stride)
    grads = Cells(shared, share.source.size, share.grad, 1)
    counts = [*share.tile.patches[:3], *patch.looped_taps(share.stencils)]
    own = unravel(job, counts, range(len(counts)))
    sums = _Sums(k, patch, share.stencils, source, grads, own)
    for position, left in share.patches(k, (source, grads), (x, grad), job, worker):
        sums.add_patch(position, left)
    part, *first = share.locate(k)
    with k.when(worker < share.workers):
        sums.write(partial, part * share.workers + worker, first)


Places = Callable[[Term, Value], Value]
"""The index of the first of 8 channels, from the number of a chunk or eighth, and a column."""


class _Sums:
    """A warp's sums: for each row of taps, pair of chunks and eight output channels."""

    def __init__(
        self,
        k: Builder,
        patch: Patch,
        stencils: Sequence[Stencil],
        source: Cells,
        grads: Cells,
        job: Sequence[Any],
    ) -> None:
        self.k, self.patch, self.stencils = k, patch, stencils
        self.source, self.grads, self.job, self.lane = source, grads, job, k.thread % warp.THREADS
        self.dtype = source.shared.dtype
        self.variables = {
            (tap, pair, eighth): k.variable(0.0, float32, 4)
            for tap in range(stencils[-2].taps)
            for pair in range(patch.pairs)
            for eighth in range(patch.eighths)
        }

    def chunk(self, number: Term) -> tuple[Value, Value]:
        """The tap along the row and the eight input channels of one of this job's chunks."""
        whole = lang.lift(self.job[-1] * 2 * self.patch.pairs + number, self.k.index)
        tap, eighth = divmod(whole, self.patch.depth)
        return tap, self.job[2] * self.patch.depth + eighth

    def add_patch(self, position: Sequence[Value], left: Sequence[Value]) -> None:
        """Positions past the end are left out, since zero times an infinite input is NaN."""
        k, patch, (*outer, rows, columns) = self.k, self.patch, self.stencils
        group, block, _, *taps, _ = self.job
        planes, cells = list(map(Stencil.position, outer, position, taps)), 8 // self.source.lanes

        def add(row: Value, count: int) -> None:
            def source(number: Term, column: Value) -> Value:
                tap, eighth = self.chunk(number)
                at = columns.position(position[-1] + column, lang.minimum(tap, columns.taps - 1))
                return self.source.index(group, eighth * cells, *planes, rows.shift(row), at)

            def grads(number: Term, column: Value) -> Value:
                cell = (block * patch.eighths + number) * cells
                return self.grads.index(group, cell, *position[:-2], row, position[-1] + column)

            self.add_rows(source, grads, count, self.masks(left[1]))

        with k.when(left[0] >= patch.rows):
            add(position[-2], patch.rows)
        if patch.rows > 1:
            with k.otherwise():
                for row in k.range(position[-2], position[-2] + left[0]):
                    add(row, 1)

    def masks(self, columns: Value) -> Value:
        """The bits of the source's words that belong to the first `columns` positions."""
        each, words = self.source.lanes // 4, []
        for half in (0, 1):
            left = columns - (self.lane % 4 * each + half * self.source.lanes)
            whole = lang.where(left >= each, lang.constant(-1, uint32), 0)
            words += [whole | lang.where(left > 0, lang.constant(0xFFFF, uint32), 0)] * 2
        return lang.pack(words)

    def load(self, cells: Cells, places: Places, row: int, numbers: Sequence[int]) -> Value:
        """A word of each of these chunks or eighths for the first positions, then for the rest."""
        down, lane = cells.row_pitch * row, self.lane
        if self.dtype is not float32:
            half, which = divmod(lane // 8 % (2 * len(numbers)), len(numbers))
            index = places(numbers[0] + which, lane % 8 + 8 * half) + down
            return warp.load_matrices(cells.shared, index, 2 * len(numbers), transposed=True)
        channel = lane // 16 * (4 * cells.box.pitches[0]) + lane // 4 % 4
        starts = [places(number, lane % 4 + half) for half in (0, 4) for number in numbers]
        values = [cells.shared[start + channel + down] for start in starts]
        return warp.to_words(lang.pack(values), float32)

    def add_rows(self, source: Places, grads: Places, count: int, masks: Value) -> None:
        """Streams the rows of the halo past the `count` rows of gradients that they meet."""
        patch, rows = self.patch, self.stencils[-2]
        sums = {key: variable.value for key, variable in self.variables.items()}
        held: dict[int, Value] = {}
        for row, met in rows.meetings(count, rows.taps).items():
            for pair in range(patch.pairs):
                a = self.load(self.source, source, row, [2 * pair, 2 * pair + 1]) & masks
                for output, tap in met:
                    if output not in held:
                        held[output] = self.load(self.grads, grads, output, range(patch.eighths))
                    for eighth in range(patch.eighths):
                        b = lang.pack([held[output][eighth + i * patch.eighths] for i in (0, 1)])
                        key = tap, pair, eighth
                        sums[key] = warp.mma(self.dtype, a, b, sums[key])
        for key, variable in self.variables.items():
            variable.value = sums[key]

    def write(self, partial: TensorRef, part: Value, first: Sequence[Any]) -> None:
        group, block, _, *taps, _ = self.job
        for (tap, pair, eighth), variable in self.variables.items():
            for i in range(4):
                column, channels = self.chunk(2 * pair + i // 2)
                output = (block * self.patch.eighths + eighth) * 8 + self.lane % 4 * 2 + i % 2
                at = [first[0] + group, first[1] + output, first[2] + channels * 8 + self.lane // 4]
                exists = lang.all_of([*map(Value.__gt__, partial.shape[1:], at)])
                exists &= column < self.stencils[-1].taps
                partial.store([part, *at, *taps, tap, column], variable.value[i], exists)
