"""The tile of a GPU's splat, and where its sums lie in shared memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pullback.graph import Shape
from pullback.kernels.common.fixed_point import word_count
from pullback.kernels.common.mapping import GROUP_THREADS
from pullback.kernels.sampling.points import PlannedPoints, has_channel_vectors, merge_point_axes
from pullback.kernels.sampling.taps import Rule
from pullback.kernels.sampling.tiles import LEAST_SIDE, Tiling, choose_tiling
from pullback.lang import Target
from pullback.planning.operand import Operand, has_wide_access
from pullback.rounding import ceil_div, even_share, next_power_of_two, round_up

BANKS = 32
"""Of shared memory, each a word wide."""
FLAGS_IN_A_WORD = 16
"""Each sum has two bits for the flags of `fixed_point`."""

_TILE_BYTES = 46 << 10
"""Larger tiles have fewer visitors in common, but leave too few workgroups to hide the waits."""
_WIDEST = (1 << 13, 64, 32)
"""For a tile with no, one and two other axes."""
_MOST_PIXELS = 1 << 13
"""Of the largest tile that is tried."""
_LIST_BYTES = 1280
"""Enough for the bins of any tile."""
_BATCH = 512
"""The most entries of the list in shared memory at once."""
_FEW_TERMS = 12
"""Of one visitor in one thread. More need more registers."""


class SumLayout(NamedTuple):
    """An array of words: the sums, a word at a time; then flags; then the channels' exponents.

    The sums lie in rows of pixels. Between rows is a margin, for taps that pass either end.
    """

    team: int
    """Threads that share a point. A team's channels are adjacent; else each has its own line."""
    lanes: int
    """Channels for each of those threads."""
    words: int
    """In one sum."""
    width: int
    margin: int
    rows: int
    turns: int
    """This many neighbouring rows of a point's taps start evenly spread over the banks."""
    batch: int
    """Entries of the list that are in shared memory at once."""
    resident: int
    """Workgroups on a multiprocessor."""
    wide: bool = False
    """Whether a thread's channels of dout and dinput are one aligned access."""
    dense: bool = False
    """Whether each channel of dout is a run of whole, aligned vectors."""
    stored: int = 1
    """Pixels of dinput in one aligned store."""

    @property
    def group(self) -> int:
        return self.team * self.lanes

    @property
    def column_pitch(self) -> int:
        return 1 if self.team == 1 else self.group

    @property
    def lane_pitch(self) -> int:
        return self.width + self.margin if self.team == 1 else 1

    @property
    def row_pitch(self) -> int:
        """An odd multiple of the banks for one turn."""
        step, least = BANKS // self.turns, (self.width + self.margin) * self.group
        return least if self.turns == 1 else round_up(least - step, 2 * step) + step

    def pitches(self, sides: Shape) -> Shape:
        """Of the axes before the last. The planes of a volume go on where two rows leave off."""
        skew = BANKS // 2 if self.turns == 4 and sides[-2] >= LEAST_SIDE else 0
        return (self.row_pitch * math.prod(sides[1:-1]) + skew, self.row_pitch)[3 - len(sides) :]

    @property
    def origin(self) -> int:
        """Of the first pixel."""
        return self.margin * self.column_pitch

    @property
    def sums(self) -> int:
        skews = self.rows // LEAST_SIDE * BANKS // 2 if self.turns == 4 else 0
        return round_up(self.origin + self.rows * self.row_pitch + skews, FLAGS_IN_A_WORD)

    @property
    def flags_start(self) -> int:
        return self.sums * self.words

    @property
    def any_flag(self) -> int:
        """The word that says whether any flag is set."""
        return self.flags_start + round_up(self.sums // FLAGS_IN_A_WORD, 4)

    @property
    def exponents_start(self) -> int:
        return self.any_flag + 4

    @property
    def size(self) -> int:
        return self.exponents_start + round_up(self.group, 4)


def choose_layout(
    target: Target, points: PlannedPoints, dout: Operand, dinput: Operand
) -> SumLayout:
    channels, sizes = dinput.shape[1], dinput.shape[2:]
    if not has_channel_vectors(dinput):
        lanes = even_share(channels, 4)
        layout = _largest(target, points.rule, sizes, [1], lanes)
        (flat,) = merge_point_axes([dout])
        dense = flat.rank == 3 and has_wide_access(4, flat) and points.directions is None
        runs = (n for n in (4, 2) if n <= min(layout.width, shared_lanes(target)))
        stored = next((n for n in runs if has_wide_access(n, dinput)), 1)
        return layout._replace(dense=dense, stored=stored)
    teams = [team for team in (8, 4, 2) if team * 4 <= next_power_of_two(channels)]
    views = (dout.move_axis(0, -1), dinput.move_axis(1, -1))
    layout = _largest(target, points.rule, sizes, teams, 4)
    return layout._replace(wide=has_wide_access(4, *views))


def shared_lanes(target: Target) -> int:
    """WGSL moves atomic words one at a time, which neighbouring threads should do side by side."""
    return 4 if target.backend == "cuda" else 1


def _candidates(
    target: Target, rule: Rule, sizes: Shape, team: int, lanes: int
) -> Iterator[SumLayout]:
    """From the largest down. Only short axes have a say, so few kernels serve all sizes."""
    nominal = [size if size <= LEAST_SIDE else _MOST_PIXELS for size in sizes[:-1]]
    nominal.append(_WIDEST[nominal.count(_MOST_PIXELS)])
    margin, turns = rule.margin, 1
    # In WebGPU's little memory, padding would cost more in visitors than it saves in conflicts.
    if team == 1 and shared_lanes(target) > 1:
        margin, turns = shared_lanes(target), min(rule.width ** (len(sizes) - 1), 4)
    batch = min(_BATCH, target.shared_bytes // 64)
    resident = 6 if rule.width ** len(sizes) * lanes <= _FEW_TERMS else 5
    for shift in range(_MOST_PIXELS.bit_length()):
        pixels = range((_MOST_PIXELS >> shift) + 1)
        *outer, width = choose_tiling(tuple(nominal), pixels, 1, 4 if team == 1 else 1).sides
        tile = (width, margin, math.prod(outer), turns)
        yield SumLayout(team, lanes, word_count(rule.dtype), *tile, batch, resident)


def _largest(target: Target, rule: Rule, sizes: Shape, teams: list[int], lanes: int) -> SumLayout:
    """The first team, and then the most pixels, that fit."""
    room = min(_TILE_BYTES, target.shared_bytes)
    layouts = (x for team in teams for x in _candidates(target, rule, sizes, team, lanes))
    return next(x for x in layouts if 4 * (x.size + x.batch) + _LIST_BYTES <= room)


def tile_image(layout: SumLayout, sizes: Shape, wanted: int) -> Tiling:
    """Tiles of the layout's width, and as many of its rows as still leave `wanted` tiles."""
    across = ceil_div(sizes[-1], layout.width)
    fewest = min(2 * GROUP_THREADS // layout.team // layout.width, layout.rows)
    outer = choose_tiling(sizes[:-1], range(fewest, layout.rows + 1), ceil_div(wanted, across), 1)
    return Tiling((*outer.sides, layout.width), (*outer.counts, across))
