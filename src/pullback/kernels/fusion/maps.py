"""The kernel of a fused map."""

import collections
from collections.abc import Sequence
from itertools import compress
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.graph import Shape
from pullback.kernels.common.mapping import (
    SHORT_ROW,
    Position,
    constants_of,
    fitting_lanes,
    launch_map,
)
from pullback.kernels.pointwise.elementwise import launch_formula
from pullback.lang import Builder, Value
from pullback.ops.fusion import Formula, Map, Window
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import Places, PlanBuilder, nowhere
from pullback.planning.operand import Operand


def plan_map(p: PlanBuilder, op: Map, *inputs: Operand, places: Places = nowhere) -> list[Operand]:
    order = result_order(op, inputs)
    outputs = [places(n, order) or p.empty(*x, order) for n, x in enumerate(op.output_types())]
    run_map(p, op, inputs, outputs)
    return outputs


def run_map(p: PlanBuilder, op: Map, inputs: Sequence[Operand], outputs: list[Operand]) -> None:
    if op.windows:
        _launch_windowed(p, op, inputs, outputs)
    else:
        arguments: list[Operand | Scalar] = [*inputs, *constants_of(op)]
        launch_formula(p, op.formula, widest_dtype(op), arguments, outputs, op.formula.name)


def widest_dtype(op: Map) -> DType:
    return max([float32, *(step.compute for step in op.formula.steps)], key=lambda d: d.itemsize)


def result_order(op: Map, inputs: Sequence[Operand]) -> Shape:
    """The order in memory that most of the full-sized inputs have, or else the largest one's."""
    shapes = (op.shape if window is None else op.windows[window].shape for window in op.placed)
    views = [x.expand(shape) for x, shape in zip(inputs, shapes, strict=True)]
    if votes := collections.Counter(x.order for x in views if not x.is_broadcast):
        return votes.most_common(1)[0][0]
    largest = max(views, key=lambda x: prod(compress(x.shape, x.strides)), default=None)
    return tuple(range(len(op.shape))) if largest is None else largest.order


class _Input(NamedTuple):
    data: Any
    window: int | None
    aligned: bool


def _launch_windowed(
    p: PlanBuilder, op: Map, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> None:
    """Windows keep axes from merging, so this walks the axes as they are."""
    order = [axis for axis in outputs[0].order if op.shape[axis] > 1] or [0]
    if op.shape[order[-1]] < SHORT_ROW and not p.target.is_gpu:
        order.sort(key=op.shape.__getitem__)
    outputs = [x.permute(order) for x in outputs]
    lanes = p.target.register_lanes(widest_dtype(op))
    lanes = lanes if p.target.is_gpu else fitting_lanes(lanes, outputs[0].shape)
    if p.target.is_gpu and not all(x.has_aligned_vectors(lanes) for x in outputs):
        lanes = 1
    sources = []
    for x, number in zip(inputs, op.placed, strict=True):
        window = Window((0,) * len(op.shape), op.shape) if number is None else op.windows[number]
        view = x.expand(window.shape).permute(order) if x.size > 1 else x.with_axes([])
        is_wide = p.target.is_gpu and lanes > 1 and view.shape[-1:] == outputs[0].shape[-1:]
        sources.append(_Input(view, number, is_wide and view.has_aligned_vectors(lanes)))
    boxes = [
        (
            scalars(window.starts[axis] for axis in order),
            scalars(window.shape[axis] for axis in order),
            window.shape[order[-1]] == op.shape[order[-1]],
        )
        for window in op.windows
    ]
    arguments = (op.formula, sources, constants_of(op), boxes, outputs)
    launch_map(p, _windowed, outputs[0].shape, *arguments, lanes=lanes, name=op.formula.name)


def _windowed(
    k: Builder,
    at: Position,
    formula: Formula,
    inputs: Sequence[_Input],
    constants: Sequence[Value],
    boxes: Sequence[tuple[Sequence[Value], Sequence[Value], bool]],
    outputs: Sequence[TensorRef],
) -> None:
    """An input in a window is read with a mask. Whole rows keep one test for all their lanes."""
    places = [at.within(*box) for box in boxes]
    loaded = []
    for x, window, aligned in inputs:
        place = at if window is None else places[window]
        run = (place.coordinates, at.lanes, place.mask) if x.shape else ((),)
        place.fetch_ahead(x)
        loaded.append(x.load(*run, aligned=aligned))
    results = formula(*loaded, *constants, *(lang.all_of([place.mask]) for place in places))
    for out, value in zip(outputs, results, strict=True):
        at.store(out, value, aligned=k.target.is_gpu)
