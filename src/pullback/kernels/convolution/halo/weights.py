"""How the weight gradient is shared out, and its parts added up in a fixed order.

A workgroup keeps the sums for one block of channels, over every so many of the tiles. Within it a
*job* is the sums that fit one member, which is a thread or a warp. Several members, the *workers*,
have the same job, and take a tile's patches in turn. A tile's axes are the group, the output
channel, the input channel, and then the spatial ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.convolution.geometry import SPATIAL
from pullback.kernels.convolution.halo.boxes import Box, Staging, await_boxes
from pullback.kernels.convolution.halo.problem import Problem, Stencil
from pullback.kernels.convolution.halo.tiles import TILE_COST, Axis, Tile, cheapest_tile, unravel
from pullback.kernels.reduction import add_parts
from pullback.lang import Builder, Term, Value, warp
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import KernelFunction, PlanBuilder
from pullback.planning.operand import size_in_bytes
from pullback.rounding import ceil_div, even_share, larger, smaller

_MOST_TILES = 128
"""In one running sum, for the sake of its accuracy."""


class Staged(Protocol):
    """A box in shared memory."""

    def fill(self, k: Builder, x: TensorRef, corner: Sequence[Term]) -> None: ...


class Crew(NamedTuple):
    """A workgroup, as a planner counts it."""

    members: int
    member_threads: int
    room: int
    """For both boxes."""
    resident: int
    looped_taps: int
    """The jobs of one patch of channels."""
    work: float
    """A thread's cost for one patch."""

    @property
    def threads(self) -> int:
        return self.members * self.member_threads

    @property
    def has_warps(self) -> bool:
        """Whether its members are warps."""
        return self.member_threads > 1


class Share(NamedTuple):
    """What a kernel is told of the division of its work."""

    stencils: tuple[Stencil, ...]
    tile: Tile
    source: Box
    grad: Box
    tiles: Any
    """For each block of channels."""
    parts: Any
    """The workgroups that have the same block of channels."""
    jobs: Any
    workers: Any

    def locate(self, k: Builder) -> list[Any]:
        """This workgroup's part, and its first group, output channel and input channel."""
        part, *block = unravel(k.group, [self.parts, *self.tile.counts[:3]], range(4))
        return [part, *self.tile.corner(block)]

    def patches(
        self,
        k: Builder,
        staged: Sequence[Staged],
        tensors: Sequence[TensorRef],
        job: Value,
        worker: Value,
    ) -> Iterator[tuple[list[Value], list[Value]]]:
        """Stages each tile in turn, and loops over this worker's patches of it.

        It gives where each starts in the tile, and the rows and columns left from there on.
        """
        tile, (source, grads), (x, grad) = self.tile, staged, tensors
        part, group, output, channel = self.locate(k)
        for number in k.range(part, self.tiles, self.parts):
            sample, *numbers = lang.unravel(number, [0, *tile.counts[3:]])
            corner = tile.corner([0, 0, 0, *numbers])[3:]
            origin = map(Stencil.origin, self.stencils, corner)
            source.fill(k, x, [sample, group, channel, *origin])
            grads.fill(k, grad, [sample, group, output, *corner])
            await_boxes(k)
            with k.when((job < self.jobs) & (worker < self.workers)):
                for own in k.range(worker, prod(tile.patches[3:]), self.workers):
                    position = tile.patch_corner(lang.unravel(own, tile.patches[3:]))
                    axes = zip(grad.shape[SPATIAL:], corner, position, strict=True)
                    left = [size - start - at for size, start, at in axes]
                    with k.when(lang.all_of(count > 0 for count in left)):
                        yield position, left[-2:]
            k.barrier()


@dataclass
class _Sharing:
    """What follows from a tile, for one problem and one kind of workgroup."""

    c: Problem
    stagings: Sequence[Staging]
    crew: Crew

    @property
    def most_sums(self) -> int:
        """Partial sums of each weight, which then take at most half the bytes of the inputs."""
        return max(size_in_bytes(self.c.source, self.c.out) // (8 * self.c.weight.size), 1)

    def jobs(self, tile: Tile) -> Any:
        return prod(tile.patches[:3]) * self.crew.looped_taps

    def workers(self, tile: Tile) -> Any:
        workers = self.crew.members // self.jobs(tile)
        return smaller(workers, self.most_sums) if self.crew.has_warps else workers

    def extents(self, tile: Tile) -> list[tuple[int, ...]]:
        """Of the source's box, and of the gradient's."""
        groups, outputs, inputs, *spatial = tile.extents
        return [(groups, inputs, *self.c.halo(spatial)), (groups, outputs, *spatial)]

    def boxes(self, extents: Sequence[Sequence[int]]) -> list[Box]:
        """Where threads wait for their loads, each box has its own, so that the waits overlap."""
        threads = self.crew.threads
        if any(staging.batch == 1 for staging in self.stagings):
            return list(map(Staging.box, self.stagings, extents, [threads] * 2))
        source, grad = map(prod, extents)
        share = threads * source / (source + grad) / warp.THREADS
        warps = larger(round(share) if type(share) is float else np.rint(share).astype(int), 1)
        split = smaller(warps * warp.THREADS, threads - warp.THREADS)
        return list(map(Staging.box, self.stagings, extents, (split, threads - split), (0, split)))

    def fits(self, tile: Tile) -> Any:
        pairs = zip(self.stagings, self.extents(tile), strict=True)
        size = sum(staging.lay_out(extents)[1] for staging, extents in pairs)
        return (self.jobs(tile) <= self.crew.members) & (size <= self.crew.room)

    def cost(self, tile: Tile) -> float:
        boxes = self.boxes(extents := self.extents(tile))
        turns = ceil_div(prod(tile.patches[3:]), self.workers(tile))
        staging = sum(map(Staging.cost, self.stagings, boxes, extents))
        return staging + self.crew.threads * (turns * self.crew.work + TILE_COST)


def try_shares(
    p: PlanBuilder,
    c: Problem,
    axes: Sequence[Axis],
    stagings: Sequence[Staging],
    crew: Crew,
    kernel: KernelFunction,
    *args: object,
) -> bool:
    """Launches `kernel(k, *args, share, x, grad, partial)`, if some tile suits.

    A workgroup of threads writes one partial sum, and a workgroup of warps one for each worker.
    """
    sharing = _Sharing(c, stagings, crew)
    if (tile := cheapest_tile(p.target, c, axes, sharing.fits, sharing.cost)) is None:
        return False
    blocks, tiles = prod(tile.counts[:3]), c.out.shape[0] * prod(tile.counts[3:])
    copies = sharing.workers(tile) if crew.has_warps else 1
    wave = crew.resident * p.target.multiprocessors
    wanted = max(wave * ceil_div(blocks * tiles, wave * _MOST_TILES) // blocks, 1)
    parts = even_share(tiles, min(wanted, sharing.most_sums // copies))
    source, grad = sharing.boxes(sharing.extents(tile))
    one_group, few_outputs, few_inputs = (axis.size <= axis.step for axis in axes[:3])
    share = Share(
        c.stencils,
        tile.at_launch(axes, 3),
        source.at_launch([one_group, few_inputs]),
        grad.at_launch([one_group, few_outputs]),
        *scalars((tiles, parts, sharing.jobs(tile), sharing.workers(tile))),
    )
    # A warp holds runs of output channels, and a thread runs of taps.
    order = (*range(SPATIAL, c.weight.rank), 0, 2, 1) if crew.has_warps else c.weight.order
    partial = c.weight.unsqueeze(0)
    if parts * copies > 1:
        shape = (parts * copies, *c.weight.shape)
        partial = p.empty(shape, float32, (0, *(1 + axis for axis in order)))
    p.launch(kernel, parts * blocks, *args, share, c.source, c.out, partial, threads=crew.threads)
    if parts * copies > 1:
        add_parts(p, partial, c.weight.permute(order))
    return True
