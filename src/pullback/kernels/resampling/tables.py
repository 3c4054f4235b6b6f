"""Tables of windows and weights: an axis's map as a banded matrix, and that matrix transposed.

Kernels that apply a table know nothing of the mode or the direction that it came from.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float32, float64, int32, int64
from pullback.kernels.common.mapping import Body, Position, cpu_lanes, launch_map
from pullback.kernels.resampling.maps import AxisMap, Readers, Windows
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import round_up

_FIRST, _COUNT, _WEIGHTS = range(3)
_COLUMN_MULTIPLE = 16
"""The lanes of the widest CPU, so that no vector of a table needs a mask."""
_ENTRY_COST = 8
"""Of one weight, in loads, as `launch_map` counts."""


class _Box(NamedTuple):
    """Marks a table whose one row of weights holds the weight of each output's whole window."""

    taps: Any
    transposed: bool


class Table(NamedTuple):
    """A column for each result: the first element that it reads, how many, and their weights.

    The weights are stored as bits, so that a table takes one of a GPU's few buffers, and are
    finite past the count. The last column is repeated to fill a whole number of vectors.
    """

    cells: Any
    """An `Operand` in a planner, and a `TensorRef` in a kernel."""
    unrolled: int = 0
    """If not 0, kernels visit this many taps under masks, in place of a loop."""
    box: _Box | None = None

    @property
    def taps(self) -> Any:
        if self.box is None:
            return self.cells.shape[0] - _WEIGHTS
        return self.box.taps.value if isinstance(self.box.taps, Scalar) else self.box.taps

    @property
    def dtype(self) -> DType:
        return float64 if self.cells.dtype is int64 else float32

    def first(self, result: Value, lanes: int = 1) -> Value:
        return self._load(_FIRST, result, lanes).to(result.dtype)

    def length(self, result: Value, lanes: int = 1) -> Value:
        return self._load(_COUNT, result, lanes).to(result.dtype)

    def weight(self, result: Value, tap: Term, mask: Value | None = None) -> Value:
        if self.box is None:
            return self._load(_WEIGHTS + tap, result, mask=mask).bitcast(self.dtype)
        if self.box.transposed:
            result = lang.minimum(self.first(result) + tap, self.cells.shape[1] - 1)
        return self._load(_WEIGHTS, result).bitcast(self.dtype)

    def _load(self, row: Term, column: Value, lanes: int = 1, mask: Value | None = None) -> Value:
        cells: TensorRef = self.cells
        return cells.load((row, column), lanes, mask)


class Tap(NamedTuple):
    offset: Value
    weight: Value
    mask: Value | None


def taps(
    k: Builder, x: TensorRef, tables: Sequence[Table | None], at: Sequence[Value], dtype: DType
) -> Iterator[Tap]:
    """Loops over the elements of `x` that the result at these first coordinates reads."""
    starts = [table.first(c) if table else c for table, c in zip(tables, at, strict=True)]
    axes = [
        _AxisTaps(table, result, stride)
        for table, result, stride in zip(tables, at, x.strides, strict=False)
        if table
    ]

    def visit(depth: int, outer: Tap) -> Iterator[Tap]:
        if depth == len(axes):
            yield outer
            return
        for offset, weight, mask in axes[depth].visit(k):
            both = mask if outer.mask is None else lang.all_of([outer.mask, mask])
            yield from visit(depth + 1, Tap(outer.offset + offset, outer.weight * weight, both))

    return visit(0, Tap(x.offset(starts), lang.constant(1, dtype), None))


class _AxisTaps:
    """One axis of `taps`. It reads what it can of its table before any loop starts."""

    def __init__(self, table: Table, result: Value, stride: Value) -> None:
        self.table, self.result, self.stride = table, result, stride
        self.count = table.length(result)
        self.unrolled = [
            Tap(tap * stride, table.weight(result, tap, tap < table.taps), tap < self.count)
            for tap in range(table.unrolled)
        ]

    def visit(self, k: Builder) -> Iterator[Tap]:
        if self.unrolled:
            yield from self.unrolled
            return
        for tap in k.range(self.count):
            yield Tap(tap * self.stride, self.table.weight(self.result, tap), None)


def plan_tables(
    p: PlanBuilder, maps: Sequence[AxisMap], dtype: DType, *, transposed: bool
) -> list[Table]:
    """The table of each map, with weights of `dtype`: one launch, and one more to transpose."""

    def allocate(axis: AxisMap, *, transposed: bool) -> Operand:
        rows = axis.reach(1, transposed=transposed)
        columns = axis.inputs if transposed else axis.outputs
        if axis.is_deep_box:
            rows, columns = 1, max(columns, axis.outputs)
        shape = (_WEIGHTS + rows, round_up(columns, _COLUMN_MULTIPLE))
        return p.empty(shape, int64 if dtype is float64 else int32)

    def launch(body: Body, tables: Sequence[Operand], *args: object) -> None:
        rows, columns = map(max, zip(*(table.shape for table in tables), strict=True))
        lanes = cpu_lanes(p.target, dtype)
        launch_map(p, body, (columns,), tables, *args, lanes=lanes, cost=_ENTRY_COST * rows)

    tables = [allocate(axis, transposed=False) for axis in maps]
    launch(_tabulate, tables, [axis.windows(dtype) for axis in maps])
    if transposed:
        originals, tables = tables, [allocate(axis, transposed=True) for axis in maps]
        launch(_transpose_tables, tables, originals, [axis.readers() for axis in maps])
    boxes = (_Box(Scalar(axis.reach(1, transposed=transposed)), transposed) for axis in maps)
    return [
        Table(cells, box=box if axis.is_deep_box else None)
        for cells, box, axis in zip(tables, boxes, maps, strict=True)
    ]


def _store(table: TensorRef, at: Position, row: Term, value: Value) -> None:
    is_weight = value.dtype.is_floating_point
    table.store((row, *at.coordinates), value.bitcast(table.dtype) if is_weight else value)


def _tabulate(
    k: Builder, at: Position, tables: Sequence[TensorRef], maps: Sequence[Windows]
) -> None:
    """Each lane fills one column of every table: it sums its weights, and then scales them."""
    if at.mask is not None:
        return  # Tables are whole vectors wide.
    for table, windows in zip(tables, maps, strict=True):
        with k.when(at.coordinates[0] < table.shape[1]):
            _fill_column(k, at, table, windows)


def _fill_column(k: Builder, at: Position, table: TensorRef, windows: Windows) -> None:
    output = lang.minimum(at.last.to(int32), windows.outputs - 1)
    first, end = windows.bounds(output)
    weigh = windows.weigher(output)
    _store(table, at, _FIRST, first)
    _store(table, at, _COUNT, end - first)

    def weights() -> Iterator[tuple[Value, Value]]:
        for tap in k.range(Table(table).taps):
            source = first + tap.to(int32)
            yield tap, lang.where(source < end, weigh(source), 0)

    total = k.variable(0, windows.shrink.dtype, at.lanes)
    for _, weight in weights():
        total.value += weight
    divisor = windows.scale(output, total.value)
    for tap, weight in weights():
        _store(table, at, _WEIGHTS + tap, weight / divisor)


def _transpose_tables(
    k: Builder,
    at: Position,
    tables: Sequence[TensorRef],
    originals: Sequence[TensorRef],
    maps: Sequence[Readers],
) -> None:
    """Each lane finds the outputs that read one input, and copies the weights that they give it."""
    if at.mask is not None:
        return  # Tables are whole vectors wide.
    for table, original, readers in zip(tables, originals, maps, strict=True):
        with k.when(at.coordinates[0] < table.shape[1]):
            _transpose_column(k, at, table, original, readers)


def _transpose_column(
    k: Builder, at: Position, table: TensorRef, original: TensorRef, readers: Readers
) -> None:
    """Windows only move forwards, so those that hold an input are a run.

    The original settles where that run starts and ends, which makes the transpose exact.
    """
    source = lang.minimum(at.last.to(int32), readers.inputs - 1)

    def look_up(row: int, output: Value) -> Value:
        column = lang.minimum(output, readers.outputs - 1)
        return original.buffer.gather(original.offset((row,)), column).to(int32)

    def settle(estimate: Value, edge: Callable[[Value], Value]) -> Value:
        return lang.minimum(estimate + (edge(estimate) <= source).to(int32), readers.outputs)

    ended, begun = readers.estimates(source)
    first = settle(ended, lambda output: look_up(_FIRST, output) + look_up(_COUNT, output))
    end = settle(begun, lambda output: look_up(_FIRST, output))
    _store(table, at, _FIRST, first)
    _store(table, at, _COUNT, end - first)
    if readers.is_deep_box:
        output = lang.minimum(at.last.to(int32), readers.outputs - 1)
        _store(table, at, _WEIGHTS, original.buffer.gather(original.offset((_WEIGHTS,)), output))
        return
    for tap in k.range(Table(table).taps):
        output = first + tap.to(int32)
        row = (_WEIGHTS + source - look_up(_FIRST, output)).to(k.index)
        bits = original.buffer.gather(0, row * original.strides[0] + output, output < end)
        _store(table, at, _WEIGHTS + tap, bits)
