"""Max pooling and its gradient.

An output scans its window. An input's gradient scans the windows that hold it, and adds up those
whose index names it. Lanes run across the channels where those are fastest in memory, and
otherwise, on a CPU, along the rows.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import DType, Number, int32, integer_range, widened
from pullback.graph import Shape
from pullback.kernels.common.mapping import GROUP_THREADS, Body, Position, launch_map
from pullback.kernels.common.team import Team
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pooling.windows import Axis, Slide, plan_axes, visit
from pullback.lang import Builder, Term, Value
from pullback.ops.arithmetic import Maximum
from pullback.ops.pooling import Maximising, Routing, narrowest_indices
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, channels_last, has_wide_access, is_channels_last
from pullback.rounding import ceil_div

_SPARSE = 8
"""With this many inputs for each window, their gradient is mostly zeros."""
_CPU_VECTORS = 4
"""Of channels that share one scan of a window."""
_GPU_LANES = (8, 4)
"""Channels for a thread, by preference. The first is only for narrow types."""
_ROW_STRIDE = 4
_ROW_EXTENT = 16
"""Rows are read in vectors, with their taps unrolled, up to this stride and extent."""
_TEAM_TAPS, _SMALL_TEAM = 128, 32
"""With this many inputs for each window, a GPU gives it a team of threads."""
_FEW_CHANNELS = 8
"""A CPU scans such windows in planes, if fewer channels than this would be its lanes."""
_MANY_WINDOWS = 1 << 18
"""So many fill a GPU as they are, if their channels lie side by side."""


class _Pooling(NamedTuple):
    axes: Sequence[Axis]
    first_spatial: int
    """Where the spatial axes start, with the tensors' axes in memory order."""
    counter: DType
    """The type of flat positions."""

    def spatial(self, values: Sequence[Value]) -> Sequence[Value]:
        return values[self.first_spatial : self.first_spatial + len(self.axes)]

    def moved(self, at: Sequence[Value], spatial: Sequence[Value]) -> tuple[Value, ...]:
        """`at` with other coordinates on its first spatial axes."""
        return (*at[: self.first_spatial], *spatial, *at[self.first_spatial + len(spatial) :])

    def flat(self, spatial: Sequence[Term], image: TensorRef) -> Value:
        total = lang.constant(0, image.shape[0].dtype)
        for position, size in zip(spatial, self.spatial(image.shape), strict=True):
            total = total * size + position
        return total.to(self.counter)


def _order(x: Operand) -> Shape:
    """One of the two usual layouts, in which ties are met in the order that settles them."""
    return channels_last(x.rank) if is_channels_last(x) else tuple(range(x.rank))


def plan_maximum(p: PlanBuilder, op: Maximising, x: Operand) -> list[Operand]:
    order, is_large = _order(x), x.size >= _TEAM_TAPS * prod(op.infer(x)[0].shape)
    if is_large and is_channels_last(x) and x.shape[1] < _FEW_CHANNELS and not p.target.is_gpu:
        return [p.packed(y, order) for y in p.outputs(op, p.packed(x))]
    outputs = [p.empty(*output, order) for output in op.infer(x)]
    _launch(p, op, order, [x], outputs)
    return outputs


def plan_routing(p: PlanBuilder, op: Routing, grad: Operand, indices: Operand) -> Operand:
    order = _order(indices)
    out = p.empty(*op.output_types(grad, indices)[0], order)
    is_sparse = out.size >= _SPARSE * grad.size and out.dtype is widened(out.dtype)
    if p.target.is_gpu or not is_sparse:
        _launch(p, op, order, [grad, indices], [out])
        return out
    fill(p, out, 0)
    planes = [p.reshape(x, (*x.shape[:2], prod(x.shape[2:]))) for x in (grad, indices, out)]
    launch_map(p, _add_to_maxima, out.shape[:2], *planes, lanes=1, cost=4 * planes[0].shape[2] + 1)
    return out


def _add_to_maxima(
    k: Builder, at: Position, grad: TensorRef, indices: TensorRef, out: TensorRef
) -> None:
    """Where windows are few, a CPU task goes through those of one image, and adds to zeros."""
    for window in k.range(grad.shape[2]):
        place = indices.load((*at.coordinates, window)).to(k.index)
        with k.when(lang.is_inside(place, out.shape[2])):
            to = (*at.coordinates, place)
            out.store(to, out.load(to) + grad.load((*at.coordinates, window)))


def _launch(
    p: PlanBuilder,
    op: Maximising | Routing,
    order: Shape,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
) -> None:
    read, written = inputs[0].shape[2:], outputs[0].shape[2:]
    axes = plan_axes(op, read, written)
    counter = narrowest_indices(written if isinstance(op, Routing) else read)
    pooling = _Pooling(axes, order.index(2), counter)
    inputs, outputs = ([x.permute(order) for x in group] for group in (inputs, outputs))
    body, lanes = _schedule(p, pooling, [*inputs, *outputs], backward=isinstance(op, Routing))
    shape, cost = outputs[0].shape, ceil_div(prod(read), prod(written))
    is_parallel = lanes > 1 and outputs[0].size >= _MANY_WINDOWS
    if p.target.is_gpu and isinstance(op, Maximising) and cost >= _TEAM_TAPS and not is_parallel:
        team = GROUP_THREADS if cost >= _TEAM_TAPS * 16 else _SMALL_TEAM
        groups = ceil_div(outputs[0].size * team, GROUP_THREADS)
        p.launch(
            _max_pool_in_teams, groups, team, pooling, *inputs, *outputs, threads=GROUP_THREADS
        )
        return
    name = "max_pool_backward" if isinstance(op, Routing) else "max_pool"
    launch_map(p, body, shape, pooling, *inputs, *outputs, lanes=lanes, cost=cost, name=name)


def _schedule(
    p: PlanBuilder, pooling: _Pooling, views: Sequence[Operand], *, backward: bool
) -> tuple[Body, int]:
    """The kernel, and its lanes."""
    general: Body = _route if backward else _max_pool
    across_channels, last = pooling.first_spatial == 1, pooling.axes[-1]
    if p.target.is_gpu:
        runs = _GPU_LANES if views[0].dtype.itemsize <= 2 else _GPU_LANES[1:]
        wide = (lanes for lanes in runs if across_channels and has_wide_access(lanes, *views))
        return general, next(wide, 1)
    vector = p.target.register_lanes(views[0].dtype)
    if across_channels:
        return general, min(_CPU_VECTORS * vector, 1 << views[0].shape[-1].bit_length() - 1)
    if isinstance(last, Slide) and last.stride <= _ROW_STRIDE and last.extent <= _ROW_EXTENT:
        return (_route_rows, vector * last.stride) if backward else (_max_pool_rows, vector)
    if backward:
        return _route_wide, 2 * vector
    x, out = views[:2]
    is_large = x.size >= vector * out.size and x.shape[-1] > 2 * out.shape[-1]
    return _max_pool_large if is_large and last.step == 1 else _max_pool, 1


def _lowest(dtype: DType) -> Number:
    return -inf if dtype.is_floating_point else integer_range(dtype)[0]


class _Best:
    """The maximum so far in each lane, and its flat position if that is wanted."""

    def __init__(self, k: Builder, outputs: Sequence[TensorRef], first: Value, lanes: int) -> None:
        dtype = outputs[0].dtype
        self._outputs = outputs
        self._largest = k.variable(_lowest(dtype), widened(dtype), lanes)
        self._position = k.variable(first, lanes=lanes) if len(outputs) > 1 else None

    def offer(self, value: Value, position: Value, mask: Value | None) -> None:
        wins = lang.all_of([mask, (value > self._largest.value) | lang.isnan(value)])
        self._largest.value = lang.where(wins, value, self._largest.value)
        if self._position is not None:
            self._position.value = lang.where(wins, position, self._position.value)

    def settle(self, team: Team) -> None:
        """Each member ends with the best of all: the first maximum, or else the last NaN."""
        held = [self._largest] if self._position is None else [self._largest, self._position]
        for distance in team.distances():
            own = [variable.value for variable in held]
            other = team.trade(own, distance)
            is_earlier, is_nan = other[-1] < own[-1], lang.isnan(other[0])
            wins = (other[0] > own[0]) | ((other[0] == own[0]) & is_earlier)
            wins |= is_nan & ~(lang.isnan(own[0]) & is_earlier)
            for variable, a, b in zip(held, other, own, strict=True):
                variable.value = lang.where(wins, a, b)

    def store(self, at: Position, *, aligned: bool = False) -> None:
        at.store(self._outputs[0], self._largest.value, aligned=aligned)
        if self._position is not None:
            at.store(self._outputs[1], self._position.value, aligned=aligned)

    def store_of_all_lanes(self, k: Builder, at: Position) -> None:
        values = self._largest.value
        largest = lang.fold_lanes(values, Maximum().formula)
        at.store(self._outputs[0], largest)
        if self._position is not None:
            places = self._position.value
            first = lang.where(values == largest, places, integer_range(places.dtype)[1])
            place = k.variable(lang.fold_lanes(first, lang.minimum))
            with k.when(lang.isnan(largest)):
                place.value = lang.fold_lanes(
                    lang.where(lang.isnan(values), places, 0), lang.maximum
                )
            at.store(self._outputs[1], place.value)


def _whole_run(at: Position, out: TensorRef) -> Position:
    """A run that would pass the last channel overlaps the one before it, and so needs no mask."""
    if at.mask is None:
        return at
    return Position((*at.coordinates[:-1], out.shape[-1] - at.lanes), at.lanes, None)


def _max_pool(
    k: Builder, at: Position, pooling: _Pooling, x: TensorRef, *outputs: TensorRef
) -> None:
    """Scans the window of one position, in one channel or a run of them."""
    wide = k.target.is_gpu
    if wide and at.mask is not None:
        return  # A GPU is given whole runs only.
    at = _whole_run(at, outputs[0])
    here = pooling.spatial(at.coordinates)
    corner = [axis.span(position)[0] for axis, position in zip(pooling.axes, here, strict=True)]
    best = _Best(k, outputs, pooling.flat(corner, x), at.lanes)
    for source, mask in visit(k, pooling.axes, here):
        value = x.load(pooling.moved(at.coordinates, source), at.lanes, mask, aligned=wide)
        best.offer(value, pooling.flat(source, x), mask)
    best.store(at, aligned=wide)


def _max_pool_large(
    k: Builder, at: Position, pooling: _Pooling, x: TensorRef, *outputs: TensorRef
) -> None:
    """Scans the window of one position in vectors along its rows, and then settles among lanes."""
    *outer_axes, last = pooling.axes
    *outer, column = pooling.spatial(at.coordinates)
    (first, end), lanes = last.span(column), k.target.register_lanes(x.dtype)
    corner = [axis.span(position)[0] for axis, position in zip(outer_axes, outer, strict=True)]
    best = _Best(k, outputs, pooling.flat((*corner, first), x), lanes)
    for row, _ in visit(k, outer_axes, outer):
        for start in k.range(first, end, lanes):
            mask = lang.first_lanes(lanes, end - start)
            value = x.load(pooling.moved(at.coordinates, (*row, start)), lanes, mask)
            best.offer(value, pooling.flat((*row, start), x) + lang.iota(lanes), mask)
    best.store_of_all_lanes(k, at)


def _max_pool_in_teams(
    k: Builder, size: int, pooling: _Pooling, x: TensorRef, *outputs: TensorRef
) -> None:
    """A team of GPU threads strides through one window, and then settles among its members."""
    team, count = Team(k, size), prod(outputs[0].shape)
    number = k.group * team.count + team.number
    at = Position(lang.unravel(lang.minimum(number, count - 1), outputs[0].shape), 1, None)
    pairs = zip(pooling.axes, pooling.spatial(at.coordinates), strict=True)
    spans = [(*axis.span(position), axis.step) for axis, position in pairs]
    taps = [lang.ceil_div(lang.maximum(end - first, 0), step) for first, end, step in spans]
    best = _Best(k, outputs, pooling.flat([span[0] for span in spans], x), 1)
    for tap in k.range(team.member, prod(taps), size, unroll=4):
        moves = zip(spans, lang.unravel(tap, taps), strict=True)
        source = [first + move * step for (first, _, step), move in moves]
        best.offer(x.load(pooling.moved(at.coordinates, source)), pooling.flat(source, x), None)
    best.settle(team)
    with k.when((team.member == 0) & (number < count)):
        best.store(at)


def _route(
    k: Builder, at: Position, pooling: _Pooling, grad: TensorRef, indices: TensorRef, out: TensorRef
) -> None:
    """Scans the windows that hold one position, in one channel or a run of them."""
    wide = k.target.is_gpu
    if wide and at.mask is not None:
        return  # A GPU is given whole runs only.
    at = _whole_run(at, out)
    here = pooling.spatial(at.coordinates)
    own = pooling.flat(here, out)
    total = k.variable(0, widened(grad.dtype), at.lanes)
    for window, mask in visit(k, pooling.axes, here):
        source = pooling.moved(at.coordinates, window)
        term, winner = (y.load(source, at.lanes, mask, aligned=wide) for y in (grad, indices))
        total.value += lang.where(winner.to(own.dtype) == own, term, 0)
    at.store(out, total.value, aligned=wide)


def _route_wide(
    k: Builder, at: Position, pooling: _Pooling, grad: TensorRef, indices: TensorRef, out: TensorRef
) -> None:
    """A run along a row, where windows are wide or uneven: all lanes test each that meets it."""
    *outer_axes, last = pooling.axes
    *outer, column = here = pooling.spatial(at.coordinates)
    own = pooling.flat(here, out) + lang.iota(at.lanes, pooling.counter)
    final = lang.minimum(column + at.lanes, out.shape[-1]) - 1
    first, end = last.span(column)[0], last.span(final)[1]
    total = k.variable(0, widened(grad.dtype), at.lanes)
    for row, _ in visit(k, outer_axes, outer):
        for window in k.range(first, end):
            source = pooling.moved(at.coordinates, (*row, window))
            total.value += lang.where(
                indices.load(source).to(own.dtype) == own, grad.load(source), 0
            )
    at.store(out, total.value)


def _inside(column: Value, lanes: int, width: Value, step: int = 1) -> Value:
    """Which of the lanes from `column` on, `step` apart, lie within a row."""
    columns = column.to(int32) + lang.iota(lanes) * step
    return (columns >= 0) & (columns < width.to(int32))


def _mask_edges(
    k: Builder, at: Position, low: Value, high: Value, width: Value, scan: Callable[[bool], None]
) -> None:
    """Calls `scan(masked)`, with masks only if the columns from `low` to `high` leave the row."""
    if at.mask is not None:
        scan(True)
        return
    with k.when((low >= 0) & (high <= width)):
        scan(False)
    with k.otherwise():
        scan(True)


def _max_pool_rows(
    k: Builder, at: Position, pooling: _Pooling, x: TensorRef, *outputs: TensorRef
) -> None:
    """A run along a row. Each tap loads a stride's worth of vectors, and keeps every stride-th."""
    *outer_axes, last = pooling.axes
    assert isinstance(last, Slide)
    *outer, column = pooling.spatial(at.coordinates)
    start, width = column * last.stride - last.padding, x.shape[-1]
    loaded = at.lanes * last.stride
    steps = lang.iota(at.lanes, pooling.counter) * last.stride
    corner = [axis.span(position)[0] for axis, position in zip(outer_axes, outer, strict=True)]
    firsts = last.span(column.to(int32) + lang.iota(at.lanes))[0]
    best = _Best(k, outputs, pooling.flat((*corner, 0), x) + firsts, at.lanes)

    def scan(masked: bool) -> None:
        for row, _ in visit(k, outer_axes, outer):
            for tap in range(last.kernel):
                source = (*row, start + tap * last.dilation)
                mask = _inside(source[-1], loaded, width) if masked else None
                run = x.load(pooling.moved(at.coordinates, source), loaded, mask)
                value = lang.shuffle(run, run, range(0, loaded, last.stride))
                mask = _inside(source[-1], at.lanes, width, last.stride) if masked else None
                best.offer(value, pooling.flat(source, x) + steps, mask)

    _mask_edges(k, at, start, start + (last.extent - 1 + loaded), width, scan)
    best.store(at)


def _route_rows(
    k: Builder, at: Position, pooling: _Pooling, grad: TensorRef, indices: TensorRef, out: TensorRef
) -> None:
    """A run along a row. It loads a vector of windows, and repeats each of them stride times."""
    *outer_axes, last = pooling.axes
    assert isinstance(last, Slide)
    *outer, column = here = pooling.spatial(at.coordinates)
    own = pooling.flat(here, out) + lang.iota(at.lanes, pooling.counter)
    taps = range(0, last.extent, last.dilation)
    shifts = sorted({ceil_div(last.padding - tap, last.stride) for tap in taps})
    first, loaded, width = column // last.stride, at.lanes // last.stride, grad.shape[-1]
    repeats = [lane // last.stride for lane in range(at.lanes)]
    total = k.variable(0, widened(grad.dtype), at.lanes)

    def scan(masked: bool) -> None:
        for row, _ in visit(k, outer_axes, outer):
            for shift in shifts:
                source = pooling.moved(at.coordinates, (*row, first + shift))
                mask = _inside(source[-1], loaded, width) if masked else None
                runs = (
                    grad.load(source, loaded, mask),
                    indices.load(source, loaded, mask).to(own.dtype),
                )
                term, winner = (lang.shuffle(run, run, repeats) for run in runs)
                total.value += lang.where(winner == own, term, 0)

    _mask_edges(k, at, first + shifts[0], first + (shifts[-1] + loaded), width, scan)
    at.store(out, total.value)
