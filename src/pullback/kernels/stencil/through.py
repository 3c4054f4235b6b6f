"""The last pass of a stencil: along z, through the epilogue, and to memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType
from pullback.kernels.common.mapping import Position
from pullback.kernels.stencil.group import Cell, Group, Place, Tensors, Weight, accumulated
from pullback.lang import Term, Value
from pullback.ops.fusion import Formula, rounded

_FOLD = 16
"""Threads that each add up a part of a workgroup's total."""


class Epilogue(NamedTuple):
    formula: Formula
    feeds: Sequence[int | None]
    inputs: Tensors
    constants: Sequence[Any]
    outputs: Tensors
    """For the first results. The rest are summed."""
    total_dtype: DType
    factors: Sequence[Any]
    partial_sums: Any
    """A row for each total, in which the groups take turns."""


class Through:
    """A GPU thread has the same few cells in every plane, so its waiting sums stay in registers."""

    def __init__(self, g: Group, epilogue: Epilogue) -> None:
        self._g, self._epilogue, k, tile = g, epilogue, g.k, g.room.tile
        self._inputs, self._outputs = epilogue.inputs.open(), epilogue.outputs.open()
        self._cells = list(g.cells(1, 1)) if g.is_gpu else []
        count = len(self._cells) or tile.rows * tile.columns
        size = count * g.room.pending
        self._pending = k.local(g.room.dtype, max(size, 1))
        for at in range(size) if g.is_gpu or not size else k.range(0, size, g.lanes):
            self._pending.store(at, lang.constant(0, g.room.dtype, g.lanes))
        self._totals = [k.variable(0, factor.dtype, g.lanes) for factor in epilogue.factors]

    def begin(self, step: Term) -> None:
        """A GPU loads the epilogue's inputs before the other passes, which hide the wait."""
        g = self._g
        self._plane = g.corner[0] + step - (g.room.taps[0] - 1)
        self._early = []
        for cell in self._cells:
            axes = zip(self._place(cell), g.walk.sizes, strict=True)
            inside = (lang.clamp(at, 0, size - 1) for at, size in axes)
            self._early.append(self._load(Position((*g.image, *inside), 1, None)))

    def run(self) -> None:
        g, k = self._g, self._g.k
        is_due = lang.all_of([self._plane >= g.corner[0]] * g.is_sliding)
        for cell, loaded in zip(self._cells, self._early, strict=True):
            with g.only_if(cell.is_live):
                found, at = self._slide(cell), Position((*g.image, *self._place(cell)), 1, None)
                with k.when(is_due & (cell.row < g.extent[1]) & (cell.column < g.extent[2])):
                    self._finish(at, found, loaded)
        for cell in () if g.is_gpu else g.cells(1, g.lanes):
            found, place, left = self._slide(cell), self._place(cell), g.extent[2] - cell.column
            g.prefetch(self._inputs + self._outputs, place)
            cases = (left >= g.lanes, None), (left < g.lanes, lang.first_lanes(g.lanes, left))
            for holds, mask in cases:
                with k.when(is_due & holds):
                    at = Position((*g.image, *place), g.lanes, mask)
                    self._finish(at, found, self._load(at))

    def _place(self, cell: Cell) -> Place:
        return self._plane, self._g.corner[1] + cell.row, self._g.corner[2] + cell.column

    def _load(self, at: Position) -> list[Value]:
        return [at.load(x) if x.shape else x.load(()) for x in self._inputs]

    def _slide(self, cell: Cell) -> list[Value]:
        """Moves each waiting sum on by a tap, and returns those that have now had them all."""
        g, depth, found = self._g, self._g.room.taps[0], []
        lines = [] if g.room.is_dense else g.lines(0)
        for number, field in enumerate(g.fields):
            terms = self._terms(number, cell, lines[number] if lines else None)
            start = (cell.number * g.room.pending + number * (depth - 1)) * g.lanes
            earlier = None
            for tap in range(field.skips[0], depth - 1):
                total = accumulated(earlier, *terms[tap])
                earlier = self._pending.load(start + tap * g.lanes, g.lanes)
                self._pending.store(start + tap * g.lanes, total)
            total = accumulated(earlier, *terms[-1])
            found.append(rounded(total if field.gain is None else total * field.gain, g.dtype))
        return found

    def _terms(
        self, number: int, cell: Cell, line: list[Weight] | None
    ) -> list[tuple[Weight, Any]]:
        """What this plane adds through each tap. A dense filter has no line, and has weighed it."""
        g, field = self._g, self._g.fields[number]
        count = 1 if line else field.factors[0][0].taps[0]
        planes = [g.filtered.load(g.filtered_at(number, at, cell), g.lanes) for at in range(count)]
        if line:
            return [(weight, planes[0]) for weight in line]
        terms: list[tuple[Weight, Any]] = [(None, None)] * g.room.taps[0]
        terms[field.skips[0] : field.skips[0] + count] = [(1, plane) for plane in planes]
        return terms

    def _finish(self, at: Position, found: Sequence[Value], loaded: Sequence[Value]) -> None:
        epilogue, others = self._epilogue, iter(loaded)
        inputs = [next(others) if number is None else found[number] for number in epilogue.feeds]
        results = epilogue.formula(*inputs, *epilogue.constants)
        for out, value in zip(self._outputs, results, strict=False):
            at.store(out, value)
        for total, value in zip(self._totals, results[len(self._outputs) :], strict=True):
            term = rounded(value, epilogue.total_dtype).to(total.register.dtype)
            total.value += term if at.mask is None else lang.where(at.mask, term, 0.0)

    def leave_totals(self) -> None:
        g, k, epilogue = self._g, self._g.k, self._epilogue
        for row, (total, factor) in enumerate(zip(self._totals, epilogue.factors, strict=True)):
            found = _sum_of_threads(g, total.value) if g.is_gpu else lang.fold_lanes(total.value)
            with g.only_if(lang.all_of([k.thread == 0] * g.is_gpu)):
                epilogue.partial_sums.store((row, k.group), found * factor)


def _sum_of_threads(g: Group, value: Value) -> Value:
    """For the first thread. It goes through the array that the passes have finished with."""
    k, count = g.k, g.k.threads
    k.barrier()
    g.staged[k.thread] = value
    for stride in (_FOLD, 1):
        k.barrier()
        with k.when(k.thread < stride):
            parts = [g.staged[k.thread + at] for at in range(0, count, stride)]
            g.staged[k.thread] = lang.fold_lanes(lang.pack(parts))
        count = stride
    return g.staged.load(0, 1, k.thread == 0)
