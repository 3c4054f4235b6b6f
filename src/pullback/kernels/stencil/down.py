"""The first pass of a stencil: from memory, through the prologue, and along y."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32
from pullback.kernels.common.mapping import Position
from pullback.kernels.stencil.group import Cell, Group, Place, Tensors, Weight, accumulated
from pullback.lang import Term, Value
from pullback.ops.fusion import Formula, rounded
from pullback.ops.resampling import PadMode
from pullback.planning.arguments import TensorRef


class Prologue(NamedTuple):
    formula: Formula
    inputs: Tensors
    constants: Sequence[Any]


class Down:
    """A run of rows that lies inside the image takes a path with no tests.

    A GPU that slides has one path, and loads each plane a step early, since a workgroup that waits
    at barriers has nothing else to hide that time.
    """

    def __init__(self, g: Group, prologue: Prologue) -> None:
        self._g, self._prologue, self._inputs = g, prologue, prologue.inputs.open()
        self._ahead: dict[Term, list[list[lang.Variable]]] = {}
        for cell in self._cells() if g.is_gpu and g.is_sliding else ():
            rows = map(self._load, self._places(0, cell))
            self._ahead[cell.number] = [[g.k.variable(x) for x in row] for row in rows]

    def run(self, step: Term) -> None:
        for cell in self._cells():
            (self._from_ahead if self._ahead else self._from_memory)(step, cell)

    def _cells(self) -> Iterator[Cell]:
        g, taps = self._g, self._g.room.taps
        halo = ((taps[1] - 1) * g.room.is_dense, taps[2] - 1)
        for cell in g.cells(g.room.tile.down, g.lanes, halo):
            with g.only_if(cell.is_live):
                yield cell

    def _places(self, step: Term, cell: Cell) -> list[Place]:
        """Where the rows of a run lie in the inputs."""
        g, room = self._g, self._g.room
        starts = zip(g.corner, g.walk.before, (step, cell.row, cell.column), strict=True)
        z, y, x = (corner - before + offset for corner, before, offset in starts)
        halo = 0 if room.is_dense else room.taps[1] - 1
        return [(z, y + row, x) for row in range(room.tile.down + halo)]

    def _from_memory(self, step: Term, cell: Cell) -> None:
        g, room, places = self._g, self._g.room, self._places(step, cell)
        first, size = places[0], (1, len(places), g.lanes)
        if g.is_gpu:  # It asks about the whole tile, so that its threads agree.
            first = (first[0], first[1] - cell.row, first[2] - cell.column)
            size = (1, room.staged_rows + len(places) - room.tile.down, room.staged_pitch)
        for place in places[-room.tile.down :]:
            g.prefetch(self._inputs, place)
        spans = zip(first, size, g.walk.input_sizes, strict=True)
        with g.k.when(lang.all_of((start >= 0) & (start + n <= end) for start, n, end in spans)):
            self._filter(cell, (self._fields(self._load_inside(at)) for at in places))
        with g.k.otherwise():
            self._filter(cell, (self._padded(at, self._load(at)) for at in places))

    def _from_ahead(self, step: Term, cell: Cell) -> None:
        held = self._ahead[cell.number]
        rows = zip(self._places(step, cell), held, strict=True)
        self._filter(cell, (self._padded(at, [x.value for x in row]) for at, row in rows))
        for place, row in zip(self._places(step + 1, cell), held, strict=True):
            for variable, value in zip(row, self._load(place), strict=True):
                variable.value = value

    def _filter(self, cell: Cell, rows: Iterable[Sequence[Value]]) -> None:
        """Adds each row to the sums that it reaches, and stores each sum as it becomes whole."""
        g, high = self._g, self._g.room.tile.down
        lines: list[list[Weight]] = [[1]] * len(g.fields) if g.room.is_dense else g.lines(1)
        sums: list[list[Any]] = [[None] * high for _ in lines]
        for step, fields in enumerate(rows):
            for number, (value, line, own) in enumerate(zip(fields, lines, sums, strict=True)):
                done = step - len(line) + 1
                for at in range(max(done, 0), min(step + 1, high)):
                    own[at] = accumulated(own[at], line[step - at], value)
                if done >= 0:
                    g.staged.store(g.staged_at(number, cell.row, cell.column, done), own[done])

    def _load_inside(self, place: Place) -> list[Value]:
        at = Position((*self._g.image, *place), self._g.lanes, None)
        return [at.load(x) if x.shape else x.load(()) for x in self._inputs]

    def _axes(self, place: Place) -> list[tuple[Value, Value, PadMode]]:
        """For each axis: each lane's coordinate, the input's size, and what lies past that."""
        walk = self._g.walk
        *outer, (x, width, mode) = zip(place, walk.input_sizes, walk.modes, strict=True)
        return [*outer, (x.to(int32) + lang.iota(self._g.lanes), width.to(int32), mode)]

    def _load(self, place: Place) -> list[Value]:
        """From anywhere. Where the padding is zeros, `_padded` must still mask what it gives."""
        g, axes = self._g, self._axes(place)
        (z, y, x), (columns, width, mode) = (_folded(*axis) for axis in axes), axes[2]

        def load(tensor: TensorRef) -> Value:
            start = tensor.offset((*g.image, z, y))
            if not tensor.shape or tensor.strides[-1].constant == 0:
                return tensor.buffer[start]
            if g.lanes > 1 and mode == "constant":
                return tensor.buffer.load(start + place[2], g.lanes, lang.is_inside(columns, width))
            return tensor.buffer.gather(start, x)

        return [load(tensor) for tensor in self._inputs]

    def _fields(self, loaded: Sequence[Value]) -> list[Value]:
        values = self._prologue.formula(*loaded, *self._prologue.constants)
        return [rounded(value, self._g.dtype).splat(self._g.lanes) for value in values]

    def _padded(self, place: Place, loaded: Sequence[Value]) -> list[Value]:
        """The prologue need not give 0 for 0, so zeros are put in after it."""
        tests = [lang.is_inside(at, n) for at, n, mode in self._axes(place) if mode == "constant"]
        return [lang.where(lang.all_of(tests), value, 0.0) for value in self._fields(loaded)]


def _folded(index: Value, size: Value, mode: PadMode) -> Value:
    """The element that padding repeats at `index`. It is inside even where there is none."""
    if mode == "reflect":
        index = lang.minimum(abs(index), 2 * (size - 1) - index)
    elif mode == "circular":
        index = lang.where(index < 0, index + size, lang.where(index < size, index, index - size))
    return lang.clamp(index, 0, size - 1)
