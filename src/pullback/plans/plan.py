"""Selecting and running plans on the caller's buffers."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from pullback.autodiff.mutation import lend
from pullback.autodiff.views import current
from pullback.backends import Array, Layout
from pullback.backends.array import ALIGNMENT, reach
from pullback.compiler.lowering import new_builder
from pullback.compiler.runner import bind
from pullback.dtypes import uint8
from pullback.errors import DeviceError, DTypeError, OptionError, PullbackError, ShapeError
from pullback.functional.reading import check_readable
from pullback.planning.operand import Operand
from pullback.plans.arguments import Args, Buffer
from pullback.plans.landing import place_in_buffers
from pullback.tensors import dlpack
from pullback.tensors.core import Tensor


class Plan:
    """The kernels for one op, on buffers of given shapes, strides, dtypes and device.

    `select` makes one.
    """

    name: str
    """The kernels that it launches."""
    workspace_size: int
    """The bytes of scratch memory that it needs."""
    precision: str
    """Either "highest", or "tf32" if float32 inputs are rounded for tensor cores."""

    def __init__(self, args: Args) -> None:
        self._layouts = {name: array.layout for name, array in _arrays(args, 0).items()}
        self._kind, self._options = type(args), _options(args)
        self._device = device = next(iter(self._layouts.values())).device
        p = new_builder(device)
        buffers = {name: p.argument(layout) for name, layout in self._layouts.items()}
        program = place_in_buffers(self._kind.__name__, p, args._plan(p, buffers), buffers)
        self._launches, end = bind(program), program.scratch_bytes
        self._skipping: dict[tuple[str, ...], Plan] = {}
        self.name = "+".join(dict.fromkeys(launch.kernel.name for launch in p.launches)) or "empty"
        self.workspace_size = end and end + ALIGNMENT  # With room to align the caller's.
        self.precision = p.precision

    def can_implement(self, args: Args) -> bool:
        """Whether `run` takes `args`: the same op, options and layouts, perhaps fewer outputs."""
        try:
            self._check(args, _arrays(args, 0))
        except PullbackError:
            return False
        return True

    def run(self, args: Args, workspace: Buffer | None = None, stream: Any = None) -> None:
        """Overwrites the outputs of `args`. One that is None is skipped.

        `workspace` is a contiguous array of at least `workspace_size` bytes; without one, the
        plan uses pullback's own memory. `stream` is a CUDA stream or its handle; by default the
        work goes to the legacy default stream. On a GPU, `run` returns before the work is done.
        """
        handle = _stream_handle(stream)
        arrays = _arrays(args, handle)
        self._check(args, arrays)
        scratch = None if workspace is None else self._borrow_workspace(workspace, handle, arrays)
        plan = self
        if len(arrays) < len(self._layouts):
            if tuple(arrays) not in self._skipping:
                self._skipping[tuple(arrays)] = Plan(args)
            plan = self._skipping[tuple(arrays)]
        plan._launch(
            list(arrays.values()),
            scratch if plan.workspace_size <= self.workspace_size else None,
            handle,
        )

    def _launch(self, arrays: list[Array], scratch: Array | None, stream: int) -> None:
        # Our own memory belongs to the device's stream, so another stream must take turns with it.
        takes_turns = scratch is None and self.workspace_size > 0 and stream != 0
        if scratch is None:
            scratch = self._device.empty((self.workspace_size,), uint8)
        if takes_turns:
            self._device.order_streams(0, stream)
        for launch in self._launches:
            launch([*arrays, scratch], stream)
        if takes_turns:
            self._device.order_streams(stream, 0)

    def _check(self, args: Args, arrays: Mapping[str, Array]) -> None:
        where = f"the plan for {self._kind.__name__}"
        if type(args) is not self._kind or _options(args) != self._options:
            got = f"{type(args).__name__} with {_options(args)}"
            raise OptionError(f"{where} was selected with {self._options}; got {got}")
        for name in sorted(self._layouts.keys() | arrays.keys()):
            planned, given = self._layouts.get(name), getattr(arrays.get(name), "layout", None)
            if not (_fits(planned, given) or (given is None and name in args._outputs)):
                raise ShapeError(
                    f"{where} was selected with {name} as {_describe(planned)}; "
                    f"got {_describe(given)}. Select a plan for these arguments"
                )

    def _borrow_workspace(
        self, workspace: Buffer, stream: int, others: Mapping[str, Array]
    ) -> Array:
        array = _borrow("workspace", workspace, stream, written=True)
        layout = array.layout
        if layout.device is not self._device:
            raise DeviceError(f"workspace must be on {self._device}; got {layout.device}")
        view = Operand.of(layout)
        if view.size * layout.dtype.itemsize < self.workspace_size or not view.is_dense():
            raise ShapeError(
                f"workspace must be contiguous and hold {self.workspace_size} bytes; "
                f"got {_describe(layout)}"
            )
        for name, other in others.items():
            _check_apart("workspace", array, name, other)
        return array.view(layout, -array.address % ALIGNMENT)

    def __repr__(self) -> str:
        return (
            f"Plan({self.name}, workspace_size={self.workspace_size}, precision={self.precision})"
        )


def select(args: Args) -> Plan:
    """Checks `args`, and compiles the kernels for them. The choice never depends on timing."""
    return Plan(args)


def _options(args: Args) -> dict[str, str]:
    """As text, in which NaN equals itself and a later change to a list cannot reach."""
    names = (field.name for field in dataclasses.fields(args))
    return {
        name: repr(getattr(args, name))
        for name in names
        if name not in args._inputs + args._outputs
    }


def _arrays(args: Args, stream: int) -> dict[str, Array]:
    """The buffers that are present, checked to be on one device and safe to write."""
    if not isinstance(args, Args):
        raise DTypeError(f"a plan takes one of the Args of pb.plans; got {type(args).__name__}")
    arrays = {
        name: _borrow(name, getattr(args, name), stream, written=name in args._outputs)
        for name in args._inputs + args._outputs
        if getattr(args, name) is not None or name not in args._optional
    }
    for (name, array), (later, other) in itertools.combinations(arrays.items(), 2):
        if array.layout.device is not other.layout.device:
            raise DeviceError(
                f"buffers must be on one device; {name} is on {array.layout.device} "
                f"and {later} on {other.layout.device}"
            )
        if later in args._outputs:
            _check_apart(later, other, name, array)
    return arrays


def _borrow(name: str, buffer: Buffer, stream: int, *, written: bool) -> Array:
    if isinstance(buffer, Tensor):
        check_readable(buffer)
        array, read_only = lend(buffer) if written else current(buffer)._array, False
        if stream:
            array.layout.device.order_streams(0, stream)
    else:
        try:
            array, read_only = dlpack.borrow(buffer, stream)
        except PullbackError as error:
            raise type(error)(f"{name}: {error}") from None
    if written and (read_only or _may_overlap_itself(array.layout)):
        fault = "is read-only" if read_only else f"has overlapping strides {array.layout.strides}"
        raise ShapeError(f"{name} is to be written, but it {fault}")
    return array


def _may_overlap_itself(layout: Layout) -> bool:
    covered = 1
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in layout.shape
        covered += (size - 1) * stride
    return False


def _check_apart(name: str, array: Array, other_name: str, other: Array) -> None:
    (start, end), (other_start, other_end) = _span(array), _span(other)
    one_space = array.layout.device.dlpack_type is not None or array.block is other.block
    if one_space and max(start, other_start) < min(end, other_end):
        raise ShapeError(f"{name} is to be written, so it must not overlap {other_name}")


def _span(array: Array) -> tuple[int, int]:
    low, high = reach(array.layout.shape, array.layout.strides)
    size = array.layout.dtype.itemsize
    return array.address + low * size, array.address + high * size


def _fits(planned: Layout | None, given: Layout | None) -> bool:
    if planned is None or given is None or planned is given:
        return planned is given
    if (planned.device, planned.dtype, planned.shape) != (given.device, given.dtype, given.shape):
        return False
    axes = zip(given.shape, given.strides, planned.strides, strict=True)
    is_aligned_enough = given.aligned or not planned.aligned or not given.device.target.is_gpu
    return is_aligned_enough and all(size <= 1 or a == b for size, a, b in axes)


def _describe(layout: Layout | None) -> str:
    if layout is None:
        return "None"
    alignment = "" if layout.aligned else f", not aligned to {ALIGNMENT} bytes"
    return (
        f"{layout.dtype} {layout.shape} with strides {layout.strides} on {layout.device}{alignment}"
    )


def _stream_handle(stream: Any) -> int:
    """From a handle, or from a stream of PyTorch, CuPy or cuda-core."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not (handle is None or isinstance(handle, int)):
        raise DTypeError(f"stream must be a CUDA stream or its handle; got {type(stream).__name__}")
    return handle or 0
