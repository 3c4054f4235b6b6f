"""Applying an op to tensors: find its plan, run it, record it. This is the eager hot path."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.autodiff import views
from pullback.autodiff.mode import GradMode, Observer, is_staging, mode, observed_by, restores_mode
from pullback.autodiff.record import new_record
from pullback.autodiff.varying import Varying, fixed, today
from pullback.backends import Array, Device, Layout, get_device
from pullback.compiler.lowering import has_planner
from pullback.compiler.program import compile_program
from pullback.compiler.runner import Runner, Watch, launching_runner, op_program, op_runner
from pullback.dtypes import DType, Number, default_dtype, float32, kind_of, widened
from pullback.errors import DeviceError, DTypeError, ShapeError
from pullback.graph import Op, Shape
from pullback.ops.checks import Checked
from pullback.ops.creation import Full
from pullback.ops.elementwise import Elementwise, result_dtype
from pullback.ops.logic import Cast
from pullback.ops.movement import Detach, Transfer
from pullback.ops.rules import Composite
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap

_CACHED_PLANS = 8192
_NO_INPUT = object()


def apply(op: Op, a: Tensor, b: Any = _NO_INPUT, *more: Tensor) -> Tensor:
    """The one output of `op`.

    Most calls have one or two tensors with no links, and no one watches. For those this is
    `apply_all` without its loops, which would take a third of a small op's time.
    """
    if not isinstance(a, Tensor) or a._link is not None or mode.observers or mode.executor:
        return apply_all(op, (a,) if b is _NO_INPUT else (a, b, *more))[0]
    x = a._array
    layouts: tuple[Layout, ...]
    if b is _NO_INPUT:
        arrays, layouts, edges = [x], (x.layout,), [a._edge]
    elif isinstance(b, Tensor) and b._link is None and not more:
        if (y := b._array).layout.device is not x.layout.device:
            return apply_all(op, (a, b))[0]
        arrays, layouts, edges = [x, y], (x.layout, y.layout), [a._edge, b._edge]
    else:
        return apply_all(op, (a, b, *more))[0]
    results = _runner(op, layouts)(arrays)
    is_tracked = (edges[0] or edges[-1]) and mode.grad_enabled and type(op) is not Detach
    if is_tracked and results[0].layout.dtype.is_floating_point:
        return wrap(results[0], (new_record(op, edges, layouts, arrays, results), 0))
    return wrap(results[0])


def apply_all(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """All outputs of `op`, which has at least one input."""
    arrays, layouts, edges, follows = [], [], [], False
    if (executor := mode.executor) is not None:
        check_tensor(op.name, *inputs)
        inputs = [executor.stand_in(x) for x in inputs]
    try:
        for x in inputs:
            if x._link is not None and views.refresh(x):
                follows = True
            array = x._array
            arrays.append(array)
            layouts.append(array.layout)
            edges.append(x._edge)
    except AttributeError:
        raise not_a_tensor(op.name, x) from None
    first_seen = 0
    try:
        if (observers := mode.observers) and (first_seen := _claimed(op, arrays, observers)):
            with observed_by(observers[: first_seen - 1]):
                results = observers[first_seen - 1].run(op, inputs)
        elif executor is None:
            results = _runner(op, tuple(layouts))(arrays)
        else:
            results = executor.run(op, arrays, _common_device(op, layouts))
    except DeviceError:
        if (moved := _beside_a_gpu(op, inputs)) is None:
            raise
        return apply_all(op, moved)
    outputs = [wrap(results[0])] if len(results) == 1 else list(map(wrap, results))
    if any(edges) and mode.grad_enabled and type(op) is not Detach:
        record = None
        for i, output in enumerate(outputs):
            if output._array.layout.dtype.is_floating_point:
                record = record or new_record(op, edges, layouts, arrays, results)
                output._edge = (record, i)
    if observers:
        _notify(op, inputs, outputs, first_seen)
    if follows:
        views.follow(op, inputs, outputs)
    return outputs


def create(op: Op, device: Device) -> Tensor:
    """The output of an op that has no inputs."""
    executor = mode.executor
    output = wrap((executor.run(op, [], device) if executor else _creator(op, device)([]))[0])
    if mode.observers:
        _notify(op, (), [output])
    return output


def _claimed(op: Op, arrays: list[Array], observers: tuple[Observer, ...]) -> int:
    """How many observers there are up to the innermost that claims `op`; 0 if none does."""
    depths = range(len(observers), 0, -1)
    return next((depth for depth in depths if observers[depth - 1].claims(op, arrays)), 0)


def _beside_a_gpu(op: Op, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """As in PyTorch, an elementwise op takes 0-d tensors from the CPU. None if that is no help."""
    devices = {x.device for x in inputs if x.shape or x.device != "cpu"}
    if not isinstance(op, Elementwise | Checked) or len(devices) != 1:
        return None
    move = Transfer("cpu", device := devices.pop())
    if all(x.device == device for x in inputs):
        return None
    return [x if x.device == device else apply(move, x) for x in inputs]


def _notify(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], first: int = 0) -> None:
    observers = mode.observers
    for depth, observer in enumerate(observers[first:], first):
        with observed_by(observers[:depth]):
            observer.observe(op, inputs, outputs)


def _common_device(op: Op, layouts: Sequence[Layout]) -> Device:
    devices = dict.fromkeys(layout.device for layout in layouts)
    if len(devices) > 1:
        raise DeviceError(
            f"{op.name}: inputs must be on one device; got {' and '.join(map(str, devices))}. "
            "Move them with .to(device)"
        )
    return layouts[0].device


@functools.lru_cache(_CACHED_PLANS)
def _runner(op: Op, layouts: tuple[Layout, ...]) -> Runner:
    return new_runner(op, _common_device(op, layouts), layouts)


def new_runner(
    op: Op, device: Device, layouts: tuple[Layout, ...], watch: Watch | None = None
) -> Runner:
    """How to run `op` on arrays of these layouts. Each launch is handed to `watch`."""
    if isinstance(op, Transfer):
        destination = get_device(op.destination)
        return lambda arrays: [host.upload(host.download(arrays[0]), destination)]
    if isinstance(op, Composite) and not has_planner(type(op)):
        from pullback.autodiff.programs import composite_program

        return launching_runner(composite_program(op, layouts), watch)
    if watch is None:
        return op_runner(device, op, layouts)
    return launching_runner(compile_program(op_program(device, op, layouts)), watch)


@functools.lru_cache(_CACHED_PLANS)
def _creator(op: Op, device: Device) -> Runner:
    return op_runner(device, op, ())


@restores_mode
def run_decomposed(op: Composite, arrays: list[Array]) -> list[Array]:
    """Runs the parts of `op`, unseen by the tape and the observers."""
    from pullback.autodiff.emitter import decompose

    with GradMode(False), observed_by(()):
        results = [x._array for x in decompose(op.decompose, [*map(wrap, arrays)])]
    return [array.view(array.layout) for array in results]


def not_a_tensor(where: str, value: object) -> DTypeError:
    kind = type(value)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
    return DTypeError(f"{where}: expects a pullback tensor, not {name}; make one with pb.tensor")


def check_tensor(where: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise not_a_tensor(where, value)


def check_callable(where: str, fn: object) -> None:
    if not callable(fn):
        raise DTypeError(
            f"{where}: takes a function, a module or a program; got {type(fn).__name__}"
        )


def type_of(x: Tensor) -> tuple[Shape, DType, str]:
    """The shape, dtype and device: what a tensor must share with one whose place it takes."""
    return x.shape, x.dtype, x.device


def check_type(what: str, x: Tensor, expected: tuple[Shape, DType, str]) -> None:
    """Raises unless `type_of(x)` is as expected. `what` names `x`, as in "assign: the value"."""
    check_tensor(what, x)
    shape, dtype, device = expected
    if x.shape != shape:
        raise ShapeError(f"{what} must have shape {shape}; got {x.shape}")
    if x.dtype is not dtype:
        raise DTypeError(f"{what} must be {dtype}; got {x.dtype}")
    if x.device != device:
        raise DeviceError(f"{what} must be on {device}; got {x.device}")


def as_number(where: str, value: object) -> Number:
    """A Python number from one of Python's or NumPy's."""
    number = value.item() if isinstance(value, np.generic) else fixed(value)
    if not isinstance(number, bool | int | float):
        raise DTypeError(f"{where}: expects a number; got {type(value).__name__}")
    return number


def as_factor(where: str, value: Any) -> Any:
    """`as_number` for one that only meets arithmetic, and so may go on varying under `jit`."""
    return value if type(value) is Varying else as_number(where, value)


def full_value(number: Number, dtype: DType) -> Number:
    """`number` in the one form that `Full` takes for `dtype`."""
    return float(number) if dtype.is_floating_point else number


def scalar(number: Number, dtype: DType, device: Device) -> Tensor:
    """A 0-d constant for use as an input. It may be shared, so it must not reach a user."""
    is_minus_zero = number == 0 and str(number) == "-0.0"  # As a key, it would equal 0.0.
    if mode.observers or is_minus_zero or (mode.executor and is_staging()):
        return create(Full((), full_value(number, dtype), dtype), device)
    return _cached_scalar(number, dtype, device)


@functools.lru_cache(1024)
def _cached_scalar(number: Number, dtype: DType, device: Device) -> Tensor:
    return create(Full((), full_value(number, dtype), dtype), device)


def apply_elementwise(op: Op, *terms: Any) -> Tensor:
    """`apply` that also takes Python numbers. As in PyTorch, they never widen a tensor's kind."""
    if len(terms) == 2 and isinstance(a := terms[0], Tensor):
        if isinstance(b := terms[1], Tensor):
            return apply(op, a, b)
        if type(b) is float and (layout := a._array.layout).dtype is float32:
            return apply(op, a, scalar(b, float32, layout.device))  # Nothing is promoted.
    for term in terms:
        if not isinstance(term, Tensor):
            return _apply_with_numbers(op, terms)
    return apply(op, *terms)


def _apply_with_numbers(op: Op, terms: Sequence[Any]) -> Tensor:
    tensors = [term for term in terms if isinstance(term, Tensor)]
    if not tensors:
        raise not_a_tensor(op.name, terms[0])
    layout = tensors[0]._array.layout
    own = layout.dtype if len(tensors) == 1 else result_dtype(tensors)
    # Numbers keep the precision of the arithmetic, even beside half types.
    wide, inputs = widened(own), []
    is_float_op = isinstance(op, Elementwise) and op.always_float
    for term in terms:
        if not isinstance(term, Tensor):
            if not isinstance(term, int | float | np.generic):
                raise not_a_tensor(op.name, term)
            number = as_number(op.name, today(term))
            natural = float32 if is_float_op else default_dtype(number)
            if kind_of(natural) > kind_of(own):
                own = wide = natural
            term = _as_input(term, number, wide, layout.device)
        inputs.append(term)
    output = apply_all(op, inputs)[0]
    return apply(Cast(own), output) if own is not wide and output.dtype is wide else output


def _as_input(given: Any, number: Number, dtype: DType, device: Device) -> Tensor:
    if type(given) is Varying and given.stage is mode.executor:
        return given.as_input(dtype, device)
    return scalar(number, dtype, device)
