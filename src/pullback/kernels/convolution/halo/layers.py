"""How a layer is shared out: a workgroup takes one tile, a stage of input channels at a time.

A tile's axes are the group, the output channel, and then the spatial ones.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback.kernels.convolution.halo.boxes import Box, Run, Staging, transfer_cost
from pullback.kernels.convolution.halo.problem import Problem
from pullback.kernels.convolution.halo.tiles import Axis, Tile, cheapest_tile
from pullback.lang import Target
from pullback.rounding import ceil_div


class Stages(NamedTuple):
    """What a workgroup does, as a planner counts it."""

    threads: int
    source: Staging
    depth: int
    """Input channels in a stage."""
    most_patches: int
    room: Callable[[Tile], int]
    """The shared memory that a tile leaves for its halo, in the unit of `source`."""
    sweep_cost: Callable[[Tile], float]
    """Of a stage, but for copying its halo."""
    store: Run


class Tiling(NamedTuple):
    """The tile and the box of its halo are ready to be a kernel's arguments."""

    workgroups: int
    tile: Tile
    box: Box


def tile_layer(target: Target, c: Problem, axes: Sequence[Axis], stages: Stages) -> Tiling | None:
    """The cheapest tiling, if any suits."""
    (groups, _, inputs), source = c.channels, stages.source

    def halo(tile: Tile) -> tuple[int, ...]:
        return tile.extents[0], stages.depth, *c.halo(tile.extents[2:])

    def fits(tile: Tile) -> Any:
        _, size = source.lay_out(halo(tile))
        return (prod(tile.patches) <= stages.most_patches) & (size <= stages.room(tile))

    def cost(tile: Tile) -> Any:
        box = source.box(extents := halo(tile), stages.threads)
        stage = source.cost(box, extents) + stages.sweep_cost(tile)
        storing = transfer_cost(c.out, stages.store, tile.extents)
        return stage * ceil_div(inputs, stages.depth) + storing

    if (tile := cheapest_tile(target, c, axes, fits, cost)) is None:
        return None
    box = source.box(halo(tile), stages.threads).at_launch([groups == 1, True])
    return Tiling(c.out.shape[0] * prod(tile.counts), tile.at_launch(axes, 2), box)
