"""Planners, and the builder with which they choose an op's kernels.

A planner is `plan(p, op, *inputs)`. It allocates with `p.empty`, launches with `p.launch`, may
plan other ops with `p.apply`, and returns the operands that hold its results. What it chooses
depends on nothing but the op, the layouts and `p.target`, which is what makes results repeat.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from pullback.backends import Device, Layout
from pullback.backends.array import dense_strides, reach
from pullback.backends.cache import LOADED_KERNELS
from pullback.dtypes import DType, int32, int64
from pullback.errors import ShapeError
from pullback.graph import Op, Shape
from pullback.lang import Builder, Kernel, Target
from pullback.lang.checking import CheckingBuilder
from pullback.ops.movement import Copy, Reshape
from pullback.planning.arguments import LaunchValues, declare
from pullback.planning.operand import Operand

Planner = Callable[..., Operand | Sequence[Operand]]
KernelFunction = Callable[..., None]
Planners = Mapping[type, Planner]
Places = Callable[[int, Shape], Operand | None]
"""Gives for a result, by its number and order, a view with gaps in which it had better lie."""

# Kernels round sizes up to whole tiles, so they need some room below 2**31.
NARROW_INDEX_LIMIT = 2**31 - 2**24


def nowhere(number: int, order: Shape) -> None:
    """The `Places` of an op whose results may lie anywhere."""


def find_planner(planners: Planners, kind: type[Op]) -> Planner | None:
    """The planner of this class of op, or else of its nearest base."""
    return next((planners[base] for base in kind.__mro__ if base in planners), None)


class PlannedLaunch(msgspec.Struct, eq=False):
    """What `PlanBuilder.launch` was given. Fusion may rewrite it, so its kernel is built late."""

    function: KernelFunction
    groups: int
    args: tuple[object, ...]
    threads: int
    name: str
    values: LaunchValues
    build: Callable[[], Kernel]
    _kernel: Kernel | None = None
    is_shareable: bool = False

    @property
    def kernel(self) -> Kernel:
        if self._kernel is None:
            self._kernel = self.build()
        return self._kernel

    def updating(self, pairs: tuple[tuple[int, int], ...]) -> PlannedLaunch:
        """The launch for outputs that may lie where its inputs do; see `Kernel.updates`."""
        return msgspec.structs.replace(self, _kernel=_updating(self.kernel, pairs))


@functools.lru_cache(LOADED_KERNELS)
def _updating(kernel: Kernel, pairs: tuple[tuple[int, int], ...]) -> Kernel:
    return dataclasses.replace(kernel, updates=pairs)


class PlanBuilder:
    """Collects the allocations and launches of one plan. By convention it is called `p`."""

    def __init__(self, device: Device, planners: Planners) -> None:
        self.device = device
        self._planners = planners
        self.target = device.target
        self.slots: list[Operand] = []
        """The whole of each of the plan's arrays: those given, and then those allocated."""
        self.given = 0
        self.launches: list[PlannedLaunch] = []
        self.precision = "highest"
        """A planner whose kernels round their inputs, as TF32 does, says so here."""

    def argument(self, layout: Layout) -> Operand:
        """An array that the plan is given each time it runs. These come before any allocation."""
        self.given += 1
        return self._slot(layout.dtype, layout.shape, layout.strides, layout.aligned)

    def empty(self, shape: Shape, dtype: DType, order: Shape | None = None) -> Operand:
        """Fresh, dense, aligned memory: a result if the planner returns it, else workspace."""
        return self._slot(dtype, shape, dense_strides(shape, order), True)

    def _slot(self, dtype: DType, shape: Shape, strides: Shape, aligned: bool) -> Operand:
        self.slots.append(Operand(len(self.slots), dtype, shape, strides, 0, aligned))
        return self.slots[-1]

    def outputs(self, op: Op, *inputs: Operand, **options: Places) -> Sequence[Operand]:
        """Checks and plans `op`. A planner never sees an op whose results are all empty."""
        types = op.output_types(*inputs)
        for output in types:
            self.device.check_dtype(output.dtype)
        if all(0 in output.shape for output in types):
            return [self.empty(*output) for output in types]
        plan = find_planner(self._planners, type(op))
        assert plan is not None, f"{op.name} has no planner"
        planned = plan(self, op, *inputs, **options)
        results = [planned] if isinstance(planned, Operand) else planned
        assert [(x.shape, x.dtype) for x in results] == list(types), f"{op} was planned wrongly"
        return results

    def apply(self, op: Op, *inputs: Operand) -> Operand:
        """The one output of `op`."""
        (output,) = self.outputs(op, *inputs)
        return output

    def packed(self, x: Operand, order: Shape | None = None) -> Operand:
        """`x` without gaps and with its axes in `order`, copied only if it is not so already."""
        return self.apply(Copy(tuple(range(x.rank)) if order is None else order), x)

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        """`x` in another shape, copied only if strides cannot express it."""
        return self.apply(Reshape(shape), x)

    def launch(
        self, function: KernelFunction, groups: int, *args: object, threads: int = 1, name: str = ""
    ) -> None:
        """Runs the kernel `function(k, *args)` for each of `groups` CPU tasks or GPU workgroups.

        `planning.arguments` says how the arguments arrive. Memory that the kernel writes must be
        reached through one argument only. Launches run in order, and each sees all before it.
        """
        if groups == 0:
            return
        values = LaunchValues(largest_index=groups * threads)
        signature = values.take(args)
        name = name or function.__name__.strip("_")
        index = self._index_dtype(name, values.largest_index)
        if self.target.is_checked:
            values.numbers += [n for x in reversed(values.operands) for n in self._bounds(x)]
        build = functools.partial(_build, function, signature, name, self.target, index, threads)
        self.launches.append(PlannedLaunch(function, groups, args, threads, name, values, build))

    def share_last_launch(self) -> None:
        """It fills its second tensor from its first, and nothing else will write to either.

        So a program that repeats it, as for a weight that is used in a loop, can run it once.
        """
        self.launches[-1].is_shareable = True

    def _bounds(self, x: Operand) -> list[int]:
        """The indices, from the first element of `x`, that lie within the tensor that it views."""
        whole = self.slots[x.slot]
        ends = reach(whole.shape, whole.strides)
        return [end * whole.dtype.itemsize // x.dtype.itemsize - x.offset for end in ends]

    def _index_dtype(self, name: str, largest: int) -> DType:
        if self.target.is_gpu and largest < NARROW_INDEX_LIMIT:
            return int32
        if not self.target.has_wide_indices:
            raise ShapeError(
                f"{name}: {self.device.name} indexes at most {NARROW_INDEX_LIMIT:,} elements; "
                f"this needs {largest:,}"
            )
        return int64


@functools.lru_cache(LOADED_KERNELS)
def _build(
    function: KernelFunction, signature: Any, name: str, target: Target, index: DType, threads: int
) -> Kernel:
    builder = (CheckingBuilder if target.is_checked else Builder)(name, target, index, threads)
    return builder.build(lambda k: function(k, *declare(k, signature)))
