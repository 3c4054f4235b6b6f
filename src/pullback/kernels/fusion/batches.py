"""One launch for the same formula on many tensors, such as the parameters of a model."""

import itertools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.kernels.common.mapping import GROUP_THREADS, TASK_ELEMENTS, constants_of
from pullback.kernels.fusion.maps import result_order, run_map, widest_dtype
from pullback.lang import Builder, Value
from pullback.ops.fusion import Formula, Map, Maps
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

_MOST_BUFFERS = 256
"""Their addresses must fit the 4 KiB of a CUDA launch's arguments, beside the sizes."""
_MOST_MEMBERS = 32
"""In a launch. Each group picks its buffers from all of theirs."""
_GPU_STEPS = 4
"""Vectors for each thread, over which it spreads the cost of that picking."""


class _Member(NamedTuple):
    op: Map
    inputs: Sequence[Operand]
    outputs: list[Operand]

    @property
    def is_flat(self) -> bool:
        """Whether one index serves all its tensors but the scalars."""
        order, shape = self.outputs[0].order, self.op.shape
        streams = [x for x in self.inputs if x.size > 1]
        return all(x.shape == shape and x.is_dense(order) and x.aligned for x in streams)


class _Column(NamedTuple):
    """One input or output of every member, or the one tensor that they share."""

    tensors: Sequence[Any]
    is_scalar: bool


def plan_maps(p: PlanBuilder, op: Maps, *inputs: Operand) -> list[Operand]:
    members, given = [], iter(inputs)
    for each in op.members:
        own = [next(given) for _ in each.placed]
        order = result_order(each, own)
        members.append(_Member(each, own, [p.empty(each.shape, d, order) for d in each.dtypes]))
    flat = [member for member in members if member.is_flat and p.target.has_addresses]
    for member in members:
        if len(flat) < 2 or not member.is_flat:
            run_map(p, *member)
    if len(flat) >= 2:
        apart = sum(len(set(column)) > 1 for column in zip(*(x.inputs for x in flat), strict=True))
        most = min(_MOST_MEMBERS, _MOST_BUFFERS // (apart + len(flat[0].outputs)))
        count = even_share(len(flat), max(most, 1))
        for start in range(0, len(flat), count):
            _launch(p, flat[start : start + count])
    return [out for member in members for out in member.outputs]


def _column(tensors: Sequence[Operand]) -> _Column:
    is_scalar = all(x.size == 1 for x in tensors)
    if len(set(tensors)) == 1:
        tensors = tensors[:1]
    return _Column([x.with_axes([(x.size, 1)]) for x in tensors], is_scalar)


def _launch(p: PlanBuilder, members: Sequence[_Member]) -> None:
    first, threads = members[0].op, GROUP_THREADS if p.target.is_gpu else 1
    lanes = p.target.register_lanes(widest_dtype(first))
    chunk = threads * lanes * _GPU_STEPS if p.target.is_gpu else TASK_ELEMENTS
    sizes = [prod(member.op.shape) for member in members]
    *starts, groups = itertools.accumulate((ceil_div(size, chunk) for size in sizes), initial=0)
    p.launch(
        _batch,
        groups,
        first.formula,
        [_column(tensors) for tensors in zip(*(x.inputs for x in members), strict=True)],
        list(zip(*(constants_of(x.op) for x in members), strict=True)),
        [_column(tensors) for tensors in zip(*(x.outputs for x in members), strict=True)],
        scalars(starts),
        scalars(sizes),
        Scalar(chunk),
        lanes,
        threads=threads,
        name=f"batch_{first.formula.name}",
    )


def _batch(
    k: Builder,
    formula: Formula,
    inputs: Sequence[_Column],
    constants: Sequence[Sequence[Value]],
    outputs: Sequence[_Column],
    starts: Sequence[Value],
    sizes: Sequence[Value],
    chunk: Value,
    lanes: int,
) -> None:
    """A group finds its member, picks that one's buffers and numbers, and sweeps one chunk."""
    reached = [k.group >= start for start in starts[1:]]

    def pick(values: Sequence[Value]) -> Value:
        chosen = values[0]
        for condition, value in zip(reached, values[1:], strict=True):
            chosen = lang.where(condition, value, chosen)
        return chosen

    def pick_buffer(tensors: Sequence[TensorRef]) -> lang.Buffer:
        return tensors[0].buffer.unless(zip(reached, (x.buffer for x in tensors[1:]), strict=False))

    sources = [pick_buffer(x.tensors)[0] if x.is_scalar else pick_buffer(x.tensors) for x in inputs]
    targets, numbers = [pick_buffer(x.tensors) for x in outputs], list(map(pick, constants))
    first = (k.group - pick(starts)) * chunk
    end = lang.minimum(first + chunk, pick(sizes))

    def apply(index: Value, mask: Value | None) -> None:
        wide = k.target.is_gpu
        loaded = [
            x if isinstance(x, Value) else x.load(index, lanes, mask, aligned=wide) for x in sources
        ]
        for out, value in zip(targets, formula(*loaded, *numbers), strict=True):
            out.store(index, value.splat(lanes), mask, aligned=wide)

    own = first + k.thread * lanes if k.target.is_gpu else first
    for index in k.range(own, end, k.threads * lanes):
        with k.when(index + lanes <= end):
            apply(index, None)
        with k.otherwise():
            apply(index, lang.first_lanes(lanes, end - index))
