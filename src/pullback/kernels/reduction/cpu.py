"""The CPU's schedules for one pass of a reduction."""

from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.common.mapping import TASK_ELEMENTS, Position, launch_map
from pullback.kernels.reduction.reducers import Reducer
from pullback.kernels.reduction.sweep import Axes, Run, Sink, Source, write
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share, round_up

_LEAST_ROWS = 64
"""Of a chunk of columns, so that its states are small beside what it reads."""
_SHORT_ROW = 128
_PANEL = 1024
"""The most columns whose totals a task keeps at once, in its nearest cache."""
_BAND = 8
"""How many rows are read side by side: few enough that the CPU sees each as a stream."""


class CpuPass:
    """Cuts the reduced axes into `splits` chunks of about a task's size, by shape alone.

    A chunk is a range of steps. Down columns a step is a row, and along rows it is a row of the
    last axis, or a piece of one that is long.
    """

    def __init__(
        self, p: PlanBuilder, reducer: Reducer, axes: Axes, inputs: Sequence[Operand]
    ) -> None:
        self._p, self._reducer, self._axes, self._inputs = p, reducer, axes, inputs
        self._steps, width = axes.counts(inputs[0].shape)[1], inputs[0].shape[-1]
        if axes.along_rows:
            self._piece = round_up(even_share(width, TASK_ELEMENTS), 64)
            self._steps = self._steps // width * ceil_div(width, self._piece)
            most = TASK_ELEMENTS // self._piece
        else:
            most = max(4 * TASK_ELEMENTS // width, _LEAST_ROWS)
        self._chunk = even_share(self._steps, most)
        self.splits = ceil_div(self._steps, self._chunk)
        self.splits_go_last = axes.along_rows

    def launch(self, sink: Sink, name: str) -> None:
        p, axes, shape = self._p, self._axes, self._inputs[0].shape
        sources = [Source.of(x, axes) for x in self._inputs]
        is_one_row = axes.along_rows and self._steps == 1 and shape[-1] <= _SHORT_ROW
        cut = (1, 1) if is_one_row else (Scalar(self._steps), Scalar(self._chunk))
        arguments = [self._reducer, axes, sources, sink, *cut]
        results, cost = (self.splits, *axes.split(shape)[0]), self._chunk
        if axes.along_rows:
            cost *= min(self._piece, shape[-1])
            vector = p.target.lanes(self._reducer.dtype)
            # Folding four vectors would take longer than reading a short row.
            lanes = 4 * vector if shape[-1] > _SHORT_ROW else vector
            arguments += [Scalar(self._piece), Scalar(ceil_div(shape[-1], self._piece)), lanes]
            launch_map(p, _rows, results, *arguments, lanes=1, cost=cost, name=name)
        else:
            full = p.target.lanes(float32)
            lanes = next((n for n in (4, full) if shape[-1] <= n), 2 * full)
            panel = round_up(even_share(shape[-1], _PANEL), lanes)
            panels = (*results[:-1], ceil_div(shape[-1], panel))
            band = _BAND if shape[-1] > lanes else self._chunk
            arguments += [lanes, Scalar(panel), Scalar(band)]
            launch_map(p, _columns, panels, *arguments, lanes=1, cost=cost * panel, name=name)


def _columns(
    k: Builder,
    at: Position,
    reducer: Reducer,
    axes: Axes,
    sources: Sequence[Source[TensorRef]],
    sink: Sink,
    steps: Value,
    chunk: Value,
    lanes: int,
    panel: Value,
    band: Value,
) -> None:
    """Crosses a panel of columns once for each band of rows, so that memory is read in order.

    Lanes lie along the last axis. Their totals are in registers within a band, and on the stack
    between bands.
    """
    split, *outer, number = at.coordinates
    first, end = split * chunk, lang.minimum((split + 1) * chunk, steps)
    shape = sources[0].view.shape
    width = lang.minimum(panel, shape[-1] - number * panel)
    saved = [k.local(reducer.dtype, _PANEL) for _ in reducer.empty_totals]

    def position(step: Value, column: Value, mask: Value | None) -> Position:
        reduced = lang.unravel(step, axes.split(shape)[1])
        return Position((*reduced, *outer, number * panel + column), lanes, mask)

    def add_band(top: Value, column: Value, mask: Value | None) -> None:
        run = Run(k, reducer, axes, sources, position(first, column, mask))
        with k.when(top > first):
            for total, array in zip(run.totals, saved, strict=True):
                total.value = array.load(column, lanes)
        for step in k.range(top, lang.minimum(top + band, end)):
            run.add(position(step, column, mask))
        with k.when(top + band < end):
            for total, array in zip(run.totals, saved, strict=True):
                array.store(column, total.value)
        with k.otherwise():
            place = Position((split, *outer, number * panel + column), lanes, mask)
            write(reducer, sink, place, run.close(end - first))

    for top in k.range(first, end, band):
        whole_end = width // lanes * lanes
        for column in k.range(0, whole_end, lanes):
            add_band(top, column, None)
        with k.when(whole_end < width):
            add_band(top, whole_end, lang.first_lanes(lanes, width - whole_end))


def _rows(
    k: Builder,
    at: Position,
    reducer: Reducer,
    axes: Axes,
    sources: Sequence[Source[TensorRef]],
    sink: Sink,
    steps: Value,
    chunk: Value,
    piece: Value,
    pieces: Value,
    lanes: int,
) -> None:
    """Sweeps each row with vectors of totals, and folds their lanes once for the chunk."""
    split, *kept = at.coordinates
    *outer_shape, width = axes.split(sources[0].view.shape)[1]
    is_one_row, zero = isinstance(steps, int), lang.constant(0, k.index)

    def locate(step: Value) -> tuple[tuple[Value, ...], Value]:
        if is_one_row:
            return (*kept, *[zero] * len(outer_shape)), zero
        *outer, number = lang.unravel(step, (*outer_shape, pieces))
        return (*kept, *outer), number * piece

    row, start = locate(split * chunk)
    run = Run(k, reducer, axes, sources, Position((*row, start), lanes, None))
    count = k.variable(0, k.index)
    first, end = split * chunk, lang.minimum((split + 1) * chunk, steps)
    for step in [zero] if is_one_row else k.range(first, end):
        row, start = locate(step)
        length = lang.minimum(piece, width - start)
        whole_end = start + length // lanes * lanes
        for column in k.range(start, whole_end, lanes):
            run.add(Position((*row, column), lanes, None))
        with k.when(length % lanes > 0):
            inside = lang.first_lanes(lanes, length % lanes)
            run.add(Position((*row, whole_end), lanes, inside))
        count.value += length
    write(reducer, sink, at, run.close(count.value))
